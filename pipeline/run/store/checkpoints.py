"""A run's checkpoints/ folder: writing in the background, keeping, and finding a good one."""

import itertools
import logging
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from pipeline.core.errors import InputError, listed
from pipeline.run.store import orbax_io, storage
from pipeline.run.store.orbax_io import DamagedCheckpointError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been read and has passed its checksums."""

    path: Path
    tensors: dict[str, Tensor]
    meta: dict[str, Any]

    @property
    def step(self) -> int:
        return self.meta["step"]


def steps_in(workdir: Path) -> list[int]:
    folder = workdir / "checkpoints"
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(int(name) for name in names if name.isascii() and name.isdigit())


def path_of(workdir: Path, step: int) -> Path:
    return workdir / "checkpoints" / str(step)


def read(path: Path) -> Checkpoint:
    return Checkpoint(path, *orbax_io.read(path))


def find(workdir: Path, which: str, *, set_aside: bool = False) -> Checkpoint | None:
    """The "last" or "best" good checkpoint, or the one at a step. None if the run has none.

    A damaged one is named and passed over. Only the run's owner may `set_aside` such a one.
    """
    if which not in ("best", "last"):
        if not which.isdigit() or int(which) not in steps_in(workdir):
            choices = listed(["best", "last", *steps_in(workdir)], limit=20)
            raise InputError(f"--checkpoint={which} is not in {workdir}. Choose from {choices}.")
        return read(path_of(workdir, int(which)))
    rejected: set[int] = set()
    while candidates := [step for step in steps_in(workdir) if step not in rejected]:
        step = _best_of(workdir, candidates) if which == "best" else candidates[-1]
        try:
            return read(path_of(workdir, step))
        except DamagedCheckpointError as error:
            rejected.add(step)
            if not path_of(workdir, step).exists():  # A running job has just retired it.
                continue
            moved = f" It is now in {_set_aside(workdir, step)}." if set_aside else ""
            log.warning("%s%s Trying another.", error, moved)
    return None


def _best_of(workdir: Path, steps: list[int]) -> int:
    """The step with the highest recorded merit, the earliest among equals; without any, the last."""
    merits = {}
    for step in steps:
        try:
            merit = orbax_io.read_meta(path_of(workdir, step)).get("merit")
        except DamagedCheckpointError:
            return step  # It may be the best, so the caller must get to name it.
        if merit is not None:
            merits[step] = merit
    return max(merits, key=merits.__getitem__) if merits else steps[-1]


def _set_aside(workdir: Path, step: int) -> Path:
    folder = workdir / "damaged"
    folder.mkdir(exist_ok=True)
    names = itertools.chain([str(step)], (f"{step}-{number}" for number in itertools.count(2)))
    return path_of(workdir, step).rename(
        next(folder / name for name in names if not (folder / name).exists())
    )


def tidy(workdir: Path) -> None:
    """Finishes or undoes what a killed writer left. Only the run's owner may call it."""
    for path in sorted((workdir / "checkpoints").glob("[a-z]*-*")):
        kind, _, step = path.name.partition("-")
        if kind == "replaced" and not path.with_name(step).exists():
            path.rename(path.with_name(step))
        elif kind in ("partial", "replaced", "retired"):
            shutil.rmtree(path)
    for path in workdir.glob(f"partial-{storage.RUN_FROZEN_FOLDER}*"):
        shutil.rmtree(path)


class CheckpointWriter:
    """Writes one checkpoint at a time on a thread. A step's folder appears only when it is whole."""

    def __init__(
        self, workdir: Path, keep: int, frozen: Mapping[str, Any], to_store: Mapping[str, Tensor]
    ) -> None:
        """`frozen` describes all frozen weights; `to_store` holds those that cannot be loaded by name."""
        self._workdir, self._keep, self._to_store = workdir, keep, to_store
        self._shared_meta = {
            "frozen": frozen,
            **({"frozen_folder": storage.RUN_FROZEN_FOLDER} if to_store else {}),
        }
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None

    def save(
        self, step: int, tensors: Mapping[str, Tensor], meta: Mapping[str, Any], best: int | None
    ) -> None:
        self.wait()
        orbax_io.import_orbax()  # Here, because two threads that import at once can see half a module.
        meta = {**meta, **self._shared_meta, "step": step}
        self._pending = self._thread.submit(self._write, step, tensors, meta, best)

    def wait(self) -> None:
        """Blocks until the write in progress has ended, and raises its error."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending is not None and self._pending.done():
            self.wait()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._thread.shutdown()

    def _write(
        self, step: int, tensors: Mapping[str, Tensor], meta: Mapping[str, Any], best: int | None
    ) -> None:
        frozen_folder = self._workdir / storage.RUN_FROZEN_FOLDER
        if self._to_store and not frozen_folder.exists():
            _publish(frozen_folder, {storage.FROZEN + name: w for name, w in self._to_store.items()}, {})
        _publish(path_of(self._workdir, step), tensors, meta)
        for old in steps_in(self._workdir)[: -self._keep] if self._keep else []:
            if old != best:
                path = path_of(self._workdir, old)
                shutil.rmtree(path.rename(path.with_name(f"retired-{old}")))


def _publish(path: Path, tensors: Mapping[str, Tensor], meta: Mapping[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    partial, replaced = (path.with_name(f"{kind}-{path.name}") for kind in ("partial", "replaced"))
    orbax_io.write(partial, tensors, meta)
    if path.exists():  # A step that was saved on a signal, and evaluated after the restart.
        path.rename(replaced)
    partial.rename(path)
    orbax_io.sync(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)
