"""A picture of a document: the page with its fields marked, and their texts beside it."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from pipeline.data.drawing import colour_of, draw_tag, font
from pipeline.data.images import read_image
from pipeline.tasks.kie.documents import Document
from pipeline.tasks.kie.entities import spans_in
from pipeline.tasks.kie.examples import Example
from pipeline.tasks.kie.geometry import frame_of
from pipeline.tasks.kie.inference import describe_entity

_PAGE = (640, 1400)  # The most that the page takes up.
_PANEL_WIDTH, _PANEL_CHARS, _LINE = 360, 38, 18
_MOST_LINES, _MOST_LISTED = 6, 16

Mark = Mapping[str, Any]
"""An `entity` with its `text` and `boxes`, as in a prediction."""
Captions = dict[str, tuple[str, list[str]]]
"""Entity -> a title and the lines under it."""


def draw_fn(example: Example, record: Mapping[str, Any] | None, *, entities: Sequence[str]) -> Image.Image:
    """Draws a record of `predict_fn`, or else the labels.

    Listed entities are filled, with a line between their boxes. Otherwise answers are, and spans outlined.
    """
    document, marks = example.document, None
    if record is not None:
        marks = record.get("entities")
    elif document.entities is not None:
        known = (spans_in(entity, document) for entity in document.entities if entity.label in entities)
        marks = [describe_entity(document, spans) for spans in sorted(filter(None, known))]
    if marks is None:
        filled, outlined, captions = _fields(document, record, entities)
    else:
        filled, outlined, captions = marks, [], _lists(marks, entities)

    page, origin, zoom = _page(document)
    draw = ImageDraw.Draw(page, "RGBA")
    lengths = {box.place: len(box.text) for box in document.boxes}
    for mark, opacity in [*((mark, 0) for mark in outlined), *((mark, 70) for mark in filled)]:
        colour = colour_of(entities.index(mark["entity"]))
        parts = [
            _part_of(
                (np.reshape(box["corners"], (4, 2)) - origin) * zoom,
                *np.divide(box["characters"], lengths[box["index"]]),
            )
            for box in mark["boxes"]
        ]
        for part in parts:
            draw.polygon(part.ravel().tolist(), fill=(*colour, opacity), outline=colour)
        for before, after in pairwise(parts if marks else ()):
            draw.line([*before[1:3].mean(0), *after[[0, 3]].mean(0)], fill=(*colour, 160), width=2)
    return _with_panel(page, captions, entities)


def _fields(
    document: Document, record: Mapping[str, Any] | None, entities: Sequence[str]
) -> tuple[list[Mark], list[Mark], Captions]:
    """What is filled, what is outlined, and one text for each field."""
    filled: list[Mark]
    if record is None:
        filled = [describe_entity(document, [span]) for span in document.spans]
        values = {mark["entity"]: mark["text"] for mark in reversed(filled)}
        values |= dict(reversed(document.key_texts))
        texts = {entity: (entity, values[entity]) for entity in entities if entity in values}
    else:
        filled = [{"entity": entity, **answer} for entity, answer in record["fields"].items() if answer]
        texts = {m["entity"]: (f"{m['entity']} {m['confidence']:.2f}", m["text"]) for m in filled}
    captions = {
        entity: (title, textwrap.wrap(text, _PANEL_CHARS, max_lines=_MOST_LINES))
        for entity, (title, text) in texts.items()
    }
    return filled, record["spans"] if record else [], captions


def _lists(marks: Sequence[Mark], entities: Sequence[str]) -> Captions:
    """A line for each of a label's first entities."""
    captions = {}
    for entity in entities:
        texts = [" ".join(mark["text"].split()) for mark in marks if mark["entity"] == entity]
        lines = [text if len(text) <= _PANEL_CHARS else f"{text[: _PANEL_CHARS - 1]}…" for text in texts]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED - 1 :] = [f"and {len(lines) - _MOST_LISTED + 1} more"]
        if lines:
            captions[entity] = f"{entity} ({len(texts)})", lines
    return captions


def _with_panel(page: Image.Image, captions: Captions, entities: Sequence[str]) -> Image.Image:
    height = max(page.height, sum(len(lines) + 2 for _, lines in captions.values()) * _LINE + _LINE)
    picture = Image.new("RGB", (page.width + _PANEL_WIDTH, height), "white")
    picture.paste(page)
    draw, left, top = ImageDraw.Draw(picture), page.width + 14, 10
    draw.line((page.width, 0, page.width, height), "lightgray")
    for entity, (title, lines) in captions.items():
        draw_tag(draw, (left, top), title, colour_of(entities.index(entity)))
        for row, line in enumerate(lines, start=1):
            draw.text((left, top + 2 + row * _LINE), line, "black", font())
        top += (len(lines) + 2) * _LINE
    return picture


def _page(document: Document) -> tuple[Image.Image, np.ndarray, float]:
    """The part of the page that has text, or without an image the transcripts; its origin; and its zoom."""
    frame = frame_of(document.extents)
    scan = read_image(document.image) if document.image else None
    if scan and (frame[:2] < scan.size).all() and (frame[2:] > 0).all():
        frame = frame.clip(0, np.tile(scan.size, 2))
    else:
        scan = None
    zoom = float(min(_PAGE / (frame[2:] - frame[:2])))
    width, height = np.ceil((frame[2:] - frame[:2]) * zoom).astype(int).tolist()
    if scan:
        return scan.resize((width, height), box=tuple(frame.tolist())), frame[:2], zoom
    page = Image.new("RGB", (width, height), "whitesmoke")
    draw = ImageDraw.Draw(page)
    for box, (left, top, right, bottom) in zip(
        document.boxes, (document.extents - np.tile(frame[:2], 2)) * zoom, strict=True
    ):
        size = min(bottom - top, 13 * (right - left) / max(font().getlength(box.text), 1))
        draw.text((left, (top + bottom) / 2), box.text, "black", font(int(np.clip(size, 4, 60))), anchor="lm")
    return page, frame[:2], zoom


def _part_of(corners: np.ndarray, start: float, stop: float) -> np.ndarray:
    """The part of a box [4, 2] between two shares of its text, as if all characters were equally wide."""
    top, bottom = corners[1] - corners[0], corners[2] - corners[3]
    return np.array(
        [
            corners[0] + start * top,
            corners[0] + stop * top,
            corners[3] + stop * bottom,
            corners[3] + start * bottom,
        ]
    )
