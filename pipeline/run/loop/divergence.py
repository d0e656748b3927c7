"""Stops a run after too many bad steps in a row, and dumps what is needed to replay the last."""

import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from ml_collections import ConfigDict
from safetensors.torch import save_file
from torch.utils import _pytree as pytree

from pipeline.core.batches import map_tensors
from pipeline.core.errors import RunError
from pipeline.core.state import TrainState
from pipeline.core.task import Batch
from pipeline.run.processes.team import Team
from pipeline.run.store import rundir, storage

DUMP_FOLDER = "dump"


class DivergedError(RunError):
    """The loss or the gradients stayed non-finite, or too large."""


class Watch:
    """Reads the run of bad steps once in `guard.max_bad_steps` steps, and after every step only during one.

    A run of that length cannot fit between two readings, so the stop still comes at the exact step.
    """

    def __init__(self, config: ConfigDict, workdir: Path) -> None:
        self._config, self._workdir, self._limit = config, workdir, config.guard.max_bad_steps
        self._detects_anomalies = config.guard.detect_anomaly
        self._alert = True

    def step(self, step_fn: Callable[..., Any], state: TrainState, batch: Batch, step: int) -> Any:
        reads = self._alert or step % self._limit == 0
        carry = map_tensors(torch.clone, state.carry) if reads and state.task.recurrence else {}
        state, metrics = (
            self._detecting(step_fn, state, batch, step) if self._detects_anomalies else step_fn(state, batch)
        )
        if reads:
            streak = int(state.counters["streak"])
            self._alert = streak > 0
            if streak >= self._limit:
                # A skipped step changed no weight, so this is the state that it started from.
                self._give_up(state.replace(step=state.step - 1, carry=carry), batch, float(metrics["loss"]))
        return state, metrics

    def _detecting(self, step_fn: Callable[..., Any], state: TrainState, batch: Batch, step: int) -> Any:
        try:
            with torch.autograd.set_detect_anomaly(True):
                return step_fn(state, batch)
        except RuntimeError as error:
            if "nan values" not in str(error):
                raise
            raise DivergedError(f"Anomaly detection stopped step {step + 1}: {error}") from error

    def _give_up(self, state: TrainState, batch: Batch, loss: float) -> NoReturn:
        team, folder = Team.of(state.settings.parallel), self._workdir / DUMP_FOLDER
        team.by_leader(lambda: shutil.rmtree(folder, ignore_errors=True))
        storage.save(folder, state)
        batches = team.gather(
            {name: leaf.cpu().contiguous().clone() for name, leaf in named_leaves(batch).items()}
        )
        for rank, tensors in enumerate(batches if team.leads else []):
            save_file(tensors, folder / f"batch_{rank}.safetensors")
        own_task = "" if isinstance(self._config.task, str) else f" {rundir.config_flag()}"
        raise DivergedError(
            f"Stopped at step {int(state.step) + 1}: {self._limit} steps in a row had a non-finite or too "
            f"large loss or gradient (the last loss: {loss:.4g}). None was applied; try a lower optim.lr.\n"
            f"The state and the batch are in {folder}. To find the operation at fault:\n"
            f"  {rundir.program()} --mode=replay --workdir={shlex.quote(str(self._workdir))}{own_task}"
        )


def named_leaves(batch: Batch) -> dict[str, torch.Tensor]:
    leaves = pytree.tree_leaves_with_path(batch)
    return {f"batch{pytree.keystr(path)}": leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}
