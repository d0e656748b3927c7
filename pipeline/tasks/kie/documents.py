"""A document: OCR boxes in reading order, and spans over their characters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.data.images import Frame

ORDERS = ("rows", "centre")
_ROW_TOLERANCE = 0.5  # Of the lower box's height.


class Box(NamedTuple):
    place: int
    """Among its file's boxes, from 0."""
    corners: tuple[float, ...]
    """x1, y1, ..., x4, y4 in pixels."""
    text: str
    """Never empty."""
    type: str | None = None


class Word(NamedTuple):
    corners: tuple[float, ...]
    text: str
    is_key: bool = False
    """Whether it is a caption, such as TOTAL, and not the value."""


class Grouping(NamedTuple):
    """What FUNSD and CORD say of an entity besides its box, its text and its type."""

    words: tuple[Word, ...]
    id: int | str | None = None
    group: int | str | None = None
    """CORD's: the entities of one item on a receipt share it."""
    sub_group: int | str | None = None
    links: tuple[tuple[int | str, int | str], ...] = ()
    """FUNSD's: pairs of ids, such as a question's and its answer's."""


Key = str | tuple[str, ...]


class Span(NamedTuple):
    """Characters `first` to `last`, inclusive, of the boxes' texts laid end to end with no separator."""

    entity: str
    first: int
    last: int


class Piece(NamedTuple):
    """Characters `start` up to `stop` of one box's text."""

    place: int
    """The box's, which no sorting or cutting changes."""
    start: int
    stop: int


class Entity(NamedTuple):
    label: str
    pieces: tuple[Piece, ...]
    """In the order in which they are read."""


@dataclass(frozen=True, eq=False)
class Document:
    id: str
    path: Path
    """The box file."""
    boxes: Sequence[Box]
    image: Path | None = None
    keys: Mapping[str, Key] | None = None
    """Entity -> its true text, or several; None without a key file."""
    spans: Sequence[Span] = ()
    """Gold, in order and without overlap."""
    groupings: Sequence[Grouping] = ()
    """By a box's `place`, where the format has them."""
    entities: Sequence[Entity] | None = None
    """Gold and uncut, where the format lists them."""
    tilt: float = 0.0
    """The angle of the lines of text, in radians, that `level_extents` undoes."""

    @cached_property
    def key_texts(self) -> list[tuple[str, str]]:
        """(entity, text) for each value of each key."""
        keys = (self.keys or {}).items()
        return [(entity, text) for entity, key in keys for text in ([key] if isinstance(key, str) else key)]

    @cached_property
    def starts(self) -> np.ndarray:
        """[boxes + 1]: each box's first character, then the number of characters."""
        return np.cumsum([0, *(len(box.text) for box in self.boxes)])

    @cached_property
    def box_at(self) -> dict[int, int]:
        """A box's `place` -> its index in `boxes`."""
        return {box.place: index for index, box in enumerate(self.boxes)}

    @property
    def length(self) -> int:
        return int(self.starts[-1])

    @property
    def corners(self) -> np.ndarray:
        """[boxes, 4, 2]"""
        return np.array([box.corners for box in self.boxes], np.float64).reshape(-1, 4, 2)

    @cached_property
    def extents(self) -> np.ndarray:
        """[boxes, 4]: left, top, right and bottom of the upright rectangle around each box."""
        return _extents(self.corners)

    @cached_property
    def level_extents(self) -> np.ndarray:
        """`extents` on the page turned back by `tilt`."""
        cos, sin = np.cos(self.tilt), np.sin(self.tilt)
        return _extents(self.corners @ np.array([[cos, -sin], [sin, cos]]))

    def pieces(self, span: Span) -> list[tuple[int, int, int]]:
        """(box, start, stop) of the part of each box's text that the span covers."""
        first, last = np.searchsorted(self.starts, [span.first, span.last], side="right") - 1
        starts = self.starts.tolist()
        return [
            (box, max(span.first - starts[box], 0), min(span.last + 1, starts[box + 1]) - starts[box])
            for box in range(first, last + 1)
        ]

    def runs_on(self, position: int) -> bool:
        """Whether the character at `position` starts a box that is one space from the box before it."""
        box = int(np.searchsorted(self.starts, position))
        if not 0 < box < len(self.boxes) or self.starts[box] != position:
            return False
        (_, top, right, bottom), (left, next_top, _, next_bottom) = self.level_extents[box - 1 : box + 1]
        height = min(bottom - top, next_bottom - next_top)
        level = abs(top + bottom - next_top - next_bottom) / 2 <= _ROW_TOLERANCE * height
        return bool(level and abs(left - right) < height)

    def text_of(self, span: Span) -> str:
        """The span's characters as the input has them, with one space between boxes."""
        parts = (self.boxes[box].text[start:stop].strip() for box, start, stop in self.pieces(span))
        return " ".join(filter(None, parts))


def _extents(corners: np.ndarray) -> np.ndarray:
    return np.concatenate([corners.min(1), corners.max(1)], axis=1)


def with_tilt(document: Document) -> Document:
    """Takes the tilt from the boxes' upper and lower edges, of which the longer count more."""
    corners = document.corners
    across, down = (corners[:, [1, 2]] - corners[:, [0, 3]]).sum((0, 1))
    # Beyond 45 degrees, it is likelier that the corners start elsewhere than that the page is so tilted.
    return replace(document, tilt=float(np.arctan2(down, across)) if abs(down) < across else 0.0)


def turned_upright(document: Document, frame: Frame) -> Document:
    """The document with the corners that were drawn on `frame` moved to the upright image."""

    def moved(corners: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(frame.upright_points(np.reshape(corners, (4, 2))).ravel().tolist())

    if frame.orientation == 1:
        return document
    groupings = [
        one._replace(words=tuple(word._replace(corners=moved(word.corners)) for word in one.words))
        for one in document.groupings
    ]
    boxes = [box._replace(corners=moved(box.corners)) for box in document.boxes]
    return replace(document, boxes=boxes, groupings=groupings)


def in_reading_order(document: Document, order: str) -> Document:
    """Sorts the boxes by (centre y, centre x), or with "rows" into lines that run from left to right.

    Under "centre", one pixel decides whether an amount comes before or after its label.
    """
    extents = document.level_extents
    x, y = ((extents[:, :2] + extents[:, 2:]) / 2).T
    ranked = np.lexsort((x, y)).tolist()
    if order == "rows":
        rows: list[list[int]] = []
        for box in ranked:
            if rows and _continues(extents[rows[-1]], extents[box]):
                rows[-1].append(box)
            else:
                rows.append([box])
        ranked = [box for row in rows for box in sorted(row, key=lambda box: x[box])]
    return replace(document, boxes=[document.boxes[box] for box in ranked])


def _continues(row: np.ndarray, box: np.ndarray) -> bool:
    """Whether a box is level with the last that joined the row, and is not under any of its boxes."""
    left, top, right, bottom = box
    drop = (top + bottom - row[-1, 1] - row[-1, 3]) / 2
    level = drop <= _ROW_TOLERANCE * min(bottom - top, row[-1, 3] - row[-1, 1])
    shared = np.minimum(row[:, 2], right) - np.maximum(row[:, 0], left)
    return bool(level and (shared <= np.minimum(row[:, 2] - row[:, 0], right - left) / 2).all())


def cut_texts(document: Document, most: int) -> Document:
    """Keeps the first `most` characters of each box, and what is left of each span."""
    if all(len(box.text) <= most for box in document.boxes):
        return document
    kept = np.concatenate([np.arange(len(box.text)) < most for box in document.boxes])
    before = [0, *kept.cumsum().tolist()]
    spans = [Span(entity, before[first], before[last + 1] - 1) for entity, first, last in document.spans]
    return replace(
        document,
        boxes=[box._replace(text=box.text[:most]) for box in document.boxes],
        spans=[span for span in spans if span.first <= span.last],
    )
