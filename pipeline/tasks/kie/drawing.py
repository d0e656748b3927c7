"""A picture of a document: the page with its fields marked, and their texts beside it."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from pipeline.data.drawing import colour_of, draw_tag, font
from pipeline.data.images import read_image
from pipeline.tasks.kie.documents import Document
from pipeline.tasks.kie.examples import Example
from pipeline.tasks.kie.geometry import frame_of
from pipeline.tasks.kie.inference import describe

_PAGE = (640, 1400)  # The most that the page takes up.
_PANEL_WIDTH, _PANEL_CHARS, _LINE = 360, 38, 18
_MOST_LINES = 6


def draw_fn(example: Example, record: Mapping[str, Any] | None, *, entities: Sequence[str]) -> Image.Image:
    """Draws a record of `predict_fn`, its answers filled and its other spans outlined; or the gold spans."""
    document = example.document
    if record is None:
        filled, outlined = (
            [{"entity": span.entity, **describe(document, span)} for span in document.spans],
            [],
        )
        values = {mark["entity"]: mark["text"] for mark in reversed(filled)} | dict(
            reversed(document.key_texts)
        )
        captions = {entity: (entity, values[entity]) for entity in entities if entity in values}
    else:
        filled = [{"entity": entity, **answer} for entity, answer in record["fields"].items() if answer]
        outlined = record["spans"]
        captions = {m["entity"]: (f"{m['entity']} {m['confidence']:.2f}", m["text"]) for m in filled}

    page, origin, zoom = _page(document)
    draw = ImageDraw.Draw(page, "RGBA")
    lengths = {box.place: len(box.text) for box in document.boxes}
    for marks, opacity in ((outlined, 0), (filled, 70)):
        for mark in marks:
            colour = colour_of(entities.index(mark["entity"]))
            for box in mark["boxes"]:
                corners = (np.reshape(box["corners"], (4, 2)) - origin) * zoom
                part = _part_of(corners, *np.divide(box["characters"], lengths[box["index"]]))
                draw.polygon(part.ravel().tolist(), fill=(*colour, opacity), outline=colour)

    lines = {
        entity: textwrap.wrap(text, _PANEL_CHARS, max_lines=_MOST_LINES)
        for entity, (_, text) in captions.items()
    }
    height = max(page.height, sum(len(own) + 2 for own in lines.values()) * _LINE + _LINE)
    picture = Image.new("RGB", (page.width + _PANEL_WIDTH, height), "white")
    picture.paste(page)
    draw, left, top = ImageDraw.Draw(picture), page.width + 14, 10
    draw.line((page.width, 0, page.width, height), "lightgray")
    for entity, (title, _) in captions.items():
        draw_tag(draw, (left, top), title, colour_of(entities.index(entity)))
        for row, line in enumerate(lines[entity], start=1):
            draw.text((left, top + 2 + row * _LINE), line, "black", font())
        top += (len(lines[entity]) + 2) * _LINE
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
