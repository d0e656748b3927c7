"""Pictures of annotations and detections, and a preview of training samples as the model sees them."""

import base64
import io
import itertools
import json
import logging
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from pipeline.data.drawing import colour_of, draw_boxes, font
from pipeline.tasks.grounding.examples import Example, targets_of
from pipeline.tasks.grounding.prompts import Prompt
from pipeline.tasks.grounding.samples import Category
from pipeline.tasks.grounding.views import Sizing

log = logging.getLogger(__name__)

_SIDE = 640
_LINE_HEIGHT, _CHARACTER_WIDTH, _MOST_LINES = 18, 8, 6
_PREVIEW_PICTURES = 16

Labelled = tuple[Sequence[float], str, str]
"""An (x1, y1, x2, y2) box, the name that picks its colour, and what follows the name on its tag."""


def draw_fn(
    example: Example, record: Mapping[str, Any] | None, *, categories: Sequence[Category], min_score: float
) -> Image.Image:
    """Draws a record of `predict_fn`, or without one the annotations."""
    sample = example.sample
    names = [sample.text_of(p) for p in sample.phrases] if sample.caption else [c.name for c in categories]
    boxes: list[Labelled]
    if record is None:
        marks = np.select([sample.crowd, sample.difficult], [" (crowd)", " (difficult)"], "").tolist()
        boxes = list(
            zip(sample.boxes.tolist(), (names[label] for label in sample.labels), marks, strict=True)
        )
        heading = f"{len(boxes)} annotated boxes"
    else:
        shown = [found for found in reversed(record["detections"]) if found["score"] >= min_score]
        boxes = [(_corners(*d["bbox"]), d["category_name"], f" {d['score']:.2f}") for d in shown]
        heading = f"{len(shown)} of {len(record['detections'])} detections score at least {min_score:g}"
    return _picture(example.image, boxes, [*filter(None, [sample.caption]), heading], names)


def preview_fn(
    examples: Iterable[Example], output: Path, *, sizing: Sizing, count: int, tokenizer: Any
) -> None:
    """Writes preview/: pictures, train.tsv (number, JSON, base64 JPEG) and its offsets, train.lineidx."""
    if not count:
        return
    folder = output / "preview"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "train.tsv").open("wb") as table, (folder / "train.lineidx").open("wb") as index:
        for number, example in enumerate(itertools.islice(examples, count)):
            view, prompt = example.view(sizing), example.prompt
            image, targets = view.paint(example.image), targets_of(example.sample, prompt, view)
            words = [_positive_words(prompt, row) for row in targets.rows.tolist()]
            text = prompt.text if prompt.originals is None else tokenizer.decode(prompt.tokens.tolist())
            index.write(b"%d\n" % table.tell())
            table.write(_row(number, image, targets.boxes.tolist(), words, text))
            if number < _PREVIEW_PICTURES:
                edges = (targets.boxes.numpy() + np.array([0, 0, 1, 1])).tolist()
                boxes = [(box, name, "") for box, name in zip(edges, words, strict=True)]
                _picture(image, boxes, [text], ()).save(folder / f"train_{number:02d}.png")
    log.info("Wrote training samples, as the model sees them, to %s", folder)


def _row(number: int, image: Image.Image, boxes: list[list[float]], words: list[str], caption: str) -> bytes:
    objects = [{"rect": box, "class": name, "conf": 1.0} for box, name in zip(boxes, words, strict=True)]
    if objects:
        objects[0]["caption"] = caption
    labels = {
        "objects": objects,
        "caption": [caption],
        "num_boxes": len(objects),
        "predicates": [],
        "relations": [],
    }
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=90)
    return b"%d\t%s\t%s\n" % (number, json.dumps(labels).encode(), base64.b64encode(jpeg.getvalue()))


def _positive_words(prompt: Prompt, row: int) -> str:
    """The text under each run of positive tokens."""
    edges = np.flatnonzero(np.diff(prompt.positive[row], prepend=False, append=False)).reshape(-1, 2)
    return " ".join(
        prompt.text[prompt.offsets[first, 0] : prompt.offsets[end - 1, 1]] for first, end in edges
    )


def _corners(x: float, y: float, width: float, height: float) -> list[float]:
    return [x, y, x + width, y + height]


def _picture(
    image: Image.Image, boxes: Sequence[Labelled], texts: Sequence[str], names: Sequence[str]
) -> Image.Image:
    """The image with its boxes, above the texts. A name's place in `names` picks its colour."""
    zoom = _SIDE / max(image.size)
    photo = image.resize((max(1, round(image.width * zoom)), max(1, round(image.height * zoom))))
    width = max(photo.width, _SIDE // 2)
    wrap = textwrap.TextWrapper(width // _CHARACTER_WIDTH, max_lines=_MOST_LINES).wrap
    lines = [line for text in texts for line in wrap(text)]
    picture = Image.new("RGB", (width, photo.height + _LINE_HEIGHT * len(lines) + 8), "white")
    picture.paste(photo)
    draw = ImageDraw.Draw(picture)
    colours = {
        name: i for i, name in enumerate(dict.fromkeys([*names, *sorted(name for _, name, _ in boxes)]))
    }
    tagged = [
        ([v * zoom for v in box], name[:40] + more, colour_of(colours[name])) for box, name, more in boxes
    ]
    draw_boxes(draw, tagged)
    for number, line in enumerate(lines):
        draw.text((6, photo.height + 4 + _LINE_HEIGHT * number), line, "black", font())
    return picture
