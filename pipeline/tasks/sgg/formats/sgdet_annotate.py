"""The SGDET-Annotate tool's output: a folder with one JSON file for each image."""

from pathlib import Path
from typing import Any

from pipeline.data import records
from pipeline.data.boxes import from_xywh
from pipeline.data.coco import read_size
from pipeline.data.files import children, find_path, list_files, portable
from pipeline.data.records import Tally, located
from pipeline.data.text import read_json, read_text
from pipeline.tasks.sgg.formats.common import Format, Labels, beside, make_source, read_labels
from pipeline.tasks.sgg.scenes import Annotations, Scene, Source, make_scene

_VOCABULARY_FILES = ("labels", "relationships", "attributes")


def find(folder: Path) -> list[Path]:
    """The folders of annotations, down to two levels."""
    if not any(
        find_path(place, "labels.json", "relationships.json") for place in (folder, folder.absolute().parent)
    ):
        return []
    inner = [child for child in children(folder) if child.is_dir()]
    folders = [folder, *inner, *(path for child in inner for path in children(child) if path.is_dir())]
    return [path for path in folders if any('"boxes_1024"' in read_text(file) for file in _files(path))]


def read(path: Path, tally: Tally) -> Annotations:
    """Reads a folder of annotations, or one of its files."""
    classes = read_labels("class", beside(path, "labels.json"))
    predicates = read_labels("predicate", beside(path, "relationships.json"))
    source = make_source(path, classes, predicates, scales_with_image=True)
    scenes = []
    for file in _files(path) if path.is_dir() else [path]:
        record = read_json(file)
        with located(file):
            scenes.append(_read_scene(record, file.stem, source, classes, predicates))
    return Annotations(source, scenes)


def _files(folder: Path) -> list[Path]:
    return [path for path in list_files(folder, {".json"}) if path.stem.lower() not in _VOCABULARY_FILES]


def _read_scene(record: Any, stem: str, source: Source, classes: Labels, predicates: Labels) -> Scene:
    written_boxes = records.sequence(records.field(record, "boxes_1024"), "boxes_1024")
    size = read_size(record, required=True)
    boxes = []
    for position, box in enumerate(written_boxes):
        with located(f"boxes_1024[{position}]"):
            x, y, width, height = (value * max(size) / 1024 for value in records.numbers(box, "the box", 4))
            boxes.append(from_xywh(x - width / 2, y - height / 2, width, height))
    written_labels = records.sequence(
        records.field(record, "labels"), "labels (one for each box)", len(boxes)
    )
    pairs = records.sequence(record.get("relationships", []), "relationships")
    names = records.sequence(
        record.get("predicates", []), "predicates (one for each relationship)", len(pairs)
    )
    relations = []
    for position, (pair, predicate) in enumerate(zip(pairs, names, strict=True)):
        with located(f"relationships[{position}]"):
            ends = [
                records.index(end, "a box index", len(boxes)) for end in records.sequence(pair, "the pair", 2)
            ]
            relations.append((*ends, predicates(predicate)))
    # The tool names each file after its image; "image-name" is a path on the labeller's machine.
    suffix = portable(str(record.get("image-name", ""))).suffix or ".jpg"
    name = stem if stem.lower().endswith(suffix.lower()) else stem + suffix
    image_id = records.identifier(portable(name).stem, "the file name")
    return make_scene(source, image_id, name, size, boxes, list(map(classes, written_labels)), relations)


FORMAT = Format("annotations/<image>.json with labels.json and relationships.json", find, read)
