"""Stops a run after too many bad steps in a row, and dumps what is needed to replay the last."""

import shlex
import shutil
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from safetensors.torch import save_file
from torch.utils import _pytree as pytree

from pipeline.core.batches import map_tensors
from pipeline.core.errors import RunError
from pipeline.core.state import TrainState
from pipeline.core.task import Batch
from pipeline.run.config import command_line
from pipeline.run.processes import exchange
from pipeline.run.store import storage
from pipeline.run.store.rundir import RunDir


class DivergedError(RunError):
    """The loss or the gradients stayed non-finite, or too large."""


class DivergenceWatch:
    """Reads the streak of bad steps from the device only when it could be about to reach the limit."""

    def __init__(self, run: RunDir, limit: int, detect_anomaly: bool, own_task: bool) -> None:
        self._run, self._limit, self._detects_anomalies, self._own_task = run, limit, detect_anomaly, own_task
        self._safe_steps = 0
        """How many more steps cannot reach the limit."""

    def step(self, step_fn: Callable[..., Any], state: TrainState, batch: Batch, step: int) -> Any:
        if self._safe_steps <= 0:
            self._safe_steps = self._limit - 1 - int(state.counters["streak"])
        self._safe_steps -= 1
        may_stop = self._safe_steps < 0
        carry = map_tensors(torch.clone, state.carry) if may_stop else None
        state, metrics = (
            self._detecting(step_fn, state, batch, step) if self._detects_anomalies else step_fn(state, batch)
        )
        if may_stop and int(state.counters["streak"]) >= self._limit:
            # A skipped step changed nothing but the carry, so this is the state that it started from.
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
        group, folder = state.settings.parallel, self._run.dump
        exchange.on_main(group, lambda: shutil.rmtree(folder, ignore_errors=True))
        storage.save(folder, state)
        batches = exchange.gather(
            group, {name: leaf.cpu().contiguous().clone() for name, leaf in named_leaves(batch).items()}
        )
        for rank, tensors in enumerate(batches if group.is_main else []):
            save_file(tensors, folder / f"batch_{rank}.safetensors")
        own_task = f" {command_line.config_flag()}" if self._own_task else ""
        raise DivergedError(
            f"Stopped at step {int(state.step) + 1}: {self._limit} steps in a row had a non-finite or too "
            f"large loss or gradient (the last loss: {loss:.4g}). None was applied; try a lower optim.lr.\n"
            f"The state and the batch are in {folder}. To find the operation at fault:\n"
            f"  {command_line.program()} --mode=replay --workdir={shlex.quote(str(self._run))}{own_task}"
        )


def named_leaves(batch: Batch) -> dict[str, torch.Tensor]:
    leaves = pytree.tree_leaves_with_path(batch)
    return {f"batch{pytree.keystr(path)}": leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}
