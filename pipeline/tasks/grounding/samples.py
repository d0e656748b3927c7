"""What the readers give: an image with its boxes, and the class list or caption that names them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.core.errors import InputError
from pipeline.data.records import name_key

Span = tuple[int, int]
"""[start, end) in characters."""
Phrase = tuple[Span, ...]
"""The places in a caption that name the same things."""


class Category(NamedTuple):
    id: int | str
    name: str


class Box(NamedTuple):
    """One annotation, as a reader collects it."""

    corners: Sequence[float]
    label: int | Phrase
    """A position in the file's class list, or a phrase of the caption."""
    area: float | None = None
    crowd: bool = False
    difficult: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    source: Path
    id: int | str
    name: str
    """The image's file name, as annotated."""
    size: tuple[int, int]
    """(width, height), or (0, 0) while unknown."""
    boxes: np.ndarray
    """float32 [n, 4]: (x1, y1, x2, y2) on the pixels' edges, so a box is x2 - x1 wide."""
    labels: np.ndarray
    """[n]: positions in `phrases` if there is a caption, or else in the class list."""
    areas: np.ndarray
    crowd: np.ndarray
    """bool [n]: not trained on; in scoring, it excuses any detections inside it."""
    difficult: np.ndarray
    """bool [n]: trained on, but not scored."""
    caption: str | None = None
    phrases: tuple[Phrase, ...] = ()
    queries: tuple[Phrase, ...] = ()
    """The phrases that evaluation asks for."""
    classes: tuple[int, ...] = ()
    """Without a caption, the classes that were annotated in the sample's file."""
    image: Path | None = None
    own_file: bool = False
    """Whether `source` is about this image alone, and is named after it."""
    subset: str = ""
    """The part of the data that the annotations put it in, such as "Validation"."""
    relative: bool = False
    """Whether the boxes are shares of the image's width and height, until the image is found."""

    def keeping(self, kept: np.ndarray | slice) -> "Sample":
        columns = ("boxes", "labels", "areas", "crowd", "difficult")
        return replace(self, **{name: getattr(self, name)[kept] for name in columns})

    def text_of(self, phrase: Phrase) -> str:
        return " ".join((self.caption or "")[start:end].strip() for start, end in phrase)

    @property
    def trainable(self) -> np.ndarray:
        """bool [n]: all but crowds, lines and points."""
        return ~self.crowd & (self.boxes[:, 2:] - self.boxes[:, :2] > 1).all(1)


@dataclass(frozen=True)
class Annotations:
    """One annotation file, or one folder of them."""

    samples: list[Sample]
    categories: list[Category] = field(default_factory=list)
    lists_classes: bool = True
    """False if `categories` only holds the names that happen to occur."""


def make_sample(
    source: Path,
    image_id: int | str,
    name: str,
    size: tuple[int, int] = (0, 0),
    boxes: Sequence[Box] = (),
    caption: str | None = None,
    queries: Sequence[Phrase] = (),
) -> Sample:
    corners = np.array([box.corners for box in boxes], np.float64).reshape(-1, 4)
    sides = corners[:, 2:] - corners[:, :2]
    phrases = tuple(sorted({box.label for box in boxes if isinstance(box.label, tuple)}))
    labels = [phrases.index(box.label) if isinstance(box.label, tuple) else box.label for box in boxes]
    return Sample(
        source,
        image_id,
        name,
        size,
        boxes=corners.astype(np.float32),
        labels=np.array(labels, np.int64),
        areas=np.array([box.area or w * h for box, (w, h) in zip(boxes, sides, strict=True)], np.float64),
        crowd=np.array([box.crowd for box in boxes], bool),
        difficult=np.array([box.difficult for box in boxes], bool),
        caption=caption,
        phrases=phrases,
        queries=tuple(dict.fromkeys(queries)) or phrases,
    )


class ClassList:
    """Gives each class a position. Names that match are one class."""

    def __init__(self, categories: Sequence[Category] = ()) -> None:
        self.categories: list[Category] = []
        self._positions: dict[str, int] = {}
        self._ids: set[int | str] = set()
        for category in categories:
            self.add(category.name, category.id)

    def add(self, name: str, class_id: int | str | None = None) -> int:
        """The class's position. A new class keeps `class_id` if that is free, or gets the next number."""
        key = name_key(name)
        if key not in self._positions:
            if class_id is None or class_id in self._ids:
                class_id = 1 + max((taken for taken in self._ids if isinstance(taken, int)), default=0)
            self._positions[key] = len(self.categories)
            self._ids.add(class_id)
            self.categories.append(Category(class_id, name))
        return self._positions[key]

    def __contains__(self, name: str) -> bool:
        return name_key(name) in self._positions


def check_span(start: int, end: int, caption: str) -> Span:
    if not 0 <= start < end <= len(caption):
        raise InputError(
            f"the span [{start}, {end}) is empty or outside the caption, which has {len(caption)} "
            "characters. Spans count characters from 0, not tokens or bytes."
        )
    return start, end
