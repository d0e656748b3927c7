"""VG150: an HDF5 file of boxes and relations, a JSON file of names and one of image sizes."""

from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError, listed
from pipeline.data import evidence, records
from pipeline.data.coco import read_size
from pipeline.data.files import list_files
from pipeline.data.records import Tally, located
from pipeline.data.text import read_json
from pipeline.tasks.sgg.formats.common import Format, Labels, beside, labels_from, make_source
from pipeline.tasks.sgg.scenes import Annotations, Scene, Source, make_scene

VALIDATION_IMAGES = 5000
CORRUPT_IMAGES = (1592, 1722, 4616, 4617)
MAX_ROWS = 100_000_000

_PER_IMAGE = ("split", "img_to_first_box", "img_to_last_box", "img_to_first_rel", "img_to_last_rel")
_COLUMNS = dict.fromkeys((*_PER_IMAGE, "labels", "predicates"), 1) | {"boxes_1024": 4, "relationships": 2}
_SPLIT_CODES = {"train": 0, "val": 1, "test": 2}


def find(folder: Path) -> list[Path]:
    """One file: the release with attributes and the one without hold the same graphs."""
    files = list_files(folder, {".h5", ".hdf5"})
    return ([path for path in files if "sgg" in path.name.lower()] or files)[:1]


def read(path: Path, tally: Tally) -> Annotations:
    arrays = _read_arrays(path)
    classes, predicates = _read_names(path)
    images = _read_images(beside(path, "image_data.json"), len(arrays["split"]), tally)
    source = make_source(path, classes, predicates, scales_with_image=True)
    with located(path):
        arrays["labels"] = _as_labels(arrays["labels"], classes, "labels")
        arrays["predicates"] = _as_labels(arrays["predicates"], predicates, "predicates")
        arrays["corners"] = _corners(arrays["boxes_1024"])
        scenes = []
        for row, (image_id, size) in enumerate(images):
            with located(f"row {row} (image {image_id})"):
                scenes.append(_read_scene(arrays, row, source, image_id, size))

    codes = arrays.get("split_rel", arrays["split"])
    related = [(scene, code) for scene, code in zip(scenes, codes, strict=True) if len(scene.relations)]
    tally.add("Images without relations, left out of VG150's splits", count=len(scenes) - len(related))
    splits = {
        name: [scene for scene, code in related if code == wanted] for name, wanted in _SPLIT_CODES.items()
    }
    if "split_rel" not in arrays and not splits["val"] and len(splits["train"]) > VALIDATION_IMAGES:
        splits["val"], splits["train"] = (
            splits["train"][:VALIDATION_IMAGES],
            splits["train"][VALIDATION_IMAGES:],
        )
    return Annotations(source, scenes, splits)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    import h5py

    evidence.note_file(path)
    try:
        with h5py.File(path, "r") as file, located(path):
            wanted = _COLUMNS | ({"split_rel": 1} if "split_rel" in file else {})
            if missing := [key for key in wanted if not isinstance(file.get(key), h5py.Dataset)]:
                raise InputError(f"it lacks {listed(missing)}, so it is not VG150's annotation file.")
            arrays = {key: _read_array(file[key], key, columns) for key, columns in wanted.items()}
    except (OSError, RuntimeError, KeyError) as error:  # h5py's kinds, by where the damage lies.
        raise InputError(f"{path} cannot be read as HDF5 ({error}). Download it again.") from None
    for keys in ((*_PER_IMAGE, "split_rel"), ("labels", "boxes_1024"), ("predicates", "relationships")):
        lengths = {key: len(arrays[key]) for key in keys if key in arrays}
        if len(set(lengths.values())) > 1:
            raise InputError(f"{path}: these should have the same number of rows: {lengths}.")
    return arrays


def _read_array(stored: Any, key: str, columns: int) -> np.ndarray:
    shapes = [(columns,), ()] if columns == 1 else [(columns,)]
    if not stored.shape or stored.dtype.kind not in "iuf" or (stored.size and stored.shape[1:] not in shapes):
        raise InputError(f"{key} should hold rows of {columns} numbers, not {stored.dtype} {stored.shape}.")
    if stored.shape[0] > MAX_ROWS:
        raise InputError(f"{key} has {stored.shape[0]:,} rows; the limit is {MAX_ROWS:,}.")
    values = stored[()]
    if not np.isfinite(values).all():
        raise InputError(f"{key}[{np.argwhere(~np.isfinite(values))[0, 0]}] is not a finite number.")
    return values.astype(np.int64).reshape((-1,) if columns == 1 else (-1, columns))


def _read_names(path: Path) -> tuple[Labels, Labels]:
    files = [file for file in list_files(path.parent, {".json"}) if "dict" in file.name.lower()]
    if not files:
        raise InputError(f"{path}: its names, VG-SGG-dicts.json, should lie beside it, but are missing.")
    document = read_json(files[0])
    with located(files[0]):
        return (
            labels_from("class", records.field(document, "label_to_idx")),
            labels_from("predicate", records.field(document, "predicate_to_idx")),
        )


def _read_images(path: Path, rows: int, tally: Tally) -> list[tuple[int | str, tuple[int, int]]]:
    """(id, size) for each row of the HDF5 file, which they match by position alone."""
    document = read_json(path)
    images = []
    with located(path):
        for position, record in enumerate(records.sequence(document, "the file")):
            with located(f"record {position}"):
                image_id = records.identifier(records.field(record, "image_id"), "image_id")
                images.append((image_id, read_size(record, required=True)))
    if len(images) != rows:
        sound = [image for image in images if image[0] not in CORRUPT_IMAGES]
        tally.add("Visual Genome's known corrupt images, left out", count=len(images) - len(sound))
        images = sound
    if len(images) != rows:
        raise InputError(
            f"{path} lists {len(images):,} usable images, but the HDF5 file has {rows:,}. "
            "They are matched by position, so use the two files of one release."
        )
    return images


def _as_labels(ids: np.ndarray, labels: Labels, key: str) -> np.ndarray:
    distinct, first_rows, inverse = np.unique(ids, return_index=True, return_inverse=True)
    table = []
    for value, row in zip(distinct.tolist(), first_rows, strict=True):
        with located(f"{key}[{row}]"):
            table.append(labels(value))
    return np.array(table, np.int64)[inverse]


def _corners(boxes: np.ndarray) -> np.ndarray:
    centres, sides = boxes[:, :2], boxes[:, 2:]
    if (sides < 0).any():
        raise InputError(f"boxes_1024[{np.argwhere(sides < 0)[0, 0]}] has a negative width or height.")
    first = np.trunc(centres - sides / 2)
    return np.hstack([first, first + sides])


def _rows(arrays: dict[str, np.ndarray], kind: str, row: int, available: int) -> slice:
    first, last = int(arrays[f"img_to_first_{kind}"][row]), int(arrays[f"img_to_last_{kind}"][row])
    if first < 0:
        return slice(0, 0)
    if not first - 1 <= last < available:
        raise InputError(
            f"img_to_first_{kind} and img_to_last_{kind} give {first}..{last} of {available} rows."
        )
    return slice(first, last + 1)


def _read_scene(
    arrays: dict[str, np.ndarray], row: int, source: Source, image_id: int | str, size: tuple[int, int]
) -> Scene:
    objects = _rows(arrays, "box", row, len(arrays["labels"]))
    related = _rows(arrays, "rel", row, len(arrays["predicates"]))
    pairs = arrays["relationships"][related]
    if ((pairs < objects.start) | (pairs >= objects.stop)).any():
        raise InputError("one of its relationships points to a box of another image.")
    relations = np.column_stack([pairs - objects.start, arrays["predicates"][related]])
    boxes = arrays["corners"][objects] * max(size) / 1024
    return make_scene(source, image_id, f"{image_id}.jpg", size, boxes, arrays["labels"][objects], relations)


FORMAT = Format("VG-SGG.h5 with VG-SGG-dicts.json and image_data.json", find, read)
