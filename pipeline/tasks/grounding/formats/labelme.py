"""LabelMe: one JSON file for each image, with shapes in pixels."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.coco import entries, read_size
from pipeline.data.files import list_files
from pipeline.data.records import Tally, located
from pipeline.data.text import read_json
from pipeline.tasks.grounding.formats.shapes import ENCLOSED, NO_AREA, Outlines, around_ellipse
from pipeline.tasks.grounding.samples import Annotations, ClassList, make_sample

_FEWEST_POINTS = {
    "rectangle": 2,
    "circle": 2,
    "mask": 2,
    "polygon": 3,
    "oriented_rectangle": 4,
    "rotation": 4,
}
_OPEN_SHAPES = ("point", "points", "line", "linestrip")
_NO_CLASS = ("__ignore__", "_background_")


def read(path: Path, tally: Tally) -> Annotations:
    """`path` is a folder of JSON files, or one of them."""
    classes, samples = ClassList(), []
    for file in list_files(path, {".json"}) if path.is_dir() else [path]:
        record = read_json(file)
        if path.is_dir() and not (isinstance(record, dict) and record.keys() & {"shapes", "imagePath"}):
            tally.add("JSON files that are not LabelMe's, left out", file.name)
            continue
        with located(file):
            name, outlines = records.text(records.field(record, "imagePath"), "imagePath"), Outlines()
            for position, shape in enumerate(entries(record, "shapes")):
                with located(f"shapes[{position}]"):
                    _add_shape(shape, outlines, classes, file.name, tally)
            size = read_size({"width": record.get("imageWidth"), "height": record.get("imageHeight")})
        sample = make_sample(file, records.identifier(file.stem, str(file)), name, size, outlines.boxes())
        samples.append(replace(sample, own_file=True))
    return Annotations(samples, classes.categories, lists_classes=False)


def _add_shape(shape: Any, outlines: Outlines, classes: ClassList, where: str, tally: Tally) -> None:
    label = records.text(records.field(shape, "label"), "label")
    kind = records.text(shape.get("shape_type") or "polygon", "shape_type")
    if kind in _OPEN_SHAPES or label in _NO_CLASS:
        tally.add(NO_AREA if kind in _OPEN_SHAPES else f"Shapes labelled {label}, left out", where)
        return
    if kind not in _FEWEST_POINTS:
        raise InputError(f"shape_type {kind!r} is not one of {', '.join([*_FEWEST_POINTS, *_OPEN_SHAPES])}.")
    points: Any = [records.numbers(point, "a point", 2) for point in entries(shape, "points")]
    if len(points) < _FEWEST_POINTS[kind]:
        tally.add(NO_AREA, where)
        return
    if kind == "circle":  # Its centre, and a point on its edge.
        radius = math.dist(points[0], points[1])
        points = around_ellipse(points[0][0], points[0][1], radius, radius)
    tally.add(ENCLOSED, where, kind != "rectangle")
    # Rectangles are whole objects, which a group only relates.
    group = None if kind == "rectangle" else shape.get("group_id")
    outlines.add(points, classes.add(label), None if group is None else records.identifier(group, "group_id"))
