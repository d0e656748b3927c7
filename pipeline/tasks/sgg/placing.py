"""Joining scenes to their image files, and fitting the boxes to the images' real sizes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.core.errors import InputError, listed
from pipeline.data.boxes import clip
from pipeline.data.files import FileIndex, existing_path, find_path, list_files
from pipeline.data.images import IMAGE_SUFFIXES, image_size, same_shape
from pipeline.data.records import Tally
from pipeline.tasks.sgg.scenes import Scene


def image_folder(root: Path, images: str) -> Path | None:
    """The folder to search for images, given `data.images`; None if they are not to be used."""
    folder = root if root.is_dir() else root.parent
    if images.lower() == "none":
        return None
    if images.lower() in ("", "auto"):
        return folder
    return find_path(folder, images) or existing_path(images, "config.data.images")


def find_images(scenes: Sequence[Scene], folder: Path) -> dict[Scene, Path]:
    """The image under `folder` of every scene, or of none if the data comes without images."""
    index = FileIndex(list_files(folder, IMAGE_SUFFIXES, recursive=True))
    found = {scene: path for scene in scenes if (path := index.find(scene.name, near=scene.source.path))}
    missing = [scene for scene in scenes if scene not in found]
    if found and missing:
        raise InputError(
            f"{missing[0].source.path}: {len(missing):,} of {len(scenes):,} images are not under "
            f"{folder}: {listed((scene.name for scene in missing), 4)}. Add them, name their folder in "
            "config.data.images, or set config.data.images=none to use geometry and labels alone."
        )
    return found


def place(scene: Scene, image: Path | None, max_boxes: int, tally: Tally) -> Scene:
    """The scene with its image, a known size, and its boxes inside that size."""
    if len(scene.boxes) > max_boxes:
        raise InputError(
            f"{scene.source.path}: {scene.name} has {len(scene.boxes):,} boxes, and the work grows with "
            f"their square. The limit is config.data.max_boxes={max_boxes}."
        )
    boxes = scene.boxes
    if image is not None:
        width, height = image_size(image)
        boxes = boxes * _zoom(scene, image, width, height, tally)
    elif scene.width:
        width, height = scene.width, scene.height
    else:
        width, height = (int(side) + 1 for side in np.ceil(boxes[:, 2:].max(0, initial=0)))
        tally.add("Images of unknown size, taken to end where their boxes do")
    clipped = clip(boxes, width, height)
    tally.add("Boxes clipped to their image", scene.name, int((abs(clipped - boxes) > 1).any(1).sum()))
    loops = int((scene.relations[:, 0] == scene.relations[:, 1]).sum())
    tally.add("Relations of a box with itself, which are scored but not trained on", count=loops)
    return replace(scene, width=width, height=height, boxes=clipped, image=image)


def _zoom(scene: Scene, image: Path, width: int, height: int, tally: Tally) -> float:
    if scene.width == 0 or (scene.width, scene.height) == (width, height):
        return 1.0
    if not (same_shape((width, height), (scene.width, scene.height)) or scene.source.scales_with_image):
        raise InputError(
            f"{scene.source.path}: {scene.name} is annotated as {scene.width} x {scene.height}, but "
            f"{image} is {width} x {height} when upright, so the boxes would not fit. Correct the size "
            "or the EXIF orientation."
        )
    tally.add("Images of another size than annotated, whose boxes were scaled to fit", scene.name)
    return max(width, height) / max(scene.width, scene.height)
