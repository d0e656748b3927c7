"""Generated scenes of coloured shapes, written as a COCO-style data set with a noisy detector's results."""

import json
import random
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from pipeline.tasks.sgg.formats.coco import FILE_NAME

DETECTIONS = "detections.json"
CLASSES = ("circle", "square", "triangle", "frame")
PREDICATES = ("left of", "right of", "above", "below", "inside", "contains", "warms")

VERSION = 1  # Raise it when the scenes change.
_SIDE = 128
_COLOURS = ((220, 50, 47), (38, 139, 210), (60, 170, 60), (240, 190, 20))
_NEAR = 48


class _Shape(NamedTuple):
    kind: str
    colour: tuple[int, int, int]
    x: int
    """Of the centre, like y."""
    y: int
    radius: int

    @property
    def bbox(self) -> list[int]:
        return [self.x - self.radius, self.y - self.radius, 2 * self.radius, 2 * self.radius]


def write_demo(config: Any, folder: Path) -> Path:
    """Writes the demo's data set, and returns the folder of its test split."""
    write_scenes(folder, config.data.demo_size)
    return folder / "test"


def write_scenes(folder: Path, images: int) -> None:
    """Writes `images` training scenes, and a fifth as many each for validation and test."""
    rng = random.Random(0)
    detections: list[dict[str, Any]] = []
    first_id = 1
    for split, count in (("train", images), ("val", max(2, images // 5)), ("test", max(2, images // 5))):
        (folder / split).mkdir(parents=True)
        document: dict[str, Any] = {key: [] for key in ("images", "annotations", "rel_annotations")}
        document |= {
            "categories": [{"id": i, "name": name} for i, name in enumerate(CLASSES, start=1)],
            "rel_categories": [{"id": i, "name": name} for i, name in enumerate(PREDICATES, start=1)],
        }
        for image_id in range(first_id, first_id + count):
            shapes, name = _scatter(rng), f"{image_id:05d}.png"
            _paint(shapes).save(folder / split / name)
            _annotate(document, image_id, name, shapes)
            detections.extend(_detect(rng, image_id, name, shapes))
        first_id += count
        (folder / split / FILE_NAME).write_text(json.dumps(document))
    (folder / DETECTIONS).write_text(json.dumps(detections))


def _scatter(rng: random.Random) -> list[_Shape]:
    """Five to nine shapes that do not touch. A frame holds a small shape."""
    shapes: list[_Shape] = []
    wanted = rng.randint(5, 8)
    while len(shapes) < wanted:
        kind = "frame" if not shapes and rng.random() < 0.6 else rng.choice(CLASSES[:3])
        radius = rng.randint(17, 21) if kind == "frame" else rng.randint(7, 11)
        x, y = (rng.randint(radius, _SIDE - 1 - radius) for _ in "xy")
        if all(max(abs(x - other.x), abs(y - other.y)) > radius + other.radius + 2 for other in shapes):
            shapes.append(_Shape(kind, rng.choice(_COLOURS), x, y, radius))
            if kind == "frame":
                shapes.append(_Shape(rng.choice(CLASSES[:3]), rng.choice(_COLOURS), x, y, rng.randint(7, 9)))
    rng.shuffle(shapes)
    return shapes


def _predicate(subject: _Shape, target: _Shape) -> str | None:
    """Only neighbours are related. A red shape "warms" them, which only the pixels can tell."""
    dx, dy = subject.x - target.x, subject.y - target.y
    if dx == dy == 0:
        return "inside" if target.kind == "frame" else "contains"
    if dx**2 + dy**2 > _NEAR**2:
        return None
    if subject.colour == _COLOURS[0]:
        return "warms"
    if abs(dx) > abs(dy):
        return "left of" if dx < 0 else "right of"
    return "above" if dy < 0 else "below"


def _paint(shapes: list[_Shape]) -> Image.Image:
    image = Image.new("RGB", (_SIDE, _SIDE), (235, 235, 235))
    draw = ImageDraw.Draw(image)
    for kind, colour, x, y, radius in shapes:
        box = (x - radius, y - radius, x + radius, y + radius)
        if kind == "circle":
            draw.ellipse(box, fill=colour)
        elif kind == "triangle":
            draw.polygon([(x, box[1]), (box[2], box[3]), (box[0], box[3])], fill=colour)
        else:
            draw.rectangle(box, fill=colour if kind == "square" else None, outline=colour, width=5)
    return image


def _annotate(document: dict[str, Any], image_id: int, name: str, shapes: list[_Shape]) -> None:
    boxes, relations = document["annotations"], document["rel_annotations"]
    document["images"].append({"id": image_id, "file_name": name, "width": _SIDE, "height": _SIDE})
    numbered = list(enumerate(shapes, start=len(boxes) + 1))
    for box_id, shape in numbered:
        label = CLASSES.index(shape.kind) + 1
        boxes.append({"id": box_id, "image_id": image_id, "category_id": label, "bbox": shape.bbox})
    for (subject_id, subject), (object_id, target) in permutations(numbered, 2):
        if predicate := _predicate(subject, target):
            ends = {"image_id": image_id, "subject_id": subject_id, "object_id": object_id}
            relations.append(
                {"id": len(relations) + 1, **ends, "predicate_id": PREDICATES.index(predicate) + 1}
            )


def _detect(rng: random.Random, image_id: int, name: str, shapes: list[_Shape]) -> list[dict[str, Any]]:
    """Shaken boxes for most shapes, and one doubtful box of a random class."""
    found = [(shape.kind, shape, rng.uniform(0.7, 1)) for shape in shapes if rng.random() < 0.95]
    found.append((rng.choice(CLASSES), rng.choice(shapes), rng.uniform(0.05, 0.4)))
    return [
        {
            "image_id": image_id,
            "file_name": name,
            "category_id": CLASSES.index(kind) + 1,
            "category_name": kind,
            "bbox": [round(value + rng.uniform(-1.5, 1.5), 1) for value in shape.bbox],
            "score": round(score, 3),
        }
        for kind, shape, score in found
    ]
