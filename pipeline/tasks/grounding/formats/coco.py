"""COCO annotations, with Roboflow's and ODinW's habits, and MDETR's captioned form of them."""

from functools import partial
from pathlib import Path
from typing import Any

from pipeline.data import records
from pipeline.data.coco import entries, id_field, image_of, read_bbox, read_images
from pipeline.data.records import Tally, located
from pipeline.data.text import read_json
from pipeline.tasks.grounding.formats.common import NO_PHRASE, ClassIds, read_caption, read_flag, read_phrase
from pipeline.tasks.grounding.samples import Annotations, Box, Phrase, make_sample


class _Image:
    def __init__(self, record: dict[str, Any], name: str, size: tuple[int, int], captioned: bool) -> None:
        self.name, self.size = name, size
        self.boxes: list[Box] = []
        self.caption: str | None = None
        self.queries: list[Phrase] = []
        if captioned:
            self.caption = caption = read_caption(records.field(record, "caption"))
            asked = records.sequence(record.get("tokens_positive_eval") or [], "tokens_positive_eval")
            self.queries = [
                p for spans in asked if (p := read_phrase(spans, caption, "tokens_positive_eval"))
            ]


def read(path: Path, tally: Tally, *, captioned: bool) -> Annotations:
    document = read_json(path)
    with located(path):
        images = read_images(document, partial(_Image, captioned=captioned))
        # COCO's test sets come without annotations.
        annotations = records.sequence(document.get("annotations", []), "annotations")
        classes = ClassIds([] if captioned else _named_ids(document, annotations, tally), tally)
        for position, record in enumerate(annotations):
            with located(f"annotations[{position}]"):
                _add_box(record, image_of(record, images), classes, tally)
    samples = [
        make_sample(path, image_id, image.name, image.size, image.boxes, image.caption, image.queries)
        for image_id, image in images.items()
    ]
    return Annotations(samples, classes.categories)


def _add_box(record: dict[str, Any], image: _Image, classes: ClassIds, tally: Tally) -> None:
    label: int | Phrase
    if image.caption is None:
        label = classes(records.field(record, "category_id"), "category_id")
    elif not (label := read_phrase(records.field(record, "tokens_positive"), image.caption)):
        tally.add(NO_PHRASE, image.name)
        return
    area = records.number(record.get("area") or 0, "area")
    crowd = read_flag(record.get("iscrowd"), "iscrowd")
    difficult = read_flag(record.get("ignore"), "ignore")
    image.boxes.append(Box(read_bbox(record), label, max(area, 0), crowd, difficult))


def _named_ids(document: Any, annotations: list[Any], tally: Tally) -> list[tuple[int | str, str]]:
    """(id, name) of each category but the unused parent that Roboflow puts first."""
    categories = []
    for position, record in enumerate(entries(document, "categories")):
        with located(f"categories[{position}]"):
            name = records.text(records.field(record, "name"), "name")
            categories.append((id_field(record, "id"), name, str(record.get("supercategory")).strip()))
    parents = {parent for *_, parent in categories}
    unused = {class_id for class_id, name, parent in categories if parent == "none" and name in parents}
    for position, record in enumerate(annotations if unused else ()):
        with located(f"annotations[{position}]"):
            unused.discard(id_field(record, "category_id"))
    for class_id, name, _ in categories:
        tally.add("Unused parent categories left out", name, int(class_id in unused))
    return [(class_id, name) for class_id, name, _ in categories if class_id not in unused]
