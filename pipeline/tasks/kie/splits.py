"""Where a data folder keeps each document's files, and which documents each split holds."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data.division import with_remainder
from pipeline.data.files import children, existing_path, find_path, folded, list_files
from pipeline.data.images import IMAGE_SUFFIXES
from pipeline.data.lists import find_lists, layout_folder, listed_items
from pipeline.data.lookup import FileIndex, Names
from pipeline.data.records import Tally
from pipeline.data.splits import is_trainval, open_splits, split_files, split_of
from pipeline.data.tables import TABLE_SUFFIXES
from pipeline.data.text import read_text
from pipeline.tasks.kie import forms
from pipeline.tasks.kie.formats import MAX_FILE_BYTES

_BOX_FOLDERS = {"boxes_and_transcripts": "pick", "box": "sroie", "boxes": "sroie"}
_PAGE_FOLDERS = ("annotations", "json", "jsons")
_KEY_FOLDERS = ("entities", "key", "keys")
IMAGE_FOLDERS = ("images", "img", "image")
_LAYOUTS = (
    "\n  pick: boxes_and_transcripts/NAME.tsv, entities/NAME.txt, images/NAME.jpg"
    "\n  sroie: box/NAME.csv or .txt, key/NAME.json or .txt, img/NAME.jpg"
    "\n  funsd: training_data/annotations/NAME.json with the key form, training_data/images/NAME.png"
    "\n  cord: train/json/NAME.json with the key valid_line, train/image/NAME.png"
    "\n  segments: jsons/NAME.json with the keys document and label_entities, images/NAME.png"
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
    """Every document of a data folder, or else of the folders in it that are named after splits."""
    inner = layout_folder(root, _holds_documents)
    folders = [inner] if _box_folder(inner) else _split_folders(inner)
    entries = [entry for folder in folders for entry in _entries_in(folder, data)]
    if not entries:
        raise InputError(f"{root} holds no OCR boxes. Name a folder with:{_LAYOUTS}")
    return entries


def find_unlabelled(path: Path, data: Any) -> list[Entry]:
    """The documents of a data folder, of a plain folder of box files, or of one box file."""
    if _holds_documents(path):
        return find_entries(path, data)
    files = [path] if path.is_file() else _pages(path) or list_files(path, TABLE_SUFFIXES)
    if not files or files[0].suffix.lower() not in (*TABLE_SUFFIXES, ".json"):
        raise InputError(
            f"--data: {path} holds no OCR boxes. This task does no OCR: it needs a .tsv (PICK), a .csv "
            "or .txt (SROIE) or a .json (FUNSD, CORD) of boxes and transcripts for each page."
        )
    folder = files[0].absolute().parent
    beside = [folder, find_path(folder, *IMAGE_FOLDERS), find_path(folder.parent, *IMAGE_FOLDERS)]
    return _entries(files, None, filter(None, beside), data)


def read_splits(root: Path, data: Any, tally: Tally) -> Splits:
    """The splits that lists or folders define. With no training list, all the rest is for training."""
    inner = layout_folder(root, _holds_documents)
    lists = find_lists(root, [inner, root], TABLE_SUFFIXES) if _box_folder(inner) else []
    folders = [] if lists else _split_folders(inner)
    select = functools.partial(_select, root, data, tally)
    chosen = split_files(root, data, lists or folders)
    joint = [folder for folder in folders if is_trainval(folder.name)]
    if len(joint) == 1 and "train" in open_splits(chosen, data):
        chosen = {"train": joint, **chosen}
    splits = {
        name: [
            entry for path in paths for entry in (find_entries(path, data) if path.is_dir() else select(path))
        ]
        for name, paths in chosen.items()
    }
    if splits and not _box_folder(inner):
        for folder in children(inner):
            if _box_folder(folder) and not any(folder in paths for paths in chosen.values()):
                tally.add("Folders of documents that no split uses", folder.name)
        return splits
    splits, rest = with_remainder(splits, find_entries(root, data), lists, select)
    for entry in rest:
        tally.add("Documents that no split holds", entry.boxes.stem)
    return splits


def _holds_documents(folder: Path) -> bool:
    return bool(_box_folder(folder) or _split_folders(folder))


def _box_folder(folder: Path) -> Path | None:
    if not folder.is_dir():
        return None
    found = find_path(folder, *_BOX_FOLDERS)
    if found and found.is_dir():
        return found
    return next(
        (found for name in _PAGE_FOLDERS if (found := find_path(folder, name)) and _pages(found)), None
    )


def _pages(folder: Path) -> list[Path]:
    """The folder's JSON files, if they are pages in a known schema."""
    files = list_files(folder, {".json"})
    return files if any(map(forms.format_of, files)) else []


def _split_folders(root: Path) -> list[Path]:
    named = (child for child in children(root) if split_of(child.name) or is_trainval(child.name))
    return [child for child in named if _box_folder(child)]


def _entries_in(folder: Path, data: Any) -> list[Entry]:
    boxes = _box_folder(folder)
    if boxes is None:
        return []
    images = filter(None, [find_path(folder, *IMAGE_FOLDERS)])
    files = list_files(boxes, TABLE_SUFFIXES) if folded(boxes.name) in _BOX_FOLDERS else _pages(boxes)
    return _entries(files, find_path(folder, *_KEY_FOLDERS), images, data)


def _entries(
    files: list[Path], key_folder: Path | None, image_folders: Iterable[Path], data: Any
) -> list[Entry]:
    if data.images.lower() not in ("", "auto"):
        image_folders = [existing_path(data.images, "config.data.images")]
    images = [FileIndex(list_files(folder, IMAGE_SUFFIXES), folder) for folder in image_folders]
    keys = FileIndex(list_files(key_folder, {".json", ".txt"}), key_folder) if key_folder else None
    entries: dict[str, Entry] = {}
    for path in files:
        if twin := entries.get(folded(path.stem)):
            raise InputError(f"{twin.boxes} and {path} are the same document's boxes. Keep one.")
        image = next(filter(None, (index.find(path.name) for index in images)), None)
        name = _format_of(path) if data.format == "auto" else data.format
        entries[folded(path.stem)] = Entry(name, path, keys.find(path.name) if keys else None, image)
    return list(entries.values())


def _format_of(path: Path) -> str:
    if path.suffix.lower() == ".json":
        return forms.format_of(path) or "funsd"  # Whose reader says what is missing.
    usual = _BOX_FOLDERS.get(folded(path.absolute().parent.name))
    if path.suffix.lower() != ".tsv":
        return usual or "sroie"
    # PICK's .tsv files have commas. One with tabs in SROIE's folder is SROIE's, saved by a spreadsheet.
    return "sroie" if usual == "sroie" and "\t" in read_text(path, MAX_FILE_BYTES) else "pick"


def _select(root: Path, data: Any, tally: Tally, path: Path) -> list[Entry]:
    """The listed documents. Their folders are beside the list, or else in the root."""
    folder = path.parent if _box_folder(path.parent) else root
    names = Names((entry.boxes.name, entry) for entry in find_entries(folder, data))
    return listed_items(path, names.find, names.by_stem, tally, "box file")
