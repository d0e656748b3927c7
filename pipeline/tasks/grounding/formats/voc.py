"""Pascal VOC: one XML file for each image, with inclusive corners that count from 1."""

from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.boxes import checked
from pipeline.data.coco import read_size
from pipeline.data.files import list_files
from pipeline.data.records import Tally, located
from pipeline.data.xml import read_xml
from pipeline.tasks.grounding.formats.common import read_flag
from pipeline.tasks.grounding.samples import Annotations, Box, ClassList, make_sample


def read(path: Path, tally: Tally) -> Annotations:
    """`path` is a folder of XML files, or one of them."""
    classes, samples = ClassList(), []
    for file in list_files(path, {".xml"}) if path.is_dir() else [path]:
        root = read_xml(file)
        with located(file):
            if root.tag != "annotation":
                raise InputError(f"the outer element should be <annotation>, not <{root.tag}>.")
            boxes = []
            for position, element in enumerate(root.findall("object"), start=1):
                with located(f"object {position}"):
                    boxes.append(_read_box(element, classes))
            name = (root.findtext("filename") or "").strip() or file.stem
            size = _size(root)
        sample = make_sample(file, records.identifier(file.stem, str(file)), name, size, boxes)
        samples.append(replace(sample, own_file=True))
    return Annotations(samples, classes.categories, lists_classes=False)


def _size(root: Element) -> tuple[int, int]:
    """Some tools write 0 for a size that they do not know."""
    sides = {key: (root.findtext(f"size/{key}") or "").strip() or "0" for key in ("width", "height")}
    return read_size({key: records.number(value, key) for key, value in sides.items()})


def _read_box(element: Element, classes: ClassList) -> Box:
    written = [
        records.number(_text(element, f"bndbox/{key}"), key) for key in ("xmin", "ymin", "xmax", "ymax")
    ]
    x1, y1, x2, y2 = checked(written, "xmin <= xmax and ymin <= ymax")
    label = classes.add(records.text(_text(element, "name"), "name"))
    return Box(
        (x1 - 1, y1 - 1, x2, y2), label, difficult=read_flag(element.findtext("difficult"), "difficult")
    )


def _text(element: Element, path: str) -> str:
    text = element.findtext(path)
    if text is None:
        raise InputError(f"<{path}> is missing.")
    return text
