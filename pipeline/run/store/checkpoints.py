"""Finds a good checkpoint in a run's checkpoints/ folder."""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from pipeline.core.errors import InputError, RunError, listed
from pipeline.core.state import TrainState
from pipeline.run.store import orbax_io, storage
from pipeline.run.store.damage import DamagedCheckpointError
from pipeline.run.store.peers import ALONE, Peers
from pipeline.run.store.rundir import RunDir

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has passed its checksums. None of its arrays is in memory."""

    path: Path
    meta: dict[str, Any]

    @property
    def step(self) -> int:
        return self.meta["step"]

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Reads every array whole."""
        return orbax_io.read(self.path)[0]


def read(path: Path, peers: Peers = ALONE) -> Checkpoint:
    meta = peers.first(lambda: orbax_io.read_meta(path))
    orbax_io.read_into(path, meta, {}, peers, check_others=True)
    return Checkpoint(path, meta)


def find(run: RunDir, which: str, peers: Peers = ALONE, *, set_aside: bool = False) -> Checkpoint | None:
    """The "last" or "best" good checkpoint, or the one at a step. None if the run has none.

    A damaged one is named and passed over. Only the run's owner may `set_aside` such a one.
    """
    return _first_good(run, which, peers, set_aside, lambda path: read(path, peers))


def find_weights(run: RunDir, which: str, like: TrainState, *, set_aside: bool = False) -> TrainState | None:
    """`like` with the weights and averages of the checkpoint that `find` gives. All must call it."""
    peers = Peers.of(like.settings.parallel)
    return _first_good(
        run, which, peers, set_aside, lambda path: storage.read_state(path, like, storage.WEIGHT_FIELDS)
    )


def require_choice(run: RunDir, which: str) -> None:
    if which not in ("best", "last") and not (which.isdigit() and int(which) in run.steps()):
        choices = listed(["best", "last", *run.steps()], limit=20)
        raise InputError(f"--checkpoint={which} is not in {run}. Choose from {choices}.")


def _first_good(
    run: RunDir, which: str, peers: Peers, set_aside: bool, open_fn: Callable[[Path], T]
) -> T | None:
    if which not in ("best", "last"):
        peers.first(lambda: require_choice(run, which))
        return open_fn(run.checkpoint(int(which)))
    rejected: set[int] = set()
    while (step := peers.first(lambda: _next_candidate(run, which, rejected))) is not None:
        try:
            return open_fn(run.checkpoint(step))
        except DamagedCheckpointError as error:
            rejected.add(step)
            peers.first(functools.partial(_pass_over, run, step, error, set_aside, confirm=peers.size > 1))
    return None


def _next_candidate(run: RunDir, which: str, rejected: Collection[int]) -> int | None:
    if candidates := [step for step in run.steps() if step not in rejected]:
        return _best_of(run, candidates) if which == "best" else candidates[-1]
    return None


def _pass_over(run: RunDir, step: int, error: Exception, set_aside: bool, *, confirm: bool) -> None:
    """With `confirm`, the damage may have been seen by a process that does not see rank 0's files."""
    path = run.checkpoint(step)
    if not path.exists():  # A running job has just retired it.
        return
    if confirm:
        with contextlib.suppress(DamagedCheckpointError):
            read(path)
            raise RunError(
                f"Rank 0 can read {path}, but another process cannot. All must see the same directory."
            )
    moved = f" It is now in {run.set_aside(path)}." if set_aside else ""
    log.warning("%s%s Trying another.", error, moved)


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
