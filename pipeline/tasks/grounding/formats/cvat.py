"""CVAT for images 1.1: one XML file for a task or a project, with shapes in pixels."""

from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.boxes import checked, from_xywh
from pipeline.data.coco import read_size
from pipeline.data.records import Tally, located
from pipeline.data.xml import read_xml
from pipeline.tasks.grounding.formats.shapes import (
    ENCLOSED,
    NO_AREA,
    Outlines,
    Points,
    around_ellipse,
    around_rectangle,
)
from pipeline.tasks.grounding.samples import Annotations, ClassList, Sample, make_sample

_OPEN_SHAPES = ("points", "polyline", "skeleton", "cuboid", "tag")


def read(path: Path, tally: Tally) -> Annotations:
    root, classes, samples = read_xml(path), ClassList(), []
    with located(path):
        if root.tag != "annotations":
            raise InputError(f"the outer element should be <annotations>, not <{root.tag}>.")
        if root.find("track") is not None:
            raise InputError("it holds a video's tracks. Export the task as 'CVAT for images'.")
        for label in root.iterfind("meta/*/labels/label"):
            if (label.findtext("type") or "").strip() not in _OPEN_SHAPES:
                classes.add(records.text(label.findtext("name"), "a label's name"))
        for position, image in enumerate(root.iterfind("image")):
            with located(f"image {image.get('name', position)}"):
                samples.append(_read_image(image, position, path, classes, tally))
    return Annotations(samples, classes.categories)


def _read_image(image: Element, position: int, path: Path, classes: ClassList, tally: Tally) -> Sample:
    name, outlines = records.text(records.field(image.attrib, "name"), "name"), Outlines()
    for number, shape in enumerate(image, start=1):
        with located(f"<{shape.tag}> {number}"):
            if shape.tag in _OPEN_SHAPES:
                tally.add(NO_AREA, f"{shape.tag} in {name}")
                continue
            degrees = records.number(shape.get("rotation", 0), "rotation")
            tally.add(ENCLOSED, name, shape.tag != "box" or degrees != 0)
            label = classes.add(records.text(records.field(shape.attrib, "label"), "label"))
            # Boxes are whole objects, which a group only relates. Group 0 is none.
            group = None if shape.tag == "box" else records.integer(shape.get("group_id", 0), "group_id")
            outlines.add(_points(shape, degrees), label, group or None)
    image_id = records.identifier(image.get("id", position), "id")
    sample = make_sample(path, image_id, name, read_size(image.attrib), outlines.boxes())
    return replace(sample, subset=image.get("subset", "").strip())


def _points(shape: Element, degrees: float) -> Points:
    def values(*keys: str) -> list[float]:
        return [records.number(records.field(shape.attrib, key), key) for key in keys]

    if shape.tag == "box":
        return around_rectangle(
            *checked(values("xtl", "ytl", "xbr", "ybr"), "xtl <= xbr and ytl <= ybr"), degrees
        )
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = values("cx", "cy", "rx", "ry")
        return around_ellipse(x, y, radius_x, radius_y, degrees)
    if shape.tag == "mask":
        return around_rectangle(*from_xywh(*values("left", "top", "width", "height")))
    if shape.tag == "polygon":
        written = records.text(records.field(shape.attrib, "points"), "points")
        return [records.numbers(point.split(","), "a point", 2) for point in written.split(";")]
    raise InputError(f"it is not one of box, ellipse, mask, polygon, {', '.join(_OPEN_SHAPES)}.")
