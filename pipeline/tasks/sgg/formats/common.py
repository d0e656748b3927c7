"""What the readers share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError, listed
from pipeline.data import records
from pipeline.data.files import find_path, list_files
from pipeline.data.records import Tally
from pipeline.data.text import read_json, read_text
from pipeline.tasks.sgg.scenes import BACKGROUND, Annotations, Source, Vocabulary


@dataclass(frozen=True)
class Format:
    layout: str
    """What a folder in this format holds, for error messages."""
    find_fn: Callable[[Path], list[Path]]
    """Folder -> the annotation files in it that are in this format."""
    read_fn: Callable[[Path, Tally], Annotations]


class Labels:
    """A file's own ids, which may start anywhere and have gaps, as labels 1..n in the order of the ids."""

    def __init__(self, kind: str, named_ids: Iterable[tuple[Any, Any]]) -> None:
        self.kind = kind
        self.name_by_id = records.names_by_id(kind, named_ids)
        ids = [key for key, name in self.name_by_id.items() if name != BACKGROUND]
        ids.sort(key=lambda key: (isinstance(key, str), key))
        self.names = [BACKGROUND, *(self.name_by_id[key] for key in ids)]
        self.label_by_id = {key: label for label, key in enumerate(ids, start=1)}

    def __call__(self, written_id: Any) -> int:
        key = records.identifier(written_id, f"the {self.kind} id")
        if key not in self.label_by_id:
            raise InputError(
                f"the {self.kind} id {key!r} is not one of {listed(self.label_by_id) or 'none'}."
            )
        return self.label_by_id[key]


def labels_from(kind: str, names: Any) -> Labels:
    """From a list of names, whose ids start at 0, or from a JSON object of name -> id."""
    if isinstance(names, dict):
        return Labels(kind, ((written_id, name) for name, written_id in names.items()))
    return Labels(kind, enumerate(records.sequence(names, f"the {kind} names")))


def read_labels(kind: str, path: Path) -> Labels:
    names = read_json(path)
    with records.located(path):
        return labels_from(kind, names)


def make_source(path: Path, classes: Labels, predicates: Labels, scales_with_image: bool = False) -> Source:
    vocabulary = Vocabulary(classes.names, predicates.names)
    return Source(path, vocabulary, classes.name_by_id, scales_with_image=scales_with_image)


def beside(path: Path, name: str) -> Path:
    """The file `name` in the folder `path`, or in one of the two folders above."""
    for folder in (path, *path.absolute().parents[:2]):
        if found := find_path(folder, name):
            return found
    raise InputError(f"{path}: {name} should lie beside it or in the folder above, but is missing.")


def json_files_with(folder: Path, key: str) -> list[Path]:
    """The JSON files in the folder that hold `key`, found without parsing them."""
    return [path for path in list_files(folder, {".json"}) if f'"{key}"' in read_text(path)]
