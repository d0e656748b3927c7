"""Finding files whatever their case, their separators and the litter around them."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from pipeline.core.errors import InputError, listed

_LITTER = {"__macosx", "thumbs.db", "desktop.ini"}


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
    if not found.exists():
        raise InputError(f"{key}: {found} does not exist. Check the path (it is taken from {Path.cwd()}).")
    return found


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"{path} is not a file.")
        if size > max_bytes:
            raise InputError(f"{path} has {size:,} bytes; the limit is {max_bytes:,}. Make it smaller.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def children(folder: Path) -> list[Path]:
    """The folder's files and folders, sorted, without litter. Empty if it is not a folder."""
    if not folder.is_dir():
        return []
    try:
        return sorted(path for path in folder.iterdir() if not is_litter(path.name))
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None


def list_files(folder: Path, suffixes: Collection[str], *, recursive: bool = False) -> list[Path]:
    """The files whose suffix, in lower case, is one of `suffixes`; sorted, without litter."""
    if not recursive:
        return [path for path in children(folder) if path.suffix.lower() in suffixes and not path.is_dir()]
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
        paths = (here / name for name in names if not is_litter(name))
        found.extend(path for path in paths if path.suffix.lower() in suffixes)
    return sorted(found)


def find_path(folder: Path, *names: str) -> Path | None:
    """The first of `names`, each a path under `folder`, that exists in any case."""
    for name in names:
        relative = portable(name)
        if (folder / relative).exists():
            return folder / relative
        path: Path | None = folder
        for part in relative.parts:
            inside = children(path) if path else []
            path = next((child for child in inside if folded(child.name) == folded(part)), None)
        if path:
            return path
    return None


class FileIndex:
    """Finds files by the names that annotations give them, which often hold another machine's folders."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            self._by_stem[folded(path.stem)].append(path)

    def find(self, name: str, near: Path | None = None) -> Path | None:
        """The file with that name, or failing that with its stem.

        Among several, the one that shares most of the folders in `name` wins, then the one closest to
        `near`, then the one spelled exactly so. A tie is an error.
        """
        wanted = portable(name)
        candidates = self._by_stem.get(folded(wanted.stem)) or self._by_stem.get(folded(wanted.name))
        if not candidates or len(candidates) == 1:
            return candidates[0] if candidates else None

        def likeness(path: Path) -> tuple[int, int, bool]:
            return (
                _shared_parts(reversed(path.parts), reversed(wanted.parts)),
                _shared_parts(path.parts, near.parts) if near else 0,
                path.name == wanted.name,
            )

        best = max(map(likeness, candidates))
        winners = [path for path in candidates if likeness(path) == best]
        if len({path.resolve() for path in winners}) > 1:
            raise InputError(f"{name!r} could be any of {listed(winners)}. Name its folder too, or keep one.")
        return winners[0]


def _shared_parts(first: Iterable[str], second: Iterable[str]) -> int:
    count = 0
    for a, b in zip(first, second, strict=False):
        if folded(a) != folded(b):
            break
        count += 1
    return count
