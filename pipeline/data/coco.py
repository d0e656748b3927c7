"""The parts of a COCO annotation file that every task reads alike."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.boxes import from_xywh

T = TypeVar("T")

MAX_SIDE = 1_000_000


def entries(document: Any, key: str) -> list[Any]:
    return records.sequence(records.field(document, key), key)


def id_field(record: Any, key: str) -> int | str:
    return records.identifier(records.field(record, key), key)


def read_size(record: Mapping[str, Any], required: bool = False) -> tuple[int, int]:
    """The record's (width, height), or (0, 0) if it gives none."""
    if not required and not (record.get("width") and record.get("height")):
        return 0, 0
    width, height = (round(records.number(records.field(record, key), key)) for key in ("width", "height"))
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise InputError(f"the size is {width} x {height}; each side should be from 1 to {MAX_SIDE:,}.")
    return width, height


def read_bbox(record: Any) -> tuple[float, float, float, float]:
    """The record's [x, y, width, height] as (x1, y1, x2, y2)."""
    return from_xywh(*records.numbers(records.field(record, "bbox"), "bbox", 4))


def read_images(document: Any, make: Callable[[Any, str, tuple[int, int]], T]) -> dict[int | str, T]:
    """Image id -> `make(record, file name, size)`."""
    images = {}
    for position, record in enumerate(entries(document, "images")):
        with records.located(f"images[{position}]"):
            image_id = id_field(record, "id")
            if image_id in images:
                raise InputError(f"the image id {image_id!r} is used twice.")
            key = "coco_url" if "coco_url" in record and "file_name" not in record else "file_name"  # LVIS
            name = records.text(records.field(record, key), key)
            images[image_id] = make(record, name, read_size(record))
    return images


def image_of(record: Any, images: Mapping[int | str, T]) -> T:
    image_id = id_field(record, "image_id")
    if image_id not in images:
        raise InputError(f"image_id {image_id!r} is not among the images.")
    return images[image_id]
