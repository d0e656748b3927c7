"""Joining scenes to their image files, and fitting the boxes to the images' real sizes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError, listed
from pipeline.data.boxes import clip
from pipeline.data.files import existing_path, find_path
from pipeline.data.images import MISFIT_REMEDY, ImageFinder, folders_by_split, frame_of_boxes, same_shape
from pipeline.data.records import Tally
from pipeline.tasks.sgg.scenes import Scene


def image_finder(root: Path, images: str) -> ImageFinder | None:
    """What searches the folders of `data.images`; None if images are not to be used."""
    folder = root if root.is_dir() else root.parent
    if images.lower() == "none":
        return None
    by_split = folders_by_split(folder, images)
    if not by_split and images.lower() not in ("", "auto"):
        folder = find_path(folder, images) or existing_path(images, "config.data.images")
    return ImageFinder(folder, by_split)


def find_images(split_of: Mapping[Scene, str], finder: ImageFinder) -> dict[Scene, Path]:
    """The image of every scene among the keys of `split_of`, or of none if the data comes without images."""
    paths = {scene: finder.find(scene.name, scene.source.path, split) for scene, split in split_of.items()}
    found = {scene: path for scene, path in paths.items() if path}
    missing = [scene for scene in paths if scene not in found]
    if found and missing:
        raise InputError(
            f"{missing[0].source.path}: {len(missing):,} of {len(paths):,} images are not under "
            f"{finder.folder_of(split_of[missing[0]])}: {listed((scene.name for scene in missing), 4)}. "
            "Add them, name their folder in config.data.images, or set config.data.images=none to use "
            "geometry and labels alone."
        )
    return found


def place(scene: Scene, image: Path | None, data: Any, tally: Tally) -> Scene:
    """The scene with its image, a known size, and its boxes inside that size. `data` is `config.data`."""
    if len(scene.boxes) > data.max_boxes:
        raise InputError(
            f"{scene.source.path}: {scene.name} has {len(scene.boxes):,} boxes, and the work grows with "
            f"their square. The limit is config.data.max_boxes={data.max_boxes}."
        )
    boxes = scene.boxes
    if image is not None:
        frame = frame_of_boxes(image, data.box_frame, tally)
        boxes = frame.upright_boxes(boxes * _zoom(scene, image, *frame.size, tally))
        width, height = frame.upright_size
    elif scene.width:
        width, height = scene.width, scene.height
    else:
        width, height = (int(side) + 1 for side in np.ceil(boxes[:, 2:].max(0, initial=0)))
        tally.add("Images of unknown size, taken to end where their boxes do")
    clipped = clip(boxes, width, height)
    tally.add("Boxes clipped to their image", scene.name, int((abs(clipped - boxes) > 1).any(1).sum()))
    loops = int((scene.relations[:, 0] == scene.relations[:, 1]).sum())
    tally.add("Relations of a box with itself, which are scored but not trained on", count=loops)
    guessed = image is None and not scene.width
    return replace(scene, width=width, height=height, boxes=clipped, image=image, size_is_guessed=guessed)


def _zoom(scene: Scene, image: Path, width: int, height: int, tally: Tally) -> float:
    if scene.width == 0 or (scene.width, scene.height) == (width, height):
        return 1.0
    if not (same_shape((width, height), (scene.width, scene.height)) or scene.source.scales_with_image):
        raise InputError(
            f"{scene.source.path}: {scene.name} is annotated as {scene.width} x {scene.height}, but "
            f"{image} is {width} x {height}, so the boxes would not fit. {MISFIT_REMEDY}"
        )
    tally.add("Images of another size than annotated, whose boxes were scaled to fit", scene.name)
    return max(width, height) / max(scene.width, scene.height)
