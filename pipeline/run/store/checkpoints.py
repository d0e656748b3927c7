"""A run's checkpoints/ folder: writing in the background, keeping, and finding a good one."""

import contextlib
import logging
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from pipeline import atomic
from pipeline.core.errors import InputError, listed
from pipeline.core.parallel import DataParallel
from pipeline.run.processes import exchange
from pipeline.run.store import arrays, orbax_io, storage
from pipeline.run.store.orbax_io import DamagedCheckpointError
from pipeline.run.store.rundir import RunDir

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


def read(path: Path) -> Checkpoint:
    return Checkpoint(path, *orbax_io.read(path))


def find(run: RunDir, which: str, *, set_aside: bool = False) -> Checkpoint | None:
    """The "last" or "best" good checkpoint, or the one at a step. None if the run has none.

    A damaged one is named and passed over. Only the run's owner may `set_aside` such a one.
    """
    if which not in ("best", "last"):
        if not which.isdigit() or int(which) not in run.steps():
            choices = listed(["best", "last", *run.steps()], limit=20)
            raise InputError(f"--checkpoint={which} is not in {run}. Choose from {choices}.")
        return read(run.checkpoint(int(which)))
    rejected: set[int] = set()
    while candidates := [step for step in run.steps() if step not in rejected]:
        path = run.checkpoint(step := _best_of(run, candidates) if which == "best" else candidates[-1])
        try:
            return read(path)
        except DamagedCheckpointError as error:
            rejected.add(step)
            if path.exists():  # Or else a running job has just retired it.
                moved = f" It is now in {run.set_aside(path)}." if set_aside else ""
                log.warning("%s%s Trying another.", error, moved)
    return None


def find_together(run: RunDir, which: str, group: DataParallel, *, set_aside: bool) -> Checkpoint | None:
    """Rank 0 finds a good checkpoint, and then all processes read that one."""
    found: list[Checkpoint | None] = []

    def search() -> Path | None:
        found.append(find(run, which, set_aside=set_aside))
        return found[0].path if found[0] else None

    path = exchange.on_main(group, search)
    return found[0] if found else read(path) if path else None


def _best_of(run: RunDir, steps: list[int]) -> int:
    """The step with the highest recorded merit, the earliest among equals; without any, the last."""
    merits, meta = {}, {}
    for step in steps:
        try:
            meta = orbax_io.read_meta(run.checkpoint(step))
        except DamagedCheckpointError:
            return step  # It may be the best, so the caller must get to name it.
        if meta.get("merit") is not None:
            merits[step] = meta["merit"]
    best = max(merits, key=merits.__getitem__) if merits else steps[-1]
    recorded = meta.get("progress", {}).get("monitor", {}).get("best_step")
    if recorded is not None and recorded not in run.steps():
        log.warning(
            "The best checkpoint, %s, is gone. The best one left is of step %d.",
            run.checkpoint(recorded),
            best,
        )
    return best


def best_left(run: RunDir) -> tuple[int | None, float | None]:
    """The step and the merit of the best checkpoint that is still there."""
    step = _best_of(run, run.steps())
    with contextlib.suppress(DamagedCheckpointError):
        if (merit := orbax_io.read_meta(run.checkpoint(step)).get("merit")) is not None:
            return step, merit
    return None, None


def mend_frozen(run: RunDir, weights: Mapping[str, Tensor]) -> None:
    """Stores the run's frozen weights again if their folder is lost or damaged."""
    try:
        orbax_io.read(run.frozen)
    except DamagedCheckpointError:
        fate = (
            f"was damaged, and is now in {run.set_aside(run.frozen)}" if run.frozen.exists() else "was lost"
        )
        _store_frozen(run, weights)
        log.warning("%s %s. The task builds the same weights, so they were stored again.", run.frozen, fate)


class CheckpointWriter:
    """Writes one checkpoint at a time on a thread. A step's folder appears only when it is whole."""

    def __init__(self, run: RunDir, keep: int, meta: Mapping[str, Any], frozen: Mapping[str, Tensor]) -> None:
        """`meta` goes into every checkpoint. `frozen` holds the weights that are stored once for all."""
        self._run, self._keep, self._frozen = run, keep, frozen
        self._shared_meta = {**meta, **({"frozen_folder": run.frozen.name} if frozen else {})}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None

    def save(
        self, step: int, tensors: Mapping[str, Tensor], meta: Mapping[str, Any], best: int | None
    ) -> None:
        self.wait()
        arrays.import_tensorstore()  # Here, because two threads that import at once can see half a module.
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
        if self._frozen and not self._run.frozen.exists():
            _store_frozen(self._run, self._frozen)
        _publish(self._run.checkpoint(step), tensors, meta)
        for old in self._run.steps()[: -self._keep] if self._keep else []:
            if old != best:
                path = self._run.checkpoint(old)
                shutil.rmtree(path.rename(path.with_name(f"retired-{old}")))


def _store_frozen(run: RunDir, weights: Mapping[str, Tensor]) -> None:
    _publish(run.frozen, {storage.FROZEN + name: weight for name, weight in weights.items()}, {})


def _publish(path: Path, tensors: Mapping[str, Tensor], meta: Mapping[str, Any]) -> None:
    replaced = path.with_name(f"replaced-{path.name}")
    with atomic.replacing(path, durable=False) as partial:  # `write` syncs the files itself.
        orbax_io.write(partial, tensors, meta)
        if path.exists():  # A step that was saved on a signal, and evaluated after the restart.
            path.rename(replaced)
    atomic.sync(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)
