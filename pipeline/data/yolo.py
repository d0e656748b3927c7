"""YOLO's files, as Ultralytics defines them: a text file of boxes for each image, and class names."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.boxes import enclosing, from_xywh
from pipeline.data.records import Tally, located
from pipeline.data.text import read_lines, read_text

YAML_SUFFIXES = (".yaml", ".yml")
CLASS_FILE = "classes.txt"
"""Labelling tools put it among the label files."""

_MAX_FILE_BYTES = 2**24
_MAX_SHARE = 2  # A box may reach a little beyond its image. Far beyond it, the numbers are pixels.


class Line(NamedTuple):
    class_id: int
    corners: tuple[float, float, float, float]
    """x1, y1, x2, y2 as shares of the image's width and height."""
    score: float | None


def read_boxes(
    path: Path, classes: int, tally: Tally, *, scored: bool = False, pose: bool = False
) -> list[Line]:
    """A line is a class and then a box's centre and size, or the corners of a polygon.

    Args:
        path: A file of labels or of predictions.
        classes: How many there are.
        tally: Counts the polygons.
        scored: Whether a line may end in a score.
        pose: Whether keypoints follow the box. They are not read.
    """
    boxes = []
    for number, line in read_lines(path, _MAX_FILE_BYTES):
        with located(f"{path}, line {number}"):
            first, *rest = line.split()
            values = records.numbers(rest[:4] if pose else rest, "the line")
            score = values.pop() if scored and len(values) % 2 else None
            # Six numbers in a prediction are a box, a score and a track's id, which look like a triangle.
            if len(values) < 4 or len(values) % 2 or (scored and len(rest) == 6):
                raise InputError(
                    f"there are {1 + len(rest)} fields. A line is 'class x_center y_center width height"
                    f"{' score' * scored}' with spaces between, or a class and a polygon's corners."
                )
            if max(map(abs, values)) > _MAX_SHARE:
                raise InputError("the numbers should be shares of the image's size, from 0 to 1, not pixels.")
            if len(values) == 4:
                x, y, width, height = values
                corners = from_xywh(x - width / 2, y - height / 2, width, height)
            else:
                tally.add("Shapes read as the box around them", path.name)
                corners = enclosing(list(zip(values[::2], values[1::2], strict=True)))
            boxes.append(Line(records.index(first, "the class", classes), corners, score))
    return boxes


def is_description(path: Path) -> bool:
    """Whether a YAML file describes a data set, found without parsing it."""
    text = read_text(path, _MAX_FILE_BYTES)
    return all(
        re.search(rf"(^|[\s{{,])[\"']?({keys})[\"']?\s*:", text) for keys in ("names|nc", "train|val|test")
    )


def read_description(path: Path) -> dict[str, Any]:
    """Every value is text, so that a class called `no` keeps its name and no tag can run code."""
    try:
        content = yaml.load(read_text(path, _MAX_FILE_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(f"{where}: not valid YAML ({getattr(error, 'problem', 'unreadable')}).") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold keys such as names, train and val.")
    return content


def read_names(path: Path) -> list[str]:
    """The classes in the order of their ids, from a data set's YAML file or from one name a line."""
    if path.suffix.lower() not in YAML_SUFFIXES:
        return [name for _, name in read_lines(path, _MAX_FILE_BYTES)]
    content = read_description(path)
    with located(path):
        names = records.field(content, "names")
        if isinstance(names, dict):
            by_id = {records.index(key, "each id in names", len(names)): name for key, name in names.items()}
            names = [by_id.get(class_id) for class_id in range(len(names))]
        names = [records.text(name, "each of names") for name in records.sequence(names, "names")]
        if content.get("nc") and records.integer(content["nc"], "nc") != len(names):
            raise InputError(f"nc is {content['nc']}, but there are {len(names)} names.")
    return names
