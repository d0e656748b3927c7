"""The Visual Relationship Detection data set: file name -> relations, each with its two boxes."""

from pathlib import Path
from typing import Any

from pipeline.data import records
from pipeline.data.boxes import checked
from pipeline.data.files import find_path, list_files, portable
from pipeline.data.records import Tally, located
from pipeline.data.text import read_json
from pipeline.tasks.sgg.formats.common import Format, Labels, beside, make_source, read_labels
from pipeline.tasks.sgg.scenes import Annotations, make_scene


def find(folder: Path) -> list[Path]:
    folder = find_path(folder, "json_dataset") or folder
    if not (find_path(folder, "objects.json") or find_path(folder, "predicates.json")):
        return []
    files = [
        path for path in list_files(folder, {".json"}) if path.stem.lower() not in ("objects", "predicates")
    ]
    return [path for path in files if "annotations" in path.stem.lower()] or files


def read(path: Path, tally: Tally) -> Annotations:
    classes = read_labels("class", beside(path, "objects.json"))
    predicates = read_labels("predicate", beside(path, "predicates.json"))
    source = make_source(path, classes, predicates)
    document = read_json(path)
    scenes = []
    with located(path):
        for name, written in sorted(records.mapping(document, "the file").items()):
            # There is no list of objects: an object is a distinct label and box.
            objects: dict[tuple[int, tuple[float, ...]], int] = {}
            relations = []
            for position, record in enumerate(records.sequence(written, f"the value of {name!r}")):
                with located(f"{name}, relation {position}"):
                    ends = [_read_object(record, role, classes) for role in ("subject", "object")]
                    pair = [objects.setdefault(end, len(objects)) for end in ends]
                    relations.append((*pair, predicates(records.field(record, "predicate"))))
            image_id = records.identifier(portable(name).stem, "each file name")
            boxes, labels = [box for _, box in objects], [label for label, _ in objects]
            scenes.append(make_scene(source, image_id, name.strip(), (0, 0), boxes, labels, relations))
    return Annotations(source, scenes)


def _read_object(record: Any, role: str, classes: Labels) -> tuple[int, tuple[float, ...]]:
    written = records.field(record, role)
    with located(role):
        top, bottom, left, right = records.numbers(records.field(written, "bbox"), "bbox", 4)
        box = checked((left, top, right, bottom), "[ymin, ymax, xmin, xmax]")
        return classes(records.field(written, "category")), box


FORMAT = Format("annotations_<split>.json with objects.json and predicates.json", find, read)
