"""COCO annotations with `rel_categories` and `rel_annotations`, or with their relations in a file apart."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.coco import entries, id_field, image_of, read_bbox, read_images
from pipeline.data.files import children, find_path, folded
from pipeline.data.records import Tally, located
from pipeline.data.text import read_json
from pipeline.tasks.sgg.formats.common import Format, Labels, json_files_with, labels_from, make_source
from pipeline.tasks.sgg.scenes import Annotations, make_scene

FILE_NAME = "_annotations.coco.json"
_RELATIONS_FILE = "rel.json"
_NO_RELATIONS = (
    f"Annotation files with no rel_annotations, and no relations in a {_RELATIONS_FILE} beside them"
)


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
        has_relations = "rel_annotations" in document
        predicates = (
            _read_labels(document, "rel_categories", "predicate") if has_relations else Labels("", ())
        )
        images = read_images(document, lambda _, name, size: _Image(name, size))
        _read_boxes(document, images, classes)
        if has_relations:
            _read_relations(document, images, predicates)
    if not has_relations and (apart := find_path(path.parent, _RELATIONS_FILE)):
        predicates = _read_relations_file(apart, path.stem, images, tally)
    elif not has_relations:  # A file of boxes alone is input for prediction.
        tally.add(_NO_RELATIONS, path.name)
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


def _read_relations_file(path: Path, split: str, images: dict[int | str, _Image], tally: Tally) -> Labels:
    """EGTR's file: split -> image id -> [subject, object, predicate], counting the image's boxes from 0."""
    document = read_json(path)
    with located(path):
        predicates = labels_from("predicate", entries(document, "rel_categories"))
        key = next((key for key in document if folded(key) == folded(split)), None)
        tally.add(_NO_RELATIONS, split, key is None)
        for image_id, triplets in records.mapping(document.get(key, {}), split).items():
            with located(f"{split}, image {image_id}"):
                image = image_of({"image_id": image_id}, images)
                for triplet in records.sequence(triplets, "its relations"):
                    *ends, predicate = records.sequence(triplet, "a relation", 3)
                    subject, target = (records.index(end, "a box index", len(image.boxes)) for end in ends)
                    image.relations.append((subject, target, predicates(predicate)))
    return predicates


def _position(record: Any, key: str, image: _Image) -> int:
    annotation_id = id_field(record, key)
    if annotation_id not in image.positions:
        raise InputError(f"{key} {annotation_id!r} is not the id of an annotation of {image.name}.")
    return image.positions[annotation_id]


FORMAT = Format(
    f"<split>/{FILE_NAME} or <split>.json, with rel_annotations or a {_RELATIONS_FILE}", find, read
)
