"""The annotation formats, and which of them a folder holds."""

import re
from collections import defaultdict
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.data.files import children, list_files
from pipeline.data.records import Tally
from pipeline.data.splits import split_of
from pipeline.data.text import read_text
from pipeline.data.xml import MAX_XML_BYTES
from pipeline.data.yolo import YAML_SUFFIXES, is_description
from pipeline.tasks.grounding.formats import coco, cvat, labelme, odvg, voc, yolo
from pipeline.tasks.grounding.samples import Annotations

LAYOUTS = {
    "coco": "JSON files with images, annotations and categories, such as train/_annotations.coco.json",
    "mdetr": "the same, with a caption for each image and tokens_positive for each annotation",
    "odvg": "JSON Lines files with filename, and detection or grounding, such as train.jsonl",
    "voc": "an XML file for each image, such as Annotations/NAME.xml",
    "yolo": "data.yaml with names, train and val, and labels/NAME.txt for each images/NAME.jpg",
    "labelme": "a JSON file with shapes and imagePath for each image, such as NAME.json",
    "cvat": "annotations.xml, exported as 'CVAT for images'",
}
"""In order of preference."""

_READERS = {"odvg": odvg, "voc": voc, "yolo": yolo, "labelme": labelme, "cvat": cvat}
_FILE_FOR_EACH_IMAGE = ("voc", "labelme")
_JSON = (".json", ".jsonl")
# ODinW keeps Roboflow's own file beside its cleaned one; COCO has keypoint files beside its boxes.
_PREFERRED = ("annotations_without_background", "instances_")


def format_of(path: Path) -> str | None:
    """The format of a file, found without parsing it."""
    suffix = path.suffix.lower()
    if suffix in YAML_SUFFIXES:
        return "yolo" if is_description(path) else None
    if suffix == ".xml":
        outer = re.search(r"<annotation(s?)[\s/>]", read_text(path, MAX_XML_BYTES))
        return ("cvat" if outer[1] else "voc") if outer else None
    if suffix not in _JSON:
        return None
    text = read_text(path)
    if not text.strip() and split_of(path.stem):
        raise InputError(f"{path} is empty; it should hold annotations.")
    if '"shapes"' in text and '"imagePath"' in text:
        return "labelme"
    if '"filename"' in text and ('"instances"' in text or '"regions"' in text) and '"file_name"' not in text:
        return "odvg"
    if '"tokens_positive' in text and '"caption"' in text:
        return "mdetr"
    named = path.name.lower().endswith(".coco.json")
    return "coco" if named or '"categories"' in text or ('"images"' in text and '"bbox"' in text) else None


def find(root: Path) -> dict[str, list[Path]]:
    """Format -> its annotations: `root` itself, or those in it and in the folders directly under it."""
    if not root.is_dir():
        return {name: [root]} if (name := format_of(root)) else {}
    found: dict[str, list[Path]] = defaultdict(list)
    for folder in [root, *filter(Path.is_dir, children(root))]:
        for name, paths in _in_folder(folder).items():
            found[name] += [path for path in paths if path.name.lower().startswith(_PREFERRED)] or paths
    return {name: found[name] for name in LAYOUTS if name in found}


def _in_folder(folder: Path) -> dict[str, list[Path]]:
    """Where each image has a file, the folder stands for them all."""
    found: dict[str, list[Path]] = defaultdict(list)
    for path in list_files(folder, (*_JSON, ".xml", *YAML_SUFFIXES)):
        if path.suffix.lower() == ".xml" and "voc" in found:
            continue
        if (name := format_of(path)) in _FILE_FOR_EACH_IMAGE:
            found[name] = [folder]
        elif name:
            found[name].append(path)
    return found


def read(path: Path, name: str, tally: Tally) -> Annotations:
    if name in ("coco", "mdetr"):
        return coco.read(path, tally, captioned=name == "mdetr")
    return _READERS[name].read(path, tally)


def unrecognised(root: Path, wanted: str) -> InputError:
    layouts = [f"  {name}: {layout}" for name, layout in LAYOUTS.items() if wanted in ("auto", name)]
    heading = f"{root} holds no box annotations (config.data.format={wanted}). Name a folder with:"
    return InputError("\n".join([heading, *layouts]))
