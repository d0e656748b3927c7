"""Write-then-rename, so that neither a reader nor a crash ever meets half of a file."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

SUFFIX = ".partial"


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a free name beside `path`. The file or folder written there takes `path`'s place at the end.

    After an error, `path` is as it was. A folder cannot replace one that holds files.

    Args:
        durable: Syncs the content before the rename, so that it also outlasts a power cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:64]}.{uuid.uuid4().hex[:12]}{SUFFIX}")
    try:
        yield partial
        if durable:
            sync_tree(partial)
        partial.replace(path)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        with contextlib.suppress(OSError):
            partial.unlink()


def sync_tree(path: Path) -> None:
    """Flushes a file, or a folder and all that is in it, to the disk."""
    for member in [*(path.rglob("*") if path.is_dir() else ()), path]:
        sync(member)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
