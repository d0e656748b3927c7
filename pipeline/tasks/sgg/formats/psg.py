"""The Panoptic Scene Graph data set's single JSON file. Only its boxes are read, not its masks."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.data import records
from pipeline.data.boxes import checked, from_xywh
from pipeline.data.coco import read_size
from pipeline.data.records import Tally, located
from pipeline.data.text import read_json
from pipeline.tasks.sgg.formats.common import Format, Labels, json_files_with, make_source
from pipeline.tasks.sgg.scenes import Annotations, Scene, Source, make_scene

VALIDATION_IMAGES = 1000
_XYWH_MODE = 1  # Detectron2's BoxMode.XYWH_ABS.


def find(folder: Path) -> list[Path]:
    return json_files_with(folder, "predicate_classes")


def read(path: Path, tally: Tally) -> Annotations:
    document = read_json(path)
    with located(path):
        things, stuff, predicate_names, data = (
            records.sequence(records.field(document, key), key)
            for key in ("thing_classes", "stuff_classes", "predicate_classes", "data")
        )
        classes, predicates = (
            Labels("class", enumerate(things + stuff)),
            Labels("predicate", enumerate(predicate_names)),
        )
        source = replace(make_source(path, classes, predicates), scores_repeats=False)
        written_ids = records.sequence(document.get("test_image_ids", []), "test_image_ids")
        test_ids = {records.identifier(image_id, "each of test_image_ids") for image_id in written_ids}
        scenes = []
        for position, record in enumerate(data):
            with located(f"data[{position}]"):
                scenes.append(_read_scene(record, source, classes, predicates))

    related = [scene for scene in scenes if len(scene.relations)]
    tally.add("Images without relations, left out of PSG's splits", count=len(scenes) - len(related))
    rest = [scene for scene in related if scene.id not in test_ids]
    held_out = VALIDATION_IMAGES if len(rest) > VALIDATION_IMAGES else 0
    splits = {
        "train": rest[held_out:],
        "val": rest[:held_out],
        "test": [scene for scene in related if scene.id in test_ids],
    }
    return Annotations(source, scenes, splits)


def _read_scene(record: Any, source: Source, classes: Labels, predicates: Labels) -> Scene:
    boxes, labels, relations = [], [], []
    for position, annotation in enumerate(
        records.sequence(records.field(record, "annotations"), "annotations")
    ):
        with located(f"annotations[{position}]"):
            box = records.numbers(records.field(annotation, "bbox"), "bbox", 4)
            is_xywh = records.identifier(annotation.get("bbox_mode", 0), "bbox_mode") == _XYWH_MODE
            boxes.append(from_xywh(*box) if is_xywh else checked(box, "[x1, y1, x2, y2]"))
            labels.append(classes(records.field(annotation, "category_id")))
    for position, relation in enumerate(records.sequence(record.get("relations", []), "relations")):
        with located(f"relations[{position}]"):
            subject, target, predicate = records.sequence(relation, "a relation", 3)
            ends = (
                records.index(subject, "the subject", len(boxes)),
                records.index(target, "the object", len(boxes)),
            )
            relations.append((*ends, predicates(predicate)))
    image_id = records.identifier(records.field(record, "image_id"), "image_id")
    name = records.text(records.field(record, "file_name"), "file_name")
    return make_scene(source, image_id, name, read_size(record), boxes, labels, relations)


FORMAT = Format(
    "psg.json, or one JSON file with thing_classes, stuff_classes, predicate_classes and data", find, read
)
