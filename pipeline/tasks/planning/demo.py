"""Generated drives in comma2k19's own layout: a winding road, at a speed that drifts and drops in bends.

Nothing in one frame tells the speed. It shows only in how far the markings move between two.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pipeline.data.video import write_video
from pipeline.tasks.planning import comma
from pipeline.tasks.planning.camera import Camera

VERSION = 2
SIZE = 160, 120

_EARTH_OFFSET = np.array([-2.7e6, -4.3e6, 3.9e6])  # As large as real coordinates, to need float64.
_SPACING_METRES = 0.5
_SIGHT_METRES = 90.0
_TOP_SPEED = 16.0
_STRIPE_METRES = 9.0
_HALF_ROAD_METRES = 1.9


@dataclass(frozen=True)
class _Road:
    distances: np.ndarray
    curvatures: np.ndarray
    headings: np.ndarray
    points: np.ndarray
    """x + iy, with y to the right of x."""

    def at(self, values: np.ndarray, distances: Any) -> Any:
        return np.interp(distances, self.distances, values)


def folder_name(data: Any) -> str:
    return f"planning-v{VERSION}-{data.demo_size}-{data.demo_seconds:g}-{_rate(data):g}"


def write_drives(data: Any, folder: Path) -> None:
    """`data.demo_size` for training, and an eighth as many each for validation and test."""
    for split, numbers in _numbers(data.demo_size).items():
        _write_split(data, folder, split, numbers)


def write_demo(config: Any, folder: Path) -> Path:
    """The test drives alone."""
    _write_split(config.data, folder, "test", _numbers(config.data.demo_size)["test"])
    return folder


def write_drive(folder: Path, seed: int, frames: int, rate: float, size: tuple[int, int] = SIZE) -> None:
    random = np.random.RandomState(seed)
    road = _road(random, frames / rate * _TOP_SPEED + 2 * _SIGHT_METRES)
    times = np.arange(frames) / rate
    cruising = _TOP_SPEED - 5 + 5 * np.sin(2 * np.pi * (times / random.uniform(30, 60) + random.rand()))
    distances, speeds = np.zeros(frames + 1), np.zeros(frames)
    for frame in range(frames):
        speeds[frame] = cruising[frame] / (1 + (50 * road.at(road.curvatures, distances[frame] + 10)) ** 2)
        distances[frame + 1] = distances[frame] + speeds[frame] / rate
    distances = distances[:-1]
    places, headings, zeros = road.at(road.points, distances), road.at(road.headings, distances), 0 * times
    arrays = {
        "positions": _EARTH_OFFSET + np.stack([places.real, places.imag, zeros], axis=1),
        "orientations": np.stack([np.cos(headings / 2), zeros, zeros, np.sin(headings / 2)], axis=1),
        "velocities": speeds[:, None] * np.stack([np.cos(headings), np.sin(headings), zeros], axis=1),
        "times": times,
    }
    (folder / "global_pose").mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        with (folder / "global_pose" / f"frame_{name}").open("wb") as file:
            np.save(file, array)
    grass = np.array([70, 130, 60]) + random.uniform(-15, 15, 3)
    write_video(folder / "video.hevc", (_render(road, at, grass, size) for at in distances), rate, crf=18)


def _rate(data: Any) -> float:
    return data.frame_rate or comma.FRAME_RATE


def _numbers(drives: int) -> dict[str, range]:
    held = max(1, drives // 8)
    return {"train": range(2 * held, 2 * held + drives), "val": range(held), "test": range(held, 2 * held)}


def _write_split(data: Any, folder: Path, split: str, numbers: Iterable[int]) -> None:
    names = {number: f"Chunk_1/demo_{number:03d}/0" for number in numbers}
    for number, name in names.items():
        write_drive(folder / name, number, max(2, round(data.demo_seconds * _rate(data))), _rate(data))
    (folder / f"{split}.txt").write_text("".join(f"{name}\n" for name in names.values()))


def _road(random: np.random.RandomState, length: float) -> _Road:
    distances = np.arange(0, length, _SPACING_METRES)
    waves = distances[:, None] / random.uniform((150, 250), (250, 500)) + random.rand(2)
    curvatures = np.sin(2 * np.pi * waves) @ (0.008, 0.003)  # Unequal, so that they never cancel for long.
    headings = random.uniform(0, 2 * np.pi) + curvatures.cumsum() * _SPACING_METRES
    return _Road(distances, curvatures, headings, np.exp(1j * headings).cumsum() * _SPACING_METRES)


def _render(road: _Road, distance: float, grass: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Flat ground, a row at a time: each row of pixels lies at one distance ahead."""
    camera = Camera()
    (focal, _, center_x), (_, _, center_y), _ = camera.intrinsics(size)
    horizon = int(center_y) + 1
    ahead = focal * camera.height / (np.arange(horizon, size[1])[:, None] - center_y)
    along = distance + np.arange(0, _SIGHT_METRES)
    seen = road.at(road.points, along) - road.at(road.points, distance)
    seen = seen * np.exp(-1j * road.at(road.headings, distance))
    pixel = ahead / focal
    aside = abs((np.arange(size[0]) - center_x) * pixel - np.interp(ahead, seen.real, seen.imag))
    # Stripes fade where a row spans too much road to show them.
    stripes = np.sin(2 * np.pi / _STRIPE_METRES * np.interp(ahead, seen.real, along)) * np.exp(
        -((ahead / 25) ** 2)
    )

    def within(metres: float) -> np.ndarray:
        return np.clip((metres - aside) / pixel + 0.5, 0, 1).astype(np.float32)

    tarmac, verge = within(_HALF_ROAD_METRES), 1 - within(_HALF_ROAD_METRES + 0.25)
    dashes = within(0.1) * np.clip(4 * stripes, 0, 1)
    grey = tarmac * (95 + 35 * stripes) + 110 * dashes + 235 * (1 - tarmac - verge)
    pixels = np.empty((size[1], size[0], 3), np.uint8)
    pixels[:horizon] = 150, 190, 235
    pixels[horizon:] = grey[..., None] + (verge * (1 + 0.3 * stripes))[..., None] * grass
    return Image.fromarray(pixels)
