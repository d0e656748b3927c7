"""Finding files whatever their case, their separators and the litter around them."""

import contextlib
import gzip
import hashlib
import os
import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path, PurePosixPath

from pipeline.core.errors import InputError
from pipeline.data import evidence

_LITTER = {"__macosx", "thumbs.db", "desktop.ini"}
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:")
_SAMPLE_BYTES = 4096


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system or an editor."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def portable(name: str) -> PurePosixPath:
    """A path written in a data file, on any system."""
    return PurePosixPath(name.strip().replace("\\", "/"))


def folded(name: str) -> str:
    """A name without what file systems disagree on: case, and how accents are composed."""
    return unicodedata.normalize("NFC", name).casefold()


def existing_path(path: str | Path, key: str) -> Path:
    """The path that the flag or config key `key` names."""
    found = Path(path).expanduser()
    if not exists(found):
        raise InputError(f"{key}: {found} does not exist. Check the path (it is taken from {Path.cwd()}).")
    return found


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """The file's content. A .gz file is unpacked."""
    evidence.note_file(path)
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"{path} is not a file.")
        if size > max_bytes:
            raise InputError(f"{path} has {size:,} bytes; the limit is {max_bytes:,}. Make it smaller.")
        return _unpacked(path, max_bytes) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _unpacked(path: Path, max_bytes: int) -> bytes:
    with gzip.open(path) as file:
        # Seeking unpacks without keeping anything, so a file beyond the limit costs no memory.
        if file.seek(max_bytes + 1) > max_bytes:
            raise InputError(f"{path} unpacks to over {max_bytes:,} bytes, the limit. Make it smaller.")
        file.rewind()
        return file.read()


def children(folder: Path) -> list[Path]:
    """The folder's files and folders, sorted, without litter. Empty if it is not a folder."""
    evidence.note_listing(folder)
    return [folder / name for name in _names_in(folder)]


def subfolders(folder: Path) -> list[Path]:
    """The folders in a folder that this user may list, sorted, without litter."""
    evidence.note_listing(folder)
    names = next(os.walk(folder), (folder, [], []))[1]
    paths = [folder / name for name in sorted(names) if not is_litter(name)]
    for path in paths:
        evidence.note_listing(path)
    return [path for path in paths if os.access(path, os.R_OK)]


def _names_in(folder: Path) -> list[str]:
    if not folder.is_dir():
        return []
    try:
        return sorted(name for name in os.listdir(folder) if not is_litter(name))  # noqa: PTH208
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None


def list_files(folder: Path, suffixes: Collection[str], *, recursive: bool = False) -> list[Path]:
    """The files whose suffix, in lower case, is one of `suffixes`; sorted, without litter."""
    evidence.note_listing(folder, suffixes, subfolders=recursive)
    if not recursive:
        return [path for path in _with_suffix(folder, _names_in(folder), suffixes) if not path.is_dir()]
    found: list[Path] = []
    visited: set[Path] = set()
    # Image folders are often links; `visited` ends a link that points back up.
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        if here.resolve() in visited:
            folders.clear()
            continue
        visited.add(here.resolve())
        folders[:] = sorted(name for name in folders if not is_litter(name))
        for name in folders:
            evidence.note_listing(here / name, suffixes, subfolders=True)
        found += _with_suffix(here, (name for name in names if not is_litter(name)), suffixes)
    return sorted(found, key=lambda path: path.parts)


def _with_suffix(folder: Path, names: Iterable[str], suffixes: Collection[str]) -> list[Path]:
    return [folder / name for name in names if "." in name and name[name.rindex(".") :].lower() in suffixes]


class PathFinder:
    """Finds paths in any case. It lists each folder once, however many names are looked up there."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, Path]] = {}

    def find(self, folder: Path, *names: str) -> Path | None:
        """The first of `names`, each a path under `folder` or an absolute one, that exists."""
        return next(filter(None, (self._walk(folder, portable(name)) for name in names)), None)

    def find_moved(self, folder: Path, name: str) -> Path | None:
        """A path that was written from another folder, or on another machine, less its leading folders.

        A relative path keeps one folder at least, since train/a.wav and test/a.wav are not the same.
        """
        parts = portable(name).parts
        least = 1 if _ABSOLUTE.match(name.strip()) else 2
        return self.find(folder, *("/".join(parts[first:]) for first in range(1, len(parts) - least + 1)))

    def _walk(self, folder: Path, relative: PurePosixPath) -> Path | None:
        if exists(path := folder / relative):
            return path
        path = folder
        for part in relative.parts:
            found = path / part if exists(path / part) else self._listing(path).get(folded(part))
            if found is None:
                return None
            path = found
        return path if relative.parts else None

    def _listing(self, folder: Path) -> dict[str, Path]:
        if folder not in self._listings:
            evidence.note_listing(folder)
            inside = children(folder) if os.access(folder, os.R_OK) else []
            self._listings[folder] = {folded(child.name): child for child in reversed(inside)}
        return self._listings[folder]


def find_path(folder: Path, *names: str) -> Path | None:
    """The first of `names`, each a path under `folder`, that exists in any case."""
    return PathFinder().find(folder, *names)


def exists(path: Path) -> bool:
    evidence.note_kind(path)
    # `Path.exists` raises on a name that is too long, and inside a folder that is closed to this user.
    return os.path.exists(path)  # noqa: PTH110


def content_keys(paths: Iterable[Path]) -> dict[Path, Path]:
    """For each file, the first of `paths` that has its content. Most are told apart without being read."""
    groups = [list(dict.fromkeys(paths))]
    keys = {path: path for path in groups[0]}
    for fingerprint in (_size, _middle, _digest):
        alike = defaultdict(list)
        for position, group in enumerate(groups):
            for path in group:
                with contextlib.suppress(OSError):  # Its reader reports a file that cannot be read.
                    alike[position, fingerprint(path)].append(path)
        groups = [group for group in alike.values() if len(group) > 1]
    return keys | {path: group[0] for group in groups for path in group}


def _size(path: Path) -> Hashable:
    evidence.note_file(path)
    return path.stat().st_size


def _middle(path: Path) -> Hashable:
    with path.open("rb", buffering=0) as file:
        file.seek(path.stat().st_size // 2)
        return zlib.crc32(file.read(_SAMPLE_BYTES))


def _digest(path: Path) -> Hashable:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
