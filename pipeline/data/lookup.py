"""Finding what the names in annotations and lists mean. They often hold another machine's folders.

A look-up takes the same time however many things share the name.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from pipeline.core.errors import InputError, listed
from pipeline.data.files import content_keys, folded, portable
from pipeline.data.splits import split_of

T = TypeVar("T")
Parts = tuple[str, ...]
"""A path's folders and then its file name, all `folded`."""
Feature = Callable[[Parts], Iterable[Hashable]]

_MASK_FOLDER = re.compile(r"(masks?|labels?)(?![a-z])|segmentation|panoptic")


class Candidates(Generic[T]):
    """The things that a name may still mean."""

    def __init__(self, entries: list[tuple[Parts, T]]) -> None:
        self.entries = entries
        self._groups: dict[Feature, dict[Hashable, Candidates[T]]] = {}

    @cached_property
    def items(self) -> list[T]:
        return [item for _, item in self.entries]

    def prefer(self, feature: Feature, values: Iterable[Hashable]) -> "Candidates[T]":
        """Those that have the first of `values` that any has; or else all of them."""
        if len(self.entries) < 2:
            return self
        if feature not in self._groups:
            groups = defaultdict(list)
            for entry in self.entries:
                for value in set(feature(entry[0])):
                    groups[value].append(entry)
            self._groups[feature] = {value: Candidates(entries) for value, entries in groups.items()}
        found = self._groups[feature]
        return next((found[value] for value in values if value in found), self)


class Names(Generic[T]):
    """Finds things by file name, in any case, and with or without folders and suffix."""

    def __init__(self, named: Iterable[tuple[str, T]]) -> None:
        by_stem = defaultdict(list)
        self.file_names: set[str] = set()
        for name, item in named:
            parts = _parts(name)
            by_stem[_stem(parts[-1])].append((parts, item))
            self.file_names.add(parts[-1])
        self.by_stem = {stem: Candidates(entries) for stem, entries in by_stem.items()}

    def called(self, file_name: str) -> Candidates[T]:
        """All with that `folded` name, in any folder and with any suffix."""
        # What follows the dot of "v1.2" is no suffix if there is a file "v1.2.jpg".
        is_stem = file_name in self.by_stem and file_name not in self.file_names
        return self.by_stem.get(file_name if is_stem else _stem(file_name)) or Candidates([])

    def find(self, name: str) -> list[T]:
        """Among equal names, those with most of the folders in `name` win, then those with its suffix."""
        wanted = _parts(name)
        found = self.called(wanted[-1]).prefer(_folder_endings, _folder_endings(wanted))
        return found.prefer(_file_name, wanted[-1:]).items


class FileIndex:
    """Finds the files under `top` that annotations name. `remedy` ends the error about a tie."""

    def __init__(self, paths: Iterable[Path], top: Path, remedy: str = "Keep one.") -> None:
        self._names = Names((_absolute(path), path) for path in paths)
        self._folder, self._top, self._remedy = top, _parts(_absolute(top)), remedy

    def find(self, name: str, near: Path | None = None) -> Path | None:
        """The file with that name, or failing that with its stem. `near` is the annotation's file or folder.

        The path as the annotation writes it decides first. Then masks and the folders of other splits
        give way, and then what is farther from the annotation. Links to one file and copies of it are no tie.
        """
        wanted = _parts(name)
        found = self._names.called(wanted[-1])
        if len(found.entries) > 1:
            found = self._narrowed(found, name, near or self._folder)
        if not found.entries:
            return None
        parts = found.entries[0][0]
        if self._is_mask(parts) == [True] and parts[-1] != wanted[-1]:
            return None
        paths = [path for path in found.items if path.name == portable(name).name] or found.items
        if len(paths) > 1 and len(set(content_keys(paths).values())) > 1:
            raise InputError(f"{name!r} could be any of {listed(paths, 4)}. {self._remedy}")
        return paths[0]

    def _narrowed(self, found: Candidates[Path], name: str, near: Path) -> Candidates[Path]:
        wanted, source = _parts(name), _parts(_absolute(near))
        folder = source if near.is_dir() else source[:-1]
        above = [folder[:depth] for depth in range(len(folder), 0, -1)]
        # A name with folders may start from a folder above the annotation's, such as the data's root.
        starts = above if len(wanted) > 1 else above[:1]
        shared = next((len(start) for start in above if self._top[: len(start)] == start), 0)
        split = _split_in(source[shared:])
        words = _stem(source[-1]).split("_")
        rules: list[tuple[Feature, Iterable[Hashable]]] = [
            (_whole, (_parts(os.path.normpath(Path(*start, *wanted))) for start in starts)),
            (_folder_endings, _folder_endings(wanted)),
            (self._is_mask, [False]),
            (self._open_to, [split]),
            (_file_name, wanted[-1:]),
            (_ancestors, above),
            (self._folders, ("_".join(words[first:]) for first in range(len(words)))),
            (self._split, [split] if split else []),
        ]
        for feature, values in rules:
            found = found.prefer(feature, values)
        return found

    def _folders(self, parts: Parts) -> Parts:
        return parts[len(self._top) : -1]

    def _is_mask(self, parts: Parts) -> list[bool]:
        return [any(map(_MASK_FOLDER.match, self._folders(parts)))]

    def _split(self, parts: Parts) -> list[str | None]:
        return [_split_in(self._folders(parts))]

    def _open_to(self, parts: Parts) -> list[str]:
        """A file in no split's folder may belong to any."""
        split = _split_in(self._folders(parts))
        return [split] if split else ["train", "val", "test"]


def _parts(name: str) -> Parts:
    return portable(folded(name)).parts or ("",)


def _absolute(path: Path) -> str:
    return os.path.normpath(path.absolute())


def _stem(file_name: str) -> str:
    return file_name.rpartition(".")[0] or file_name


def _split_in(parts: Parts) -> str | None:
    return next(filter(None, map(split_of, reversed(parts))), None)


def _whole(parts: Parts) -> list[Parts]:
    return [parts]


def _file_name(parts: Parts) -> Parts:
    return parts[-1:]


def _folder_endings(parts: Parts) -> Iterator[Parts]:
    """The longest comes first."""
    return (parts[first:-1] for first in range(len(parts) - 1))


def _ancestors(parts: Parts) -> Iterator[Parts]:
    return (parts[:depth] for depth in range(1, len(parts)))
