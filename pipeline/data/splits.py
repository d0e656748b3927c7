"""Which files hold which split, and a validation split for data that has none."""

import copy
import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pipeline.core.errors import InputError, did_you_mean
from pipeline.core.task import Request
from pipeline.data.files import children, find_path
from pipeline.data.records import Tally

T = TypeVar("T")

_WORDS = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation", "dev"},
    "test": {"test", "testing"},
}


def split_of(name: str) -> str | None:
    """The split that a file or folder name such as "instances_val2017" stands for, if exactly one."""
    words = set(re.findall("[a-z]+", name.lower()))
    splits = [split for split, spellings in _WORDS.items() if words & spellings]
    return splits[0] if len(splits) == 1 else None


def is_trainval(name: str) -> bool:
    """Whether a name such as "trainval" stands for train and validation together."""
    return re.search(r"(?<![a-z])train[\W_]*(and[\W_]+)?val", name.lower()) is not None


def role_of(path: Path, root: Path) -> str | None:
    """The split in a file's own name, or else in the nearest folder between it and `root`."""
    *folders, name = (path.relative_to(root) if path.is_relative_to(root) else Path(path.name)).parts or [""]
    return next(filter(None, map(split_of, [Path(name).stem, *reversed(folders)])), None)


def keys_for(root: Path, data: Any, request: Request) -> Any:
    """A copy of `config.data`. The split files that it names are passed over if `--data` lacks them."""
    keys = copy.deepcopy(data)
    for split in _WORDS if request.data else ():
        if not all(find_path(root, name) for name in _names(root, keys[split])):
            keys[split] = ""
    return keys


def named_files(root: Path, data: Any) -> dict[str, list[Path]]:
    """Split -> the files or folders that `data.train`, `data.val` or `data.test` names under `root`.

    Commas separate several. Those of `data.val` become the splits "val/NAME"; the others are joined.
    """
    found = {}
    for split in _WORDS:
        paths = [_under(root, name, f"config.data.{split}") for name in _names(root, data[split])]
        if split == "val" and len(paths) > 1:
            found.update({f"val/{label}": [path] for label, path in zip(_labels(paths), paths, strict=True)})
        elif paths:
            found[split] = list(dict.fromkeys(paths))
    return found


def split_files(root: Path, data: Any, candidates: Iterable[Path]) -> dict[str, list[Path]]:
    """The named files and, for each split whose key is empty, the candidate that has its role."""
    named = named_files(root, data)
    taken = [path for paths in named.values() for path in paths]
    found: dict[str, list[Path]] = {}
    for path in candidates:
        split = role_of(path, root)
        if split is None or data[split].strip() or any(map(path.is_relative_to, taken)):
            continue
        if split in found:
            raise InputError(
                f"Both {found[split][0]} and {path} look like the {split} split. Name one in "
                f"config.data.{split}, or several with commas between."
            )
        found[split] = [path]
    return in_order(found | named)


def open_splits(found: Collection[str], data: Any) -> list[str]:
    """The splits that have no file yet, and whose key is not "none"."""
    return [split for split in _WORDS if not data[split].strip() and split not in map(kind_of, found)]


def in_order(splits: Mapping[str, T]) -> dict[str, T]:
    """Train first, then validation, then test, then any other."""
    rank = {name: position for position, name in enumerate(_WORDS)}
    return dict(sorted(splits.items(), key=lambda item: rank.get(kind_of(item[0]), len(rank))))


def kind_of(name: str) -> str:
    """The split "val/night" is a "val"."""
    return name.partition("/")[0]


def lacks_validation(names: Collection[str], data: Any) -> bool:
    """Whether a validation split has to be carved from train, given the splits that the data has."""
    return "train" in names and not data["val"].strip() and "val" not in map(kind_of, names)


def with_validation(
    splits: Mapping[str, list[T]], data: Any, key_fn: Callable[[T], str], tally: Tally, things: str
) -> dict[str, list[T]]:
    """The splits, and `data.val_fraction` of train carved out. `things` names the items, as in "Images"."""
    train, val = carve_validation(splits["train"], data["val_fraction"], key_fn)
    tally.add(f"{things} carved from train for validation (config.data.val_fraction)", count=len(val))
    return in_order({**splits, "train": train, "val": val})


def carve_validation(
    items: Sequence[T], fraction: float, key_fn: Callable[[T], str], seed: int = 0
) -> tuple[list[T], list[T]]:
    """(train, validation), each in the given order. Items with one key (a speaker, a video) stay together.

    The choice depends on the keys and `seed` alone, not on their order or on a library's generator. Leave
    `seed` alone for runs with different seeds to be scored on the same examples.
    """
    if not 0 < fraction < 1:
        raise InputError(
            f"config.data.val_fraction={fraction} should be between 0 and 1. "
            "To train without validation, set config.data.val=none."
        )
    keys = sorted({key_fn(item) for item in items}, key=lambda key: _shuffled(key, seed))
    if len(keys) < 2:
        raise InputError(
            "There is too little training data to carve a validation split. Set config.data.val=none."
        )
    held_out = set(keys[: min(max(1, round(fraction * len(keys))), len(keys) - 1)])
    return (
        [item for item in items if key_fn(item) not in held_out],
        [item for item in items if key_fn(item) in held_out],
    )


def _shuffled(key: str, seed: int) -> bytes:
    return hashlib.sha256(f"{seed}:{key}".encode(errors="backslashreplace")).digest()


def _names(root: Path, value: str) -> list[str]:
    if value.strip().lower() in ("", "none"):
        return []
    whole = find_path(root, value)  # A file's name may hold a comma.
    return [value.strip()] if whole else [name.strip() for name in value.split(",") if name.strip()]


def _under(root: Path, name: str, key: str) -> Path:
    path = find_path(root, name)
    if path is None:
        hint = did_you_mean(name, [child.name for child in children(root)])
        raise InputError(f"{key}={name!r}: there is no such file under {root}.{hint}")
    return path


def _labels(paths: Sequence[Path]) -> list[str]:
    """The shortest names that tell the files apart."""
    for labels in (
        [path.stem for path in paths],
        [path.parent.name for path in paths],
        [f"{path.parent.name}-{path.name}" for path in paths],
    ):
        if len(set(labels)) == len(paths):
            return labels
    raise InputError("config.data.val names the same file twice.")
