"""Keeps the feature cache within its budget, by evicting what no run is using."""

import contextlib
import os
import time
import weakref
from pathlib import Path

from pipeline import atomic

_ABANDONED_AFTER_SECONDS = 3600
_STALE_AFTER_SECONDS = 24 * 3600
_RESCAN_SHARE = 0.02  # Of the budget: about how far each concurrent writer may overshoot it.

_open_spaces: "weakref.WeakSet[CacheSpace]" = weakref.WeakSet()


def entry_path(stage: Path, key: str) -> Path:
    """The entry's file. Its modification time is when it was last written or read."""
    return stage / key[:2] / f"{key}.safetensors"


class CacheSpace:
    """Finds room for one stage's new entries, among the stages that lie beside its folder.

    Training reads its entries in a cycle, where evicting the least recently used would drop each one just
    before it is needed. So the stages that are not in use go first, least recently used entry first, and
    then entries that had lain unused for a day. When the rest fill the budget, no more are stored. A stage
    is in use if this process has it open, or if any process has used it since this one was opened.

    A cache that a larger budget has filled is not shrunk: only as much is evicted as is stored.
    """

    def __init__(self, stage: Path, budget_bytes: float) -> None:
        self._stage, self._budget, self._opened = stage, budget_bytes, time.time()
        self._ceiling = 0.0  # The budget, or what the first scan finds if that is more.
        self._used = self._kept = self._reserved_since_scan = 0
        self._evictable: list[tuple[Path, os.stat_result]] = []  # The last goes first.
        _open_spaces.add(self)

    def reserve(self, size: int) -> bool:
        """Whether an entry of `size` bytes may be stored. If so, room has been made for it."""
        if self._ceiling and self._reserved_since_scan < _RESCAN_SHARE * self._budget and self._take(size):
            return True
        self._scan()
        return self._take(size)

    def _take(self, size: int) -> bool:
        while self._kept + size <= self._budget:
            if self._used + size <= self._ceiling:
                self._used += size
                self._kept += size
                self._reserved_since_scan += size
                return True
            self._evict(*self._evictable.pop())
        return False

    def _evict(self, path: Path, scanned: os.stat_result) -> None:
        # The file may be another user's, or another writer may have evicted it and taken its room.
        with contextlib.suppress(OSError):
            if path.stat().st_mtime == scanned.st_mtime:
                path.unlink()
                self._used -= scanned.st_size
                return
        self._kept += scanned.st_size

    def _scan(self) -> None:
        files = self._files()
        in_use = {self._stage, *(space._stage for space in _open_spaces)}
        in_use |= {path.parents[1] for path, status in files.items() if status.st_mtime >= self._opened}
        self._evictable = [
            (path, status)
            for path, status in files.items()
            if path == entry_path(path.parents[1], path.stem)
            and (path.parents[1] not in in_use or status.st_mtime < self._opened - _STALE_AFTER_SECONDS)
        ]
        self._evictable.sort(key=lambda file: (file[0].parents[1] in in_use, file[1].st_mtime), reverse=True)
        self._used = sum(status.st_size for status in files.values())
        self._kept = self._used - sum(status.st_size for _, status in self._evictable)
        self._ceiling = self._ceiling or max(self._budget, self._used)
        self._reserved_since_scan = 0

    def _files(self) -> dict[Path, os.stat_result]:
        """The files of all stages. Those that a killed writer left long ago are removed on the way."""
        files = {}
        # All are listed first, or an entry that another writer evicts could count beside its replacement.
        for path in list(self._stage.parent.glob("*/*/*")):
            with contextlib.suppress(OSError):  # Another writer may rename or evict it meanwhile.
                status = path.stat()
                if path.suffix == atomic.SUFFIX and time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                    path.unlink()
                else:
                    files[path] = status
        return files
