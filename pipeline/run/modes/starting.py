"""Where training starts: at the run's last good checkpoint, or at step 0."""

import logging
import shutil
from dataclasses import dataclass

from torch.utils.data import IterableDataset

from pipeline.core import filling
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
from pipeline.run.store import checkpoints, downloading, saving, storage, warm_start
from pipeline.run.store.checkpoints import Checkpoint
from pipeline.run.store.frozen import Inventory, Reloadable
from pipeline.run.store.peers import Peers
from pipeline.run.store.records import Record
from pipeline.run.store.rundir import RunDir
from pipeline.run.store.uploading import Uploader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    state: TrainState
    progress: Progress
    stream_positions: StoredPositions
    frozen: Inventory

    @property
    def step(self) -> int:
        return int(self.state.step)


def find_start(context: Context, task: Task, plan: Plan, horizon: int, resumes: bool) -> Start:
    config, group = context.config, context.group
    peers = Peers.of(group)
    checkpoint = _last_good(plan.run, config.checkpoint.mirror, peers) if resumes else None
    reloadable = peers.first(
        lambda: Reloadable.of(task, search_hub=not checkpoint, overwritten=bool(config.init_from))
    )
    if checkpoint is None:
        warm_start.warm_start(config, task)
    else:
        filling.expect_checkpoint(task.model)
    optimizer = solver.optimizer_for(task, config, horizon, plan.calendar)
    state, progress = solver.first_state(config, task, optimizer, context.device, group), Progress()
    if checkpoint:
        state = storage.read_state(checkpoint.path, state, in_place=True)
        progress = Progress.from_json(checkpoint.meta["progress"])
    frozen = Inventory.of(state, reloadable, checkpoint.meta if checkpoint else None)
    start = Start(state, progress, checkpoint.meta.get("streams", []) if checkpoint else [], frozen)
    if checkpoint:
        if "frozen_folder" in checkpoint.meta and frozen.to_store:
            saving.mend_frozen(plan.run, frozen.to_store, peers)
        progress.monitor = exchange.on_main(group, lambda: _take_stock(plan.run, checkpoint, start))
    return start


def open_writer(
    plan: Plan, start: Start, record: Record, uploader: Uploader | None
) -> saving.CheckpointWriter:
    """This process's writer. Rank 0 must have written config.json, which is the mirror's first upload."""
    group, meta = start.state.settings.parallel, {**start.frozen.meta, "run": record}
    keep = plan.config.checkpoint.keep
    writer = saving.CheckpointWriter(plan.run, group, keep, meta, start.frozen.to_store, uploader)
    if uploader:
        uploader.wake()
    return writer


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


def _last_good(run: RunDir, mirror: str, peers: Peers) -> Checkpoint | None:
    """If the directory's last checkpoint is damaged, the mirror may have a good copy of it."""
    downloaded: list[int] = []
    while True:
        last = peers.first(run.steps)[-1:]
        checkpoint = checkpoints.find(run, "last", peers, set_aside=True)
        if not mirror or last == ([checkpoint.step] if checkpoint else []):
            return checkpoint
        step = peers.first(lambda: downloading.replace_damaged(run, mirror, downloaded))
        if step is None:
            return checkpoint
        downloaded.append(step)


def _take_stock(run: RunDir, checkpoint: Checkpoint, start: Start) -> Monitor:
    """Reports what the directory has lost, and returns the monitor."""
    monitor = start.progress.monitor
    logbook.warn_of_lost_rows(run, start.progress.log_rows)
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
