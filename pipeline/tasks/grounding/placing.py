"""Joining samples to their image files, and fitting the boxes to the images."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.core.errors import InputError, listed
from pipeline.data.boxes import area
from pipeline.data.files import FileIndex, list_files
from pipeline.data.images import IMAGE_SUFFIXES, image_size, same_shape
from pipeline.data.records import Tally
from pipeline.tasks.grounding.samples import Sample

MAX_BOXES = 5000


def place(samples: Sequence[Sample], folder: Path, tally: Tally) -> list[Sample]:
    """The samples with their images under `folder`, those images' sizes, and boxes inside them."""
    index = FileIndex(list_files(folder, IMAGE_SUFFIXES, recursive=True))
    images = [_find(sample, index) for sample in samples]
    if missing := [sample for sample, image in zip(samples, images, strict=True) if image is None]:
        raise InputError(
            f"{missing[0].source}: the images of {len(missing):,} of {len(samples):,} examples are not under "
            f"{folder}: {listed(dict.fromkeys(sample.name for sample in missing), 4)}. Add them, remove "
            "their annotations, or name their folder in config.data.images."
        )
    size_of = functools.cache(image_size)
    return [
        _fit(replace(sample, image=image), size_of(image), tally)
        for sample, image in zip(samples, images, strict=True)
    ]


def _find(sample: Sample, index: FileIndex) -> Path | None:
    # Renaming an image and its XML file leaves the old name inside, which may now be another image's.
    twin = sample.source.suffix.lower() == ".xml" and index.find(sample.source.name, near=sample.source)
    return twin or index.find(sample.name, near=sample.source)


def _fit(sample: Sample, size: tuple[int, int], tally: Tally) -> Sample:
    if len(sample.boxes) > MAX_BOXES:
        raise InputError(
            f"{sample.source}: {sample.name} has {len(sample.boxes):,} boxes; the limit is {MAX_BOXES:,}. "
            "Cut the image into tiles."
        )
    zoom = np.divide(size, sample.size) if all(sample.size) else np.ones(2)
    if all(sample.size) and not same_shape(size, sample.size):
        raise InputError(
            f"{sample.source}: the boxes of {sample.name} are for {sample.size[0]} x {sample.size[1]}, "
            f"but {sample.image} is {size[0]} x {size[1]} when upright. Correct the annotated size, or the "
            "image's EXIF orientation."
        )
    tally.add(
        "Images of another size than annotated, whose boxes were scaled", sample.name, int(any(zoom != 1))
    )
    boxes = sample.boxes * np.tile(zoom, 2)
    clipped = boxes.clip(0, np.tile(size, 2))
    kept = area(clipped) > 0
    moved = (abs(clipped - boxes) > 1).any(1)
    tally.add("Boxes clipped to their image", sample.name, int((moved & kept).sum()))
    tally.add("Boxes dropped for having no area", sample.name, int((area(boxes) <= 0).sum()))
    tally.add(
        "Boxes dropped for lying outside their image", sample.name, int((~kept & (area(boxes) > 0)).sum())
    )
    fitted = replace(sample, size=size, boxes=clipped.astype(np.float32), areas=sample.areas * zoom.prod())
    fitted = fitted if kept.all() else fitted.keeping(kept)
    thin = ~fitted.trainable & ~fitted.crowd
    tally.add("Boxes of one pixel or less a side, scored but not trained on", sample.name, int(thin.sum()))
    tally.add("Crowd boxes, neither trained on nor scored", count=int(fitted.crowd.sum()))
    tally.add("Boxes marked difficult, trained on but not scored", count=int(fitted.difficult.sum()))
    return fitted
