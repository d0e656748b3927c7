"""What a reader saw of the file system, so that a later run can tell that it would see the same.

The functions that open, list and look for files call the `note_*` functions first. Outside `collecting`,
those do nothing.
"""

import contextlib
import hashlib
import operator
import os
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

# File times are coarse, so a second write soon after the first may leave them as they were.
SETTLE_SECONDS = 2.0

# No program can set the change time back, as `cp -p` and `rsync` do with the modification time.
_STAMP = np.dtype([("st_size", "i8"), ("st_mtime_ns", "i8"), ("st_ctime_ns", "i8"), ("st_ino", "u8")])
_stamp_of = operator.attrgetter(*_STAMP.names or ())
_MISSING, _FILE = "missing", "file"

Stamp = tuple[int, int, int, int]


class Listing(NamedTuple):
    folder: str
    suffixes: tuple[str, ...] | None
    """Only the files that have one of these matter. None stands for all that the folder holds."""
    subfolders: bool
    """Whether those matter beside the files of `suffixes`."""


@dataclass(frozen=True)
class Evidence:
    files: str
    """The paths of those that were read, joined by NUL."""
    stamps: str
    """A digest of their sizes, times and inodes."""
    kinds: dict[str, str]
    """What was at each other path that was looked for."""
    listings: dict[Listing, tuple[Stamp | None, str]]
    """The folder's stamp, if that alone can tell that the listing is the same, and the listing's digest."""

    def holds(self) -> bool:
        """Whether all is still as it was. This takes one `stat` for each file."""
        try:
            return (
                all(_kind(path) == kind for path, kind in self.kinds.items())
                and all(_lists_alike(listing, *seen) for listing, seen in self.listings.items())
                and _digest(map(_stamp_of, map(os.stat, filter(None, self.files.split("\0"))))) == self.stamps
            )
        except (OSError, OverflowError):
            return False


class Collector:
    def __init__(self) -> None:
        self.stamps: dict[str, Stamp] = {}
        self.kinds: dict[str, str] = {}
        self.listings: dict[Listing, tuple[Stamp | None, str]] = {}
        self.settled = True

    def evidence(self) -> Evidence | None:
        """None if a file was too new for its times to show a further change."""
        if not self.settled:
            return None
        whole = {listing.folder for listing, (_, names) in self.listings.items() if names and not listing[1]}
        kinds = {
            path: kind
            for path, kind in self.kinds.items()
            if not (kind == _FILE and path in self.stamps)
            and not (kind == _MISSING and path.rpartition(os.sep)[0] in whole)
        }
        return Evidence("\0".join(self.stamps), _digest(self.stamps.values()), kinds, self.listings)


_collector: ContextVar[Collector | None] = ContextVar("collector", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[Collector]:
    token = _collector.set(collector := Collector())
    try:
        yield collector
    finally:
        _collector.reset(token)


def note_file(path: Path) -> None:
    """Call it before reading any of the file."""
    if (collector := _collector.get()) and (name := str(path)) not in collector.stamps:
        try:
            status = path.stat()
        except (OSError, ValueError):
            return note_kind(path)
        collector.stamps[name] = _stamp_of(status)
        collector.settled &= _is_settled(status)


def note_kind(path: Path) -> None:
    """Call it before asking whether a path exists, or what it is, unless a listing gave that path."""
    if (collector := _collector.get()) and (name := str(path)) not in collector.kinds:
        collector.kinds[name] = _kind(name)


def note_listing(folder: Path, suffixes: Collection[str] | None = None, *, subfolders: bool = False) -> None:
    """Call it before listing the folder. The arguments are those of `Listing`."""
    if collector := _collector.get():
        listing = Listing(str(folder), tuple(sorted(suffixes)) if suffixes else None, subfolders)
        if listing not in collector.listings:
            collector.listings[listing] = _list(listing)


def _is_settled(status: os.stat_result) -> bool:
    # A modification time past the year 2262 does not fit a stamp.
    return status.st_ctime < time.time() - SETTLE_SECONDS and abs(status.st_mtime_ns) < 2**63


def _digest(stamps: Iterable[Stamp]) -> str:
    return hashlib.sha256(np.fromiter(stamps, _STAMP).tobytes()).hexdigest()


def _kind(path: str) -> str:
    """A folder is known by its real path, which readers use to tell a link from a second folder."""
    try:
        mode = os.stat(path).st_mode  # noqa: PTH116
    except (OSError, ValueError):
        return _MISSING
    return os.path.realpath(path) if stat.S_ISDIR(mode) else _FILE


def _list(listing: Listing) -> tuple[Stamp | None, str]:
    """The digest is empty if the folder cannot be listed."""
    folder, suffixes, subfolders = listing
    try:
        status = os.stat(folder)  # noqa: PTH116
        with os.scandir(folder) as scan:
            entries = [
                entry
                for entry in scan
                if not suffixes
                or entry.name.lower().endswith(suffixes)
                or (subfolders and (entry.is_symlink() or entry.is_dir()))
            ]
        # What a link points to can change while its folder does not.
        links = {entry.name: _kind(entry.path) for entry in entries if entry.is_symlink()}
        names = sorted(f"{entry.name}/{links.get(entry.name) or entry.is_dir()}" for entry in entries)
    except (OSError, ValueError):
        return None, ""
    digest = hashlib.sha256(os.fsencode("\0".join([os.path.realpath(folder), *names]))).hexdigest()[:32]
    return _stamp_of(status) if _is_settled(status) and not links else None, digest


def _lists_alike(listing: Listing, stamp: Stamp | None, digest: str) -> bool:
    return (stamp and stamp == _stamp_of(os.stat(listing.folder))) or _list(listing)[1] == digest  # noqa: PTH116
