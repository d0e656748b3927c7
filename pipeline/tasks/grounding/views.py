"""How an image is scaled, cropped and mirrored onto the canvas that the model sees."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from pipeline.data.boxes import area
from pipeline.data.padding import round_up

Size = tuple[int, int]
"""(width, height)."""

FILL = (124, 116, 104)  # ImageNet's mean colour, which normalises to about zero.
_MULTIPLE = 32
_LEAST_VISIBLE = 0.3
_CANDIDATE_CANVASES = 64
_WORTH_A_GRAPH = 0.02


class Sizing(NamedTuple):
    short_side: int
    long_side: int
    """A limit."""
    as_glip: bool = False
    """Rounds sizes, scales boxes and pads as GLIP does."""

    def scale(self, size: Size) -> float:
        return min(self.short_side / min(size), self.long_side / max(size))

    def resized(self, size: Size) -> Size:
        if not self.as_glip:
            return _times(size, self.scale(size))
        # GLIP settles the short side first, and then truncates the long one.
        short = max(1, round(min(self.short_side, self.long_side * min(size) / max(size))))
        width, height = (short * side // min(size) for side in size)
        return width, height

    def canvas(self, size: Size) -> Size:
        """The smallest canvas that holds the scaled image."""
        width, height = (round_up(side, _MULTIPLE) for side in self.resized(size))
        return width, height


def _times(size: Size, scale: float) -> Size:
    width, height = (max(1, round(side * scale)) for side in size)
    return width, height


class Augmentation(NamedTuple):
    zoom: float = 1.0
    shift: tuple[float, float] = (0.0, 0.0)
    """Where the image lies, as shares of the room that it leaves or of the part that overhangs."""
    mirrored: bool = False


@dataclass(frozen=True)
class View:
    size: Size
    canvas: Size
    scaled: Size
    corner: tuple[int, int]
    """Of the scaled image on the canvas."""
    mirrored: bool
    as_glip: bool = False

    @staticmethod
    def of(size: Size, canvas: Size, sizing: Sizing, augmentation: Augmentation) -> "View":
        base, most = (sizing.resized(size), 1.0) if sizing.as_glip else (size, sizing.scale(size))
        scaled = _times(base, augmentation.zoom * min(most, canvas[0] / base[0], canvas[1] / base[1]))
        x, y = np.round(np.subtract(canvas, scaled) * augmentation.shift).astype(int).tolist()
        return View(size, canvas, scaled, (x, y), augmentation.mirrored, sizing.as_glip)

    @property
    def scales(self) -> np.ndarray:
        """[4]: the factor on each of a box's coordinates."""
        return np.tile(np.divide(self.scaled, self.size), 2)

    @property
    def unscaled(self) -> np.ndarray:
        """[4]: the part of each coordinate that is not scaled. In GLIP, a box's last pixel keeps its size."""
        return np.array([0, 0, 1, 1]) * self.as_glip

    @property
    def covered(self) -> tuple[slice, slice]:
        """The rows and the columns of the canvas that the image covers."""
        columns, rows = (
            slice(max(at, 0), at + side) for at, side in zip(self.corner, self.scaled, strict=True)
        )
        return rows, columns

    def paint(self, image: Image.Image) -> Image.Image:
        scaled = image.resize(self.scaled, Image.Resampling.BILINEAR)
        canvas = Image.new("RGB", self.canvas, FILL)
        canvas.paste(
            scaled.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.mirrored else scaled, self.corner
        )
        return canvas

    def move(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The boxes on the canvas, cut to it, and whether enough of each is left."""
        boxes = (boxes - self.unscaled) * self.scales + self.unscaled
        if self.mirrored:
            boxes[:, [0, 2]] = self.scaled[0] - boxes[:, [2, 0]]
        moved = (boxes + np.tile(self.corner, 2)).clip(0, np.tile(self.canvas, 2))
        return moved.astype(np.float32), area(moved) >= _LEAST_VISIBLE * area(boxes)


def choose_canvases(sizes: Sequence[Size], sizing: Sizing, count: int) -> tuple[list[Size], list[int]]:
    """At most `count` canvases that suit the images, from tall to wide, and each image's place in that list.

    An image loses by the padding that it leaves on a canvas, and by having to shrink to fit it.
    """
    own = {size: sizing.canvas(size) for size in set(sizes)}
    frequency = Counter(own[size] for size in sizes)
    shapes = sorted(frequency, key=lambda shape: (-frequency[shape], shape))
    wanted, offered = np.array(shapes)[:, None], np.array(shapes[:_CANDIDATE_CANVASES])
    kept = (offered / wanted).min(-1).clip(max=1) ** 2
    suits = kept * kept * wanted.prod(-1) / offered.prod(-1)  # [shapes, candidates]
    shares = np.array([frequency[shape] for shape in shapes]) / len(sizes)
    chosen: list[int] = []
    best = np.zeros(len(shapes))
    for _ in range(count):
        gains = shares @ (suits - best[:, None]).clip(0)
        if chosen and gains.max() < _WORTH_A_GRAPH:
            break
        chosen.append(int(gains.argmax()))
        best = suits[:, chosen].max(1)
    chosen.sort(key=lambda candidate: shapes[candidate][0] / shapes[candidate][1])
    place = dict(zip(shapes, suits[:, chosen].argmax(1).tolist(), strict=True))
    return [shapes[candidate] for candidate in chosen], [place[own[size]] for size in sizes]
