"""Trajectories on the road, beside a bird's-eye view."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from pipeline.data.drawing import Colour, colour_of, draw_tag, font
from pipeline.data.video import write_video
from pipeline.tasks.planning.camera import FLIP_SIDEWAYS, View
from pipeline.tasks.planning.examples import Clip
from pipeline.tasks.planning.segments import Segment

_HEIGHT, _MAX_WIDTH, _MAP_WIDTH, _MARGIN = 480, 1100, 320, 24
_WHITE, _GRID, _BACKGROUND = (255, 255, 255), (70, 74, 82), (28, 30, 36)
_HALF_CAR_METRES = 0.8
_NEAREST_METRES = 1.0
_LATEST_PICTURED_FRAME = 50  # A raw stream has no seeking, so a late frame is slow to reach.


@dataclass(frozen=True)
class _Path:
    points: np.ndarray
    colour: Colour
    caption: str
    probability: float | None
    """None for the label."""


def draw_fn(clip: Clip, record: Mapping[str, Any] | None, *, view: View) -> Image.Image:
    """One frame of the clip, with its label, its predicted modes, or both."""
    place = min(len(clip.numbers) // 2, _LATEST_PICTURED_FRAME)
    paths = _modes(record["frames"][place]) if record else []
    shown = [path.points for path in paths[-1:]]
    if clip.targets:
        paths.append(_Path(clip.targets.labels[place], _WHITE, "label", None))
        shown.append(paths[-1].points)
    with contextlib.closing(clip.segment.images()) as images:
        image = next(image for number, image in images if number == clip.numbers[place])
    caption = f"{clip.segment.id}, frame {clip.numbers[place]}"
    return _picture(image, clip.segment, view, paths, _reach(shown), caption)


def files_fn(
    record: Mapping[str, Any], *, segments: Mapping[str, Segment], view: View, rate: float
) -> dict[str, Callable[[Path], None]]:
    segment, frames = segments[record["id"]], record["frames"]

    def pictures() -> Iterator[Image.Image]:
        # One scale for the whole video, or the map would jump.
        reach = _reach([_modes(frame)[-1].points for frame in frames])
        for frame, (number, image) in zip(frames, itertools.islice(segment.images(), 1, None), strict=True):
            yield _picture(image, segment, view, _modes(frame), reach, f"frame {number}")

    return {
        str(PurePosixPath(record["id"]).with_suffix(".mp4")): lambda path: write_video(path, pictures(), rate)
    }


def _modes(frame: Mapping[str, Any]) -> list[_Path]:
    """The most probable comes last, to be drawn on top. JSON's null, for a NaN, is drawn as 0."""
    shares, modes = (np.nan_to_num(np.array(frame[key], float)) for key in ("probabilities", "trajectories"))
    return [
        _Path(modes[mode], _bright(colour_of(mode)), f"mode {mode}: {shares[mode]:.0%}", shares[mode])
        for mode in np.argsort(shares, kind="stable").tolist()
    ]


def _bright(colour: Colour) -> Colour:
    red, green, blue = (round(value * 255 / max(colour)) for value in colour)
    return red, green, blue


def _reach(trajectories: Sequence[np.ndarray]) -> float:
    """The metres ahead that the map must show to hold them all."""
    ahead, aside = np.max([abs(points[:, :2]).max(0) for points in trajectories], axis=0)
    return max(10.0, ahead, aside * (_HEIGHT - 2 * _MARGIN) / (_MAP_WIDTH / 2 - _MARGIN))


def _picture(
    image: Image.Image, segment: Segment, view: View, paths: Sequence[_Path], reach: float, caption: str
) -> Image.Image:
    scale = min(_HEIGHT / image.height, _MAX_WIDTH / image.width)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    road = image.resize(size, Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(road, "RGBA")
    if view.camera:
        draw.polygon((view.corners(image.size) * scale).flatten().tolist(), outline=(*_WHITE, 110))
    projection = np.diag([scale, scale, 1]) @ segment.projection(image.size)
    for path in paths:
        _draw_on_road(draw, path, projection)
    picture = Image.new("RGB", (road.width + _MAP_WIDTH, _HEIGHT), _BACKGROUND)
    picture.paste(road, (0, (_HEIGHT - road.height) // 2))
    picture.paste(_map(paths, reach), (road.width, 0))
    draw_tag(ImageDraw.Draw(picture), (6, 6), caption[-70:], _BACKGROUND)
    return picture


def _draw_on_road(draw: ImageDraw.ImageDraw, path: _Path, projection: np.ndarray) -> None:
    """A band as wide as a car, as solid as it is probable. The label is a line."""
    corners = np.vstack([np.zeros(3), path.points * FLIP_SIDEWAYS])
    # More points, so that the band reaches the picture's edge once those behind the camera are gone.
    places = np.linspace(0, len(corners) - 1, 4 * len(corners))
    points = np.stack([np.interp(places, np.arange(len(corners)), axis) for axis in corners.T], axis=1)
    heading = np.arctan2(*np.gradient(points[:, 1::-1], axis=0).T)
    sideways = _HALF_CAR_METRES * np.stack([-np.sin(heading), np.cos(heading), 0 * heading], axis=1)
    lines = np.stack([points + sideways, points, points - sideways]) @ projection[:, :3].T + projection[:, 3]
    lines = lines[:, (lines[..., 2] > _NEAREST_METRES).all(0)]
    if lines.shape[1] < 2:
        return
    left, middle, right = lines[..., :2] / lines[..., 2:]
    if path.probability is not None:
        outline = np.vstack([left, right[::-1]]).flatten().tolist()
        draw.polygon(outline, fill=(*path.colour, round(130 * path.probability)))
    draw.line(middle.flatten().tolist(), *_stroke(path), joint="curve")


def _map(paths: Sequence[_Path], reach: float) -> Image.Image:
    image = Image.new("RGB", (_MAP_WIDTH, _HEIGHT), _BACKGROUND)
    draw = ImageDraw.Draw(image, "RGBA")
    scale, origin = (_HEIGHT - 2 * _MARGIN) / reach, np.array([_MAP_WIDTH / 2, _HEIGHT - _MARGIN])
    power = 10 ** math.floor(math.log10(reach / 8))
    spacing = next(step * power for step in (1, 2, 5, 10) if step * power >= reach / 8)
    for metres in range(-8 * spacing, 9 * spacing, spacing):
        x, y = origin[0] + metres * scale, origin[1] - metres * scale
        draw.line((x, 0, x, _HEIGHT), _GRID)
        draw.line((0, y, _MAP_WIDTH, y), _GRID)
        if metres > 0:
            draw.text((_MAP_WIDTH - 4, y + 2), f"{metres} m", (160, 164, 172), font(11), anchor="ra")
    for path in paths:
        pixels = origin + np.vstack([np.zeros(2), path.points[:, 1::-1]]) * (scale, -scale)
        draw.line(pixels.flatten().tolist(), *_stroke(path), joint="curve")
    for row, path in enumerate(sorted(paths[-12:], key=lambda path: path.caption)):
        draw_tag(draw, (6, 6 + 18 * row), path.caption, _BACKGROUND, ink=path.colour)
    return image


def _stroke(path: _Path) -> tuple[tuple[int, ...], int]:
    """Colour and width. An unlikely mode is faint: nothing trains it where it does not match."""
    if path.probability is None:
        return path.colour, 2
    return (*path.colour, round(110 + 145 * path.probability)), 1 + round(4 * path.probability)
