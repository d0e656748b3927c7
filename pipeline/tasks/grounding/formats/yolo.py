"""YOLO: a YAML file names the classes and each split's images, and each image has a text file of boxes."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data import records, yolo
from pipeline.data.files import PathFinder, folded, list_files
from pipeline.data.images import IMAGE_SUFFIXES
from pipeline.data.records import Tally, located
from pipeline.data.text import read_lines
from pipeline.tasks.grounding.formats.common import ClassIds
from pipeline.tasks.grounding.samples import Annotations, Box, make_sample

_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_NOTHING: tuple[object, ...] = ("", "null", "~", "None", [])


def read(path: Path, tally: Tally) -> Annotations:
    description, names, finder = yolo.read_description(path), yolo.read_names(path), PathFinder()
    classes, samples, label_files = ClassIds(enumerate(names), tally), [], set()
    with located(path):
        subsets = _Images(path.parent, description, finder).of_splits(tally)
    for split, images in subsets:
        for image in images:
            labels = _label_file(image, finder)
            tally.add("Images with no label file, which train as background", image.name, labels is None)
            lines = (
                yolo.read_boxes(labels, len(names), tally, pose="kpt_shape" in description) if labels else []
            )
            boxes = [Box(line.corners, classes(line.class_id, "the class")) for line in lines]
            name = Path(os.path.relpath(image, path.parent)).as_posix()
            sample = make_sample(labels or path, records.identifier(image.stem, name), name, (1, 1), boxes)
            samples.append(replace(sample, image=image, subset=split, relative=True))
            label_files.add(labels)
    for folder in sorted({file.parent for file in label_files if file}):
        for file in list_files(folder, {".txt"}):
            unused = file not in label_files and folded(file.name) != yolo.CLASS_FILE
            tally.add("Label files of no image in a split", file.name, unused)
    return Annotations(samples, classes.categories)


class _Images:
    """Finds what the YAML file names. Its paths are often those of another machine, or start with ../."""

    def __init__(self, folder: Path, description: dict[str, Any], finder: PathFinder) -> None:
        self._folder, self._description, self._finder = folder, description, finder
        base = description.get("path", "")
        self._base = "" if base in _NOTHING else records.text(base, "path")

    def of_splits(self, tally: Tally) -> list[tuple[str, list[Path]]]:
        found = []
        for key, split in _KEYS.items():
            value = self._description.get(key, "")
            for name in () if value in _NOTHING else value if isinstance(value, list) else [value]:
                path = self._find(records.text(name, key), self._folder)
                if path is None and split == "train":
                    raise InputError(f"train: {name!r} is not under {self._folder}. Correct the path.")
                # Roboflow names all three splits, whichever of them the export has.
                tally.add(
                    "Splits that the YAML file names, but that are not there", f"{key}: {name}", not path
                )
                found += [(split, self._images_in(path))] if path else []
        return found

    def _images_in(self, path: Path) -> list[Path]:
        if path.is_dir():
            images = list_files(path, IMAGE_SUFFIXES, recursive=True)
        else:
            images = []
            for number, line in read_lines(path):
                if (image := self._find(line, path.parent)) is None:
                    raise InputError(f"{path}, line {number}: {line[:200]!r} is not under {self._folder}.")
                images.append(image)
        if not images:
            raise InputError(f"{path} has no images. Add them, or take the split out.")
        return images

    def _find(self, name: str, folder: Path) -> Path | None:
        finder = self._finder
        under_base = [f"{self._base}/{name}"] if self._base and folder == self._folder else []
        # Roboflow's ../train/images lies inside the folder, though another data set's may lie beside it.
        found = finder.find(self._folder, name.removeprefix("../")) if name.startswith("../") else None
        found = found or finder.find(folder, *under_base, name) or finder.find(self._folder, name)
        found = found or finder.find_moved(self._folder, name)
        return Path(os.path.normpath(found)) if found else None


def _label_file(image: Path, finder: PathFinder) -> Path | None:
    """The image's path with labels in place of the last folder called images, or else the file beside it."""
    *folders, _ = image.absolute().parts
    name = f"{image.stem}.txt"
    last = max((at for at, folder in enumerate(folders) if folded(folder) == "images"), default=None)
    apart = last and finder.find(Path(*folders[:last]), "/".join(["labels", *folders[last + 1 :], name]))
    return apart or finder.find(image.parent, name)
