"""Where a data folder keeps each document's files, and which documents each split holds."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data.files import FileIndex, children, existing_path, find_path, folded, list_files
from pipeline.data.images import IMAGE_SUFFIXES
from pipeline.data.records import Tally
from pipeline.data.selection import listed_items
from pipeline.data.splits import in_order, split_files, split_of
from pipeline.tasks.kie.formats import read_list

_BOX_FOLDERS = {"boxes_and_transcripts": "pick", "box": "sroie", "boxes": "sroie"}
_KEY_FOLDERS = ("entities", "key", "keys")
IMAGE_FOLDERS = ("images", "img")
_BOX_SUFFIXES = (".tsv", ".csv", ".txt")
_LAYOUTS = (
    "\n  pick: boxes_and_transcripts/NAME.tsv, entities/NAME.txt, images/NAME.jpg"
    "\n  sroie: box/NAME.csv or .txt, key/NAME.json or .txt, img/NAME.jpg"
)


@dataclass(frozen=True)
class Entry:
    """One document's files."""

    format: str
    boxes: Path
    keys: Path | None
    image: Path | None


Splits = dict[str, list[Entry]]


def find_entries(root: Path, data: Any) -> list[Entry]:
    """Every document of a data folder, or else of its train, val and test folders."""
    folders = [root] if _box_folder(root) else _split_folders(root)
    entries = [entry for folder in folders for entry in _entries_in(folder, data)]
    if not entries:
        raise InputError(f"{root} holds no OCR boxes. Name a folder with:{_LAYOUTS}")
    return entries


def find_unlabelled(path: Path, data: Any) -> list[Entry]:
    """The documents of a data folder, of a plain folder of box files, or of one box file."""
    if _box_folder(path) or _split_folders(path):
        return find_entries(path, data)
    files = [path] if path.is_file() else list_files(path, _BOX_SUFFIXES)
    if not files or files[0].suffix.lower() not in _BOX_SUFFIXES:
        raise InputError(
            f"--data: {path} holds no OCR boxes. This task does no OCR: it needs a .tsv (PICK) or a .csv "
            "or .txt (SROIE) of boxes and transcripts for each page."
        )
    folder = files[0].absolute().parent
    beside = [find_path(folder, *IMAGE_FOLDERS), find_path(folder.parent, *IMAGE_FOLDERS), folder]
    return _entries(files, _BOX_FOLDERS.get(folded(folder.name)), None, filter(None, beside), data)


def read_splits(root: Path, data: Any, tally: Tally) -> Splits:
    """The splits that lists or folders define. With no training list, all the rest is for training."""
    lists = list_files(root, {".csv", ".txt"}) if _box_folder(root) else []
    splits = {
        name: find_entries(path, data) if path.is_dir() else _select(path, root, data, tally)
        for name, path in split_files(root, data, lists or _split_folders(root)).items()
    }
    if splits and not _box_folder(root):
        return splits
    taken = {entry for entries in splits.values() for entry in entries}
    rest = [entry for entry in find_entries(root, data) if entry not in taken]
    if "train" in splits:
        for entry in rest:
            tally.add("Documents that no split holds", entry.boxes.stem)
    elif rest:
        splits["train"] = rest
    return in_order(splits)


def _box_folder(folder: Path) -> Path | None:
    found = find_path(folder, *_BOX_FOLDERS)
    return found if found and found.is_dir() else None


def _split_folders(root: Path) -> list[Path]:
    return [child for child in children(root) if split_of(child.name) and _box_folder(child)]


def _entries_in(folder: Path, data: Any) -> list[Entry]:
    boxes = _box_folder(folder)
    if boxes is None:
        return []
    images = filter(None, [find_path(folder, *IMAGE_FOLDERS)])
    files, keys = list_files(boxes, _BOX_SUFFIXES), find_path(folder, *_KEY_FOLDERS)
    return _entries(files, _BOX_FOLDERS[folded(boxes.name)], keys, images, data)


def _entries(
    files: list[Path], format: str | None, key_folder: Path | None, image_folders: Iterable[Path], data: Any
) -> list[Entry]:
    if data.images.lower() not in ("", "auto"):
        image_folders = [existing_path(data.images, "config.data.images")]
    images = FileIndex(path for folder in image_folders for path in list_files(folder, IMAGE_SUFFIXES))
    keys = FileIndex(list_files(key_folder, {".json", ".txt"}) if key_folder else [])
    entries: dict[str, Entry] = {}
    for path in files:
        if twin := entries.get(folded(path.stem)):
            raise InputError(f"{twin.boxes} and {path} are the same document's boxes. Keep one.")
        found = "pick" if path.suffix.lower() == ".tsv" else format or "sroie"
        chosen = found if data.format == "auto" else data.format
        entries[folded(path.stem)] = Entry(chosen, path, keys.find(path.name), images.find(path.name, path))
    return list(entries.values())


def _select(path: Path, root: Path, data: Any, tally: Tally) -> list[Entry]:
    """The listed documents. Their folders are beside the list, or else in the root."""
    folder = path.parent if _box_folder(path.parent) else root
    by_stem = {folded(entry.boxes.stem): [entry] for entry in find_entries(folder, data)}
    return listed_items(path, read_list(path), by_stem, tally, "box file")
