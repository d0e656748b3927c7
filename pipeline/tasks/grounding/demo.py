"""Generated scenes of coloured shapes, written as ODVG: some with a class list, and some with a caption."""

import itertools
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

VERSION = 1  # Raise it when the scenes change.
SIDE = 64
COLOURS = {"red": (220, 50, 47), "green": (60, 170, 60), "blue": (38, 139, 210)}
KINDS = ("circle", "square", "triangle")
CLASSES = [f"{colour} {kind}" for colour, kind in itertools.product(COLOURS, KINDS)]

_LINKS = (" and ", " near ", ", ", " with ", ". ")


class Shape(NamedTuple):
    colour: str
    kind: str
    x: int
    """Of the top left corner, like y."""
    y: int
    side: int

    @property
    def box(self) -> list[int]:
        return [self.x, self.y, self.x + self.side, self.y + self.side]


def write_scenes(folder: Path, images: int) -> None:
    """Writes `images` training scenes, and a twentieth as many each for validation and test."""
    for split in ("train", "val", "test"):
        _write_split(folder, split, images if split == "train" else max(4, images // 20))


def write_demo(config: Any, folder: Path) -> Path:
    """Writes the demo's test scenes, and returns a path for `--data`."""
    _write_split(folder, "test", max(4, config.data.demo_size // 20))
    return folder


def paint(shapes: list[Shape], background: int = 235) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), (background,) * 3)
    draw = ImageDraw.Draw(image)
    for shape in shapes:
        left, top, right, bottom = shape.x, shape.y, shape.x + shape.side - 1, shape.y + shape.side - 1
        fill = COLOURS[shape.colour]
        if shape.kind == "triangle":
            draw.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill)
        else:
            (draw.ellipse if shape.kind == "circle" else draw.rectangle)((left, top, right, bottom), fill)
    return image


def _write_split(folder: Path, split: str, count: int) -> None:
    rng, lines = random.Random(split), []
    (folder / split).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        shapes, name = _scatter(rng), f"{split}/{number:05d}.png"
        paint(shapes, rng.randint(215, 250)).save(folder / name, compress_level=1)
        labels = _caption(rng, shapes) if number % 2 else _instances(shapes)
        lines.append(json.dumps({"filename": name, "width": SIDE, "height": SIDE, **labels}) + "\n")
    (folder / f"{split}.jsonl").write_text("".join(lines))
    (folder / "label_map.json").write_text(json.dumps(dict(enumerate(CLASSES))))


def _scatter(rng: random.Random) -> list[Shape]:
    """Up to five shapes that do not touch."""
    shapes: list[Shape] = []
    wanted = rng.randint(3, 5)
    for _ in range(100):
        side = rng.randint(15, 24)
        x, y = rng.randint(0, SIDE - side), rng.randint(0, SIDE - side)
        gaps = (max(x - s.x - s.side, s.x - x - side, y - s.y - s.side, s.y - y - side) for s in shapes)
        if len(shapes) < wanted and all(gap > 1 for gap in gaps):
            shapes.append(Shape(rng.choice(list(COLOURS)), rng.choice(KINDS), x, y, side))
    return shapes


def _instances(shapes: list[Shape]) -> dict[str, Any]:
    names = [f"{shape.colour} {shape.kind}" for shape in shapes]
    boxes = [
        {"bbox": s.box, "label": CLASSES.index(n), "category": n} for s, n in zip(shapes, names, strict=True)
    ]
    return {"detection": {"instances": boxes}}


def _caption(rng: random.Random, shapes: list[Shape]) -> dict[str, Any]:
    """Names a few of the shapes. A phrase without a colour means the shapes of its kind in any colour."""
    plain = {kind for kind in KINDS if rng.random() < 0.35}
    boxes: dict[str, list[list[int]]] = {}
    for shape in shapes:
        boxes.setdefault(shape.kind if shape.kind in plain else f"{shape.colour} {shape.kind}", []).append(
            shape.box
        )
    caption, regions = "", []
    article = rng.choice(("a ", "the ", ""))
    for phrase in rng.sample(sorted(boxes), rng.randint(1, min(3, len(boxes)))):
        caption += (rng.choice(_LINKS) if caption else "") + article + phrase
        span = [len(caption) - len(phrase), len(caption)]
        regions.append({"bbox": boxes[phrase], "phrase": phrase, "tokens_positive": [span]})
    return {"grounding": {"caption": caption, "regions": regions}}
