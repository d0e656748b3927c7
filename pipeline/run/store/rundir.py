"""The run directory: its file names, its lock, and which of the things in it are ours."""

import contextlib
import errno
import fcntl
import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pipeline.core.errors import InputError

log = logging.getLogger(__name__)

# The first release wrote "partial-12" where `atomic.replacing` writes ".12.<random>.partial".
_LEFTOVER = re.compile(
    r"((partial|retired|replaced)-(\d+|frozen)|\.(\d+|frozen)\.[0-9a-f]{12}\.partial)(\.orbax-checkpoint-tmp)?"
)
_held: set[Path] = set()


class _Entry:
    """The path of one name in the directory."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, run: "RunDir", owner: type) -> Path:
        return run.path / self._name


@dataclass(frozen=True)
class RunDir:
    path: Path

    config = _Entry("config.json")
    assets = _Entry("assets.json")
    results = _Entry("results.json")
    report = _Entry("report.json")
    records = _Entry("records")
    metrics = _Entry("metrics.jsonl")
    log = _Entry("log.txt")
    tensorboard = _Entry("tensorboard")
    pictures = _Entry("pictures")
    trace = _Entry("profile/trace.json")
    checkpoints = _Entry("checkpoints")
    frozen = _Entry("frozen")
    damaged = _Entry("damaged")
    dump = _Entry("dump")
    evaluation = _Entry("eval")
    predictions = _Entry("predictions")
    mirror = _Entry("mirror.json")
    lock = _Entry(".lock")

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    def holding(cls, checkpoint: Path) -> "RunDir":
        """The run that a checkpoint belongs to, if it lies in one."""
        return cls(checkpoint.resolve().parent.parent)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / str(step)

    def steps(self) -> list[int]:
        """Those that have a checkpoint, in order."""
        try:
            names = [path.name for path in self.checkpoints.iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(int(name) for name in names if name.isascii() and name.isdigit())

    def has_saved(self) -> bool:
        """Whether a run here got as far as a checkpoint, even if none is left."""
        return bool(self.steps()) or any(path.exists() for path in (self.damaged, self.results, self.report))

    def overwritten_entries(self) -> list[Path]:
        """What is here under a name that a new run would write to or remove."""
        files = self.config, self.assets, self.metrics, self.results, self.report
        folders = self.checkpoints, self.frozen, self.dump, self.records, self.damaged
        return [path for path in (*folders, *files) if path.exists()]

    def mirrored_entries(self) -> list[Path]:
        """The small files and folders that go to a mirror with the checkpoints."""
        logs = self.metrics, self.log, self.tensorboard, self.pictures
        return [self.config, self.assets, *logs, self.records, self.report, self.results]

    def set_aside(self, path: Path) -> Path:
        """Moves one of the run's files or folders to damaged/, and returns its new path."""
        self.damaged.mkdir(exist_ok=True)
        names = itertools.chain([path.name], (f"{path.name}-{number}" for number in itertools.count(2)))
        return path.rename(next(self.damaged / name for name in names if not (self.damaged / name).exists()))

    def tidy(self) -> None:
        """Finishes or undoes what a killed writer left. Only the run's owner may call it."""
        frozen = [path for path in self.path.iterdir() if self.frozen.name in path.name]
        for path in sorted([*self.checkpoints.glob("*"), *frozen]):
            if not _LEFTOVER.fullmatch(path.name):
                continue
            original = path.with_name(path.name.removeprefix("replaced-"))
            if original.exists():
                shutil.rmtree(path)
            else:
                path.rename(original)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Owns the directory. If it was made for this and stays empty, it is removed again."""
        if self.path.is_file():
            raise InputError(f"--workdir={self} is a file, not a directory.")
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = self.lock.resolve()
        if lock in _held:  # A POSIX lock does not keep out its own process.
            raise self._busy()
        with lock.open("a") as file:
            self._acquire(file)
            _held.add(lock)
            try:
                yield
            finally:
                _held.remove(lock)
                with contextlib.suppress(OSError):
                    if made and list(self.path.iterdir()) == [self.lock]:
                        lock.unlink()
                        for folder in made:
                            folder.rmdir()

    def _acquire(self, file: IO[str]) -> None:
        """A POSIX lock dies with its process, and forked workers do not inherit it."""
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise self._busy() from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            log.warning("The disk of %s has no file locks. Make sure that no second run uses it.", self)
        if not os.fstat(file.fileno()).st_nlink:  # Its last owner has just removed it.
            raise self._busy()

    def _busy(self) -> InputError:
        return InputError(f"Another run is using {self}. Wait for it, or choose another --workdir.")
