"""Writes a run's checkpoints in the background, and removes those that are no longer kept."""

import contextlib
import logging
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pipeline import atomic
from pipeline.core.errors import InputError
from pipeline.core.parallel import DataParallel
from pipeline.core.sharding import FROZEN, Part
from pipeline.core.state import TrainState
from pipeline.run.store import arrays, checkpoints, orbax_io, storage
from pipeline.run.store.damage import DamagedCheckpointError
from pipeline.run.store.peers import ALONE, Peers
from pipeline.run.store.rundir import RunDir
from pipeline.run.store.uploading import Uploader

log = logging.getLogger(__name__)


class CheckpointWriter:
    """Writes one checkpoint at a time on a thread. A step's folder appears only when it is whole.

    Every process has one. If the state is sharded, each writes its own part; otherwise rank 0 writes alone.
    """

    def __init__(
        self,
        run: RunDir,
        group: DataParallel,
        keep: int,
        meta: Mapping[str, Any],
        frozen: Mapping[str, Part],
        uploader: Uploader | None = None,
    ) -> None:
        """`meta` goes into every checkpoint. `frozen` holds the weights that are stored once for all."""
        self._run, self._keep, self._frozen, self._uploader = run, keep, frozen, uploader
        self._shared_meta = {**meta, **({"frozen_folder": run.frozen.name} if frozen else {})}
        self._writes, self._peers = group.is_main or group.sharded, ALONE
        if group.sharded:
            Peers.of(group).each(lambda: _require_visible(run, group.rank))
            self._peers = Peers.of(group).for_thread()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None
        self._best: int | None = None
        self._spared = False
        """Whether an old checkpoint was left in place because it was being uploaded."""

    def save(self, state: TrainState, meta: Mapping[str, Any], best: int | None) -> None:
        """Returns once the state is copied. All processes must call it; `meta` and `best` are rank 0's."""
        self.wait()  # Before the copy, so that there is never more than one.
        parts, step = storage.copy_own_parts(state), int(state.step)
        if self._writes:
            # It is imported here, because two threads that import at once can see half a module.
            arrays.import_tensorstore()
            meta, self._best = {**meta, **self._shared_meta, "step": step}, best
            self._pending = self._thread.submit(self._write, step, parts, meta)

    def wait(self) -> None:
        """Blocks until the write in progress has ended, and raises its error."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def wait_for_mirror(self) -> None:
        """Blocks until the checkpoints are uploaded, or that has failed."""
        self.wait()
        if self._uploader:
            self._uploader.flush()

    def raise_if_failed(self) -> None:
        if self._pending is not None and self._pending.done():
            self.wait()

    def close(self) -> None:
        try:
            self.wait()
            if self._spared:
                self.wait_for_mirror()
                self._retire()
        finally:
            self._thread.shutdown()
            self._peers.close()

    def _write(self, step: int, parts: Mapping[str, Part], meta: Mapping[str, Any]) -> None:
        if self._frozen and not self._peers.first(self._run.frozen.exists):
            _store_frozen(self._run, self._frozen, self._peers)
        _publish(self._run.checkpoint(step), parts, meta, self._peers)
        self._peers.first(self._retire)
        if self._uploader:
            self._uploader.wake()

    def _retire(self) -> None:
        self._spared = False
        for old in self._run.steps()[: -self._keep] if self._keep else []:
            path = self._run.checkpoint(old)
            if self._uploader and self._uploader.reading == path:
                self._spared = True  # Or a link that is slower than the saves would never finish an upload.
            elif old != self._best:
                shutil.rmtree(path.rename(path.with_name(f"retired-{old}")))


def mend_frozen(run: RunDir, weights: Mapping[str, Part], peers: Peers) -> None:
    """Stores the run's frozen weights again if their folder is lost or damaged."""

    def clear_if_damaged() -> str | None:
        with contextlib.suppress(DamagedCheckpointError):
            checkpoints.read(run.frozen)
            return None
        return (
            f"was damaged, and is now in {run.set_aside(run.frozen)}" if run.frozen.exists() else "was lost"
        )

    if fate := peers.first(clear_if_damaged):
        _store_frozen(run, weights, peers)
        log.warning("%s %s. The task builds the same weights, so they were stored again.", run.frozen, fate)


def _require_visible(run: RunDir, rank: int) -> None:
    if not run.lock.exists():
        raise InputError(
            f"Rank {rank} does not see rank 0's {run}. Each process saves its own part of a sharded state, "
            "so --workdir must be on a disk that all share."
        )


def _store_frozen(run: RunDir, weights: Mapping[str, Part], peers: Peers) -> None:
    _publish(run.frozen, {FROZEN + name: weight for name, weight in weights.items()}, {}, peers)


def _publish(path: Path, parts: Mapping[str, Part], meta: Mapping[str, Any], peers: Peers) -> None:
    replaced = path.with_name(f"replaced-{path.name}")

    def commit() -> None:
        if path.exists():  # A step that was saved on a signal, and evaluated after the restart.
            path.rename(replaced)
        renaming.close()
        atomic.sync(path.parent)
        shutil.rmtree(replaced, ignore_errors=True)

    with contextlib.ExitStack() as renaming:
        # `write` syncs the files itself.
        partial = peers.first(lambda: renaming.enter_context(atomic.replacing(path, durable=False)))
        orbax_io.write(partial, parts, meta, peers)
        peers.first(commit)
