"""COCO annotations with `rel_categories` and `rel_annotations`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.coco import entries, id_field, image_of, read_bbox, read_images
from pipeline.data.files import children, find_path
from pipeline.data.records import Tally, located
from pipeline.data.text import read_json
from pipeline.tasks.sgg.formats.common import Format, Labels, json_files_with, make_source
from pipeline.tasks.sgg.scenes import Annotations, make_scene

FILE_NAME = "_annotations.coco.json"


@dataclass
class _Image:
    name: str
    size: tuple[int, int]
    boxes: list[Any] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    relations: list[tuple[int, int, int]] = field(default_factory=list)
    positions: dict[int | str, int] = field(default_factory=dict)
    """Annotation id -> index into the boxes."""


def find(folder: Path) -> list[Path]:
    conventional = [path for child in (folder, *children(folder)) if (path := find_path(child, FILE_NAME))]
    places = filter(None, (folder, find_path(folder, "annotations")))
    return conventional or [path for place in places for path in json_files_with(place, "categories")]


def read(path: Path, tally: Tally) -> Annotations:
    document = read_json(path)
    with located(path):
        classes = _read_labels(document, "categories", "class")
        # A file of boxes alone is input for prediction.
        has_relations = "rel_annotations" in document
        predicates = (
            _read_labels(document, "rel_categories", "predicate") if has_relations else Labels("", ())
        )
        images = read_images(document, lambda _, name, size: _Image(name, size))
        _read_boxes(document, images, classes)
        if has_relations:
            _read_relations(document, images, predicates)
    source = make_source(path, classes, predicates)
    scenes = [
        make_scene(source, image_id, image.name, image.size, image.boxes, image.labels, image.relations)
        for image_id, image in images.items()
    ]
    return Annotations(source, scenes)


def _read_labels(document: Any, key: str, kind: str) -> Labels:
    named_ids = []
    for position, record in enumerate(entries(document, key)):
        with located(f"{key}[{position}]"):
            named_ids.append((records.field(record, "id"), records.field(record, "name")))
    return Labels(kind, named_ids)


def _read_boxes(document: Any, images: dict[int | str, _Image], classes: Labels) -> None:
    for position, record in enumerate(entries(document, "annotations")):
        with located(f"annotations[{position}]"):
            image, annotation_id = image_of(record, images), id_field(record, "id")
            if annotation_id in image.positions:
                raise InputError(f"the annotation id {annotation_id!r} is used twice in {image.name}.")
            image.positions[annotation_id] = len(image.boxes)
            image.boxes.append(read_bbox(record))
            image.labels.append(classes(records.field(record, "category_id")))


def _read_relations(document: Any, images: dict[int | str, _Image], predicates: Labels) -> None:
    for position, record in enumerate(entries(document, "rel_annotations")):
        with located(f"rel_annotations[{position}]"):
            image = image_of(record, images)
            subject, target = (_position(record, key, image) for key in ("subject_id", "object_id"))
            image.relations.append((subject, target, predicates(records.field(record, "predicate_id"))))


def _position(record: Any, key: str, image: _Image) -> int:
    annotation_id = id_field(record, key)
    if annotation_id not in image.positions:
        raise InputError(f"{key} {annotation_id!r} is not the id of an annotation of {image.name}.")
    return image.positions[annotation_id]


FORMAT = Format(f"<split>/{FILE_NAME} with rel_categories and rel_annotations", find, read)
