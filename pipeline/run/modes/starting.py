"""Where training starts: at the run's last good checkpoint, or at step 0."""

import logging
import shutil
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from pipeline.core import patterns
from pipeline.core.errors import InputError
from pipeline.core.state import TrainState
from pipeline.core.task import Task
from pipeline.run.feed.training import StoredPositions
from pipeline.run.logs import logbook
from pipeline.run.loop import report, solver
from pipeline.run.loop.loop import Plan, Progress
from pipeline.run.loop.monitor import Monitor
from pipeline.run.modes.context import Context
from pipeline.run.processes import exchange
from pipeline.run.store import checkpoints, orbax_io, storage, warm_start
from pipeline.run.store.checkpoints import Checkpoint
from pipeline.run.store.rundir import RunDir

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    state: TrainState
    progress: Progress
    stream_positions: StoredPositions
    frozen: dict[str, Any]
    """A description of each frozen weight."""
    frozen_to_store: dict[str, Tensor]
    """Those that the task cannot load by name."""

    @property
    def step(self) -> int:
        return int(self.state.step)


def find_start(context: Context, task: Task, plan: Plan, horizon: int, resumes: bool) -> Start:
    config, group = context.config, context.group
    checkpoint = checkpoints.find_together(plan.run, "last", group, set_aside=True) if resumes else None
    weights = [*task.model.named_parameters(), *task.model.named_buffers()]
    by_name = {name: orbax_io.describe(w) for name, w in weights if patterns.matches(name, task.pretrained)}
    if checkpoint is None:
        warm_start.warm_start(config, task)
    optimizer = solver.optimizer_for(task, config, horizon, plan.calendar)
    state, progress = solver.first_state(config, task, optimizer, context.device, group), Progress()
    if checkpoint:
        state = storage.adopt(checkpoint.path, checkpoint.tensors, checkpoint.meta, like=state)
        progress = Progress.from_json(checkpoint.meta["progress"])
    frozen = storage.describe_frozen(state)
    to_store = {name: weight for name, weight in state.frozen.items() if by_name.get(name) != frozen[name]}
    start = Start(state, progress, checkpoint.meta.get("streams", []) if checkpoint else [], frozen, to_store)
    if checkpoint:
        progress.monitor = exchange.on_main(group, lambda: _take_stock(plan.run, checkpoint, start))
    return start


def only_results_left(run: RunDir, same_length: bool) -> bool:
    """Whether the run was finished and its checkpoints were deleted. Such a run cannot be made longer."""
    trained = report.trained_steps(run)
    if trained is None or run.steps() or run.damaged.exists():
        return False
    if not same_length:
        raise InputError(
            f"The run in {run} was finished, and its checkpoints are gone, so it cannot go on. "
            "Choose another --workdir."
        )
    log.warning("The checkpoints of %s are gone. To train again, choose another --workdir.", run)
    return True


def clear_earlier_start(run: RunDir, had_saved: bool) -> None:
    """Makes room for step 0. The metrics and results of a run that had a checkpoint are kept in damaged/."""
    if had_saved:
        log.warning(
            "%s has no good checkpoint left, so the run starts again from step 0. Its logs are now in %s.",
            *(run, run.damaged),
        )
        for path in (run.metrics, run.results, run.report, run.records, run.tensorboard, run.frozen):
            if path.exists():
                run.set_aside(path)
    else:
        shutil.rmtree(run.frozen, ignore_errors=True)


def _take_stock(run: RunDir, checkpoint: Checkpoint, start: Start) -> Monitor:
    """Reports what the directory has lost, mends what can be mended, and returns the monitor."""
    monitor = start.progress.monitor
    logbook.warn_of_lost_rows(run, start.progress.log_rows)
    if "frozen_folder" in checkpoint.meta and start.frozen_to_store:
        checkpoints.mend_frozen(run, start.frozen_to_store)
    if (trained := report.trained_steps(run) or 0) > start.step:
        log.warning(
            "%s had reached step %d, but its last good checkpoint is of step %d.", run, trained, start.step
        )
    if monitor.best_step is not None and monitor.best_step not in run.steps():
        monitor.best_step, monitor.best = checkpoints.best_left(run)
    if isinstance(start.state.task.splits["train"], IterableDataset) and "streams" not in checkpoint.meta:
        log.warning(
            "The checkpoint has no position in the stream, which starts again, so resuming is inexact."
        )
    return monitor
