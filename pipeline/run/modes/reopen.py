"""`reopen`: takes a run's whole state out, to train on elsewhere, and puts a later one back."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from ml_collections import ConfigDict
from torch.utils.data import IterableDataset

from pipeline.core import filling, state_tree
from pipeline.core.errors import InputError
from pipeline.core.state import TrainState
from pipeline.core.task import Batch, Request
from pipeline.run.config import building
from pipeline.run.config.data_identity import DataIdentity
from pipeline.run.config.paths import PathLike, local_path
from pipeline.run.feed import loading
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.training import training_batches
from pipeline.run.loop import solver
from pipeline.run.loop.durations import Calendar
from pipeline.run.modes.context import Context
from pipeline.run.store import checkpoints, frozen, orbax_io, records, saving, storage
from pipeline.run.store.rundir import RunDir


@dataclass
class ReopenedRun:
    """What `reopen` returns."""

    state: TrainState
    """That of the last checkpoint, on the CPU, with the run's task and optimizer."""
    _run: RunDir
    _feed: Feed
    _calendar: Calendar
    _last_step: int

    def batches(self, count: int) -> Iterator[Batch]:
        """The batches of the run's next `count` steps, padded to a few shapes as for a compiled step."""
        steps = range(self._last_step, self._last_step + count)
        return training_batches(self.state, self._feed, steps, bucketed=True)

    def save(self, state: TrainState) -> None:
        """Adds a later state as the run's last checkpoint, from which training then resumes."""
        run, step = self._run, int(state.step)
        with run.locked():
            if run.steps()[-1:] != [self._last_step]:
                raise InputError(f"The checkpoints of {run} have changed since it was reopened.")
            if step <= self._last_step:
                raise InputError(f"{run} is at step {self._last_step}, and this state only at step {step}.")
            meta = orbax_io.read_meta(run.checkpoint(self._last_step))
            tensors, later = orbax_io.layout(meta), state_tree.named_tensors(state)
            stored = {name: tensor for name, tensor in later.items() if tensor.numel()}
            earlier = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
            state_tree.require_same_layout(stored, earlier, "The state", target="the run")
            if frozen.describe(state) != meta["frozen"]:
                raise InputError(f"The state has other frozen weights than {run}.")
            position = {"step": step, "epoch": float(self._calendar.epochs(step))}
            writer = saving.CheckpointWriter(run, state.settings.parallel, 0, {}, {})
            writer.save(state, {**meta, "merit": None, "data_position": position}, None)
            writer.close()
        self.state, self._last_step = state, step


def reopen(workdir: PathLike, config: ConfigDict | None = None) -> ReopenedRun:
    """A run's `state`, its next `batches(count)`, and `save(state)`, for a training loop of your own.

    Args:
        workdir: The run directory. Its training data must still be there.
        config: Only for a task of your own. It supplies the code; the settings are the run's.
    """
    config, run = (
        building.resolve(records.stored_config(workdir, config)),
        RunDir(local_path(workdir, "workdir")),
    )
    context, record = Context(config, torch.device("cpu"), Feed.of(config)), records.read_record(run)
    checkpoint = checkpoints.find(run, "last")
    if checkpoint is None:
        raise InputError(f"{run} has no good checkpoint yet.")
    task = context.build_task(Request("train"))
    if isinstance(task.splits["train"], IterableDataset):
        raise InputError(f"{run} trains on a stream, whose position would be lost outside the loop.")
    if not DataIdentity.of(task).matches(record):
        raise InputError(f"The data has changed since {run} was trained.")
    calendar = Calendar.of(config, task)
    optimizer = solver.optimizer_for(task, config, config.optim.horizon or record["horizon"], calendar)
    filling.expect_checkpoint(task.model)
    like = solver.first_state(config, task, optimizer, context.device, context.group)
    state = storage.read_state(checkpoint.path, like, in_place=True)
    loading.prepare(state)
    return ReopenedRun(state, run, context.feed, calendar, checkpoint.step)
