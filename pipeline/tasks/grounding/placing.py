"""Joining samples to their image files, and fitting the boxes to the images."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.core.errors import InputError, listed
from pipeline.data.boxes import area
from pipeline.data.files import portable
from pipeline.data.images import MISFIT_REMEDY, Frame, ImageFinder, frame_of_boxes, same_shape
from pipeline.data.records import Tally
from pipeline.tasks.grounding.samples import Sample

MAX_BOXES = 5000


def place(split_of: Mapping[Sample, str], finder: ImageFinder, box_frame: str, tally: Tally) -> list[Sample]:
    """The samples of `split_of`, with their images, those images' sizes, and boxes inside them."""
    images = {sample: sample.image or _find(sample, split, finder) for sample, split in split_of.items()}
    if missing := [sample for sample, image in images.items() if image is None]:
        names = listed(dict.fromkeys(sample.name for sample in missing), 4)
        raise InputError(
            f"{missing[0].source}: the images of {len(missing):,} of {len(images):,} examples are not under "
            f"{finder.folder_of(split_of[missing[0]])}: {names}. Add them, remove their annotations, or "
            "name their folder in config.data.images."
        )
    frame_of = functools.cache(lambda image: frame_of_boxes(image, box_frame, tally))
    return [_fit(replace(sample, image=image), frame_of(image), tally) for sample, image in images.items()]


def _find(sample: Sample, split: str, finder: ImageFinder) -> Path | None:
    # Renaming an image and its own file leaves the old name inside, which may now be another image's.
    written = portable(sample.name)
    renamed = str(written.parent / (sample.source.stem + (written.suffix or ".jpg")))
    twin = finder.find(renamed, sample.source, split) if sample.own_file else None
    # CVAT keeps each subset's images in a folder of that name.
    return twin or finder.find(str(portable(sample.subset) / written), sample.source, split)


def _fit(sample: Sample, frame: Frame, tally: Tally) -> Sample:
    if len(sample.boxes) > MAX_BOXES:
        raise InputError(
            f"{sample.source}: {sample.name} has {len(sample.boxes):,} boxes; the limit is {MAX_BOXES:,}. "
            "Cut the image into tiles."
        )
    if sample.relative:  # Files hold about six digits, so a finer place than this is noise.
        scaled = (sample.boxes * np.tile(frame.size, 2)).round(2)
        sample = replace(sample, size=frame.size, boxes=scaled, areas=area(scaled), relative=False)
    zoom = np.divide(frame.size, sample.size) if all(sample.size) else np.ones(2)
    if all(sample.size) and not same_shape(frame.size, sample.size):
        raise InputError(
            f"{sample.source}: the boxes of {sample.name} are for {sample.size[0]} x {sample.size[1]}, "
            f"but {sample.image} is {frame.size[0]} x {frame.size[1]}. {MISFIT_REMEDY}"
        )
    tally.add(
        "Images of another size than annotated, whose boxes were scaled", sample.name, int(any(zoom != 1))
    )
    boxes, size = frame.upright_boxes(sample.boxes * np.tile(zoom, 2)), frame.upright_size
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
