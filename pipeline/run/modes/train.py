"""`train`: sets a run up, hands it to the loop, and scores its best checkpoint."""

import contextlib
import errno
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from torch.utils.data import IterableDataset

from pipeline.core import patterns
from pipeline.core.errors import InputError, RunError
from pipeline.core.sharding import gather_state
from pipeline.core.state import TrainState
from pipeline.core.task import Request, Task
from pipeline.run.config import building, identity
from pipeline.run.feed import loading
from pipeline.run.logs import console, writers
from pipeline.run.loop import allocator, compiling, monitor, report, scoring, solver
from pipeline.run.loop.durations import Calendar
from pipeline.run.loop.loop import Loop, OnEvaluation, Plan, Progress
from pipeline.run.modes.context import Context, entered
from pipeline.run.processes import signals
from pipeline.run.store import checkpoints, orbax_io, resuming, rundir, storage, warm_start

log = logging.getLogger(__name__)


def train(
    config: ConfigDict,
    workdir: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    on_evaluation: OnEvaluation | None = None,
    val_only: bool = False,
) -> dict[str, Any]:
    """Trains, or resumes, and returns the content of results.json.

    Args:
        workdir: By default, runs/<name>-<hash of the config and the data>.
        name: By default, the task's.
        on_evaluation: Called with the step and the monitored value; returning True ends the run there.
        val_only: Leaves the test split and the baselines unscored, as a search must.

    Raises:
        InputError: The config, the data or the directory cannot be used.
        RunError: The run diverged, the disk is full, or another process ended.
        SystemExit: With status 75, after saving on SIGTERM, SIGINT or SIGUSR1.
    """
    with signals.deferred(), entered(config) as context, _explaining_stops(context):
        config, team = context.config, context.team
        # Several processes must agree on where they stop, and first do so in the loop.
        with signals.at_once() if team.size == 1 else contextlib.nullcontext():
            task = building.build_task(config, Request("train"))
        _check(context, task)
        data_id = team.by_leader(lambda: building.data_id(task))
        name = name or (config.task if isinstance(config.task, str) else "run")
        folder = Path(workdir or Path("runs") / f"{name}-{identity.run_hash(config, data_id)}").expanduser()
        with contextlib.ExitStack() as owned:
            return _train(context, task, data_id, folder, owned, on_evaluation, val_only)


@contextlib.contextmanager
def _explaining_stops(context: Context) -> Iterator[None]:
    try:
        yield
    except (signals.Interrupted, scoring.ScoringStopped):
        if context.team.leads:
            log.error("Stopped by a signal. To resume:\n  %s", rundir.command_line())
        raise signals.Interrupted from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RunError("The disk is full. The checkpoints are whole: free some space and resume.") from error


def _check(context: Context, task: Task) -> None:
    """Refuses what can be refused before the run has a directory."""
    config = context.config
    solver.check_batch_size(config, task, context.group)
    monitor.monitored_split(config, task)
    if config.log.wandb_project:
        writers.require_wandb()
    for note in task.notes:
        log.info("%s", note)
    if isinstance(task.splits["train"], IterableDataset):
        log.warning(
            "The training data is an iterable data set: a resumed run restarts it, so resuming is inexact."
        )


def _train(
    context: Context,
    task: Task,
    data_id: str,
    workdir: Path,
    owned: contextlib.ExitStack,
    on_evaluation: OnEvaluation | None,
    val_only: bool,
) -> dict[str, Any]:
    config, team = context.config, context.team
    calendar = Calendar.of(config, task)
    plan = Plan(config, workdir, calendar, calendar.total_steps(config))

    def claim() -> dict[str, Any] | None:
        owned.enter_context(rundir.locked(workdir))
        resuming.require_ours(workdir)
        checkpoints.tidy(workdir)
        previous = resuming.previous_record(workdir, config, data_id)
        resuming.adopt_source(workdir, config)
        return previous

    # A new run is refused for what its first batch shows before anything is left on disk.
    continues = team.by_leader(lambda: workdir.exists() or bool(config.checkpoint.resume_from))
    previous = team.by_leader(claim) if continues else None
    horizon = config.optim.horizon or (previous["horizon"] if previous else plan.total_steps)
    state, progress, by_name = _starting_point(context, task, plan, horizon, resumes=previous is not None)
    step = int(state.step)
    ended = step >= plan.total_steps or bool(progress.stop_reason)
    if ended and team.by_leader(lambda: _has_results(workdir, step)):
        longer = progress.stop_reason or "a larger train.steps or train.epochs continues it"
        log.info("The run in %s is already finished, at step %d: %s.", workdir, step, longer)
        return _conclude(context, workdir)

    loading.prepare(state)
    if split := monitor.monitored_split(config, task):
        trial = scoring.score_split(gather_state(state), split, config, quick=True, first_batch_only=True)
        monitor.require_metric(config.monitor.metric, list(trial[scoring.MODEL].metrics))
    auto = previous["compile_auto"] if previous else None
    if auto is None and config.compile == "auto":
        auto = compiling.worth_compiling(state, config, plan.total_steps)
    compiles = (
        auto if config.compile == "auto" else config.compile == "on"
    ) and not config.guard.detect_anomaly
    if not continues and team.by_leader(claim):
        raise InputError(f"Another run has just used {workdir}. Run the command again to resume that one.")

    logbook, writer = None, None
    if team.leads:
        context.log_to(workdir / "log.txt")
        record = rundir.new_record(config, data_id=data_id, horizon=horizon, compile_auto=auto)
        rundir.write_json(workdir / "config.json", record)
        rundir.write_json(workdir / "assets.json", rundir.finite_json(task.assets))
        if not step:
            shutil.rmtree(
                workdir / storage.RUN_FROZEN_FOLDER, ignore_errors=True
            )  # Of a start that never saved.
        logbook = writers.Logbook(
            workdir, config, step, progress.log_rows, plan.owes_evaluation(step, progress)
        )
        owned.callback(logbook.close)
        writer = _checkpoint_writer(state, plan, by_name)
        owned.callback(writer.close)
    _announce(context, state, plan, horizon, bool(compiles))

    with allocator.keeping_freed_memory():
        loop = Loop(plan, state, progress, logbook, writer, on_evaluation)
        state = loop.run(compiling.donating_step(bool(compiles)))
    ending = f"Stopped early: {progress.stop_reason}." if progress.stop_reason else "Finished."
    log.info("%s %d steps took %s.", ending, int(state.step), console.duration(progress.seconds))
    _score_best(context, state, plan, progress, logbook, val_only)
    return _conclude(context, workdir)


def _starting_point(
    context: Context, task: Task, plan: Plan, horizon: int, resumes: bool
) -> tuple[TrainState, Progress, dict[str, Any]]:
    """The state and progress to go on from, and descriptions of the weights that were loaded by name."""
    config = context.config
    checkpoint = (
        resuming.find_together(plan.workdir, "last", context.team, set_aside=True) if resumes else None
    )
    if resumes and checkpoint is None:
        log.warning("%s has no good checkpoint left, so the run starts again from step 0.", plan.workdir)
    weights = [*task.model.named_parameters(), *task.model.named_buffers()]
    by_name = {
        name: orbax_io.describe(weight) for name, weight in weights if patterns.matches(name, task.pretrained)
    }
    if checkpoint is None:
        warm_start.warm_start(config, task)
    optimizer = solver.build_optimizer(config, horizon, plan.calendar)
    state = solver.first_state(config, task, optimizer, context.device, context.group)
    if checkpoint is None:
        return state, Progress(), by_name
    state = storage.adopt(checkpoint.path, checkpoint.tensors, checkpoint.meta, like=state)
    return state, Progress.from_json(checkpoint.meta["progress"]), by_name


def _checkpoint_writer(
    state: TrainState, plan: Plan, by_name: dict[str, Any]
) -> checkpoints.CheckpointWriter:
    frozen = storage.describe_frozen(state)
    to_store = {name: weight for name, weight in state.frozen.items() if by_name.get(name) != frozen[name]}
    return checkpoints.CheckpointWriter(plan.workdir, plan.config.checkpoint.keep, frozen, to_store)


def _announce(context: Context, state: TrainState, plan: Plan, horizon: int, compiles: bool) -> None:
    trained, frozen = (
        sum(weight.numel() for weight in part.values()) for part in (state.params, state.frozen)
    )
    processes = f" x {context.group.size} processes" if context.group.size > 1 else ""
    log.info(
        "Training %s parameters (%s frozen) for %d steps on %s%s, %s, %s, in %s",
        *(
            f"{trained:,}",
            f"{frozen:,}",
            plan.total_steps,
            context.device,
            processes,
            context.config.precision,
        ),
        *("compiled" if compiles else "uncompiled", plan.workdir),
    )
    if int(state.step):
        log.info("Resuming from step %d.", int(state.step))
    if horizon < plan.total_steps and context.config.optim.schedule in ("cosine", "milestones"):
        log.warning("The rate's schedule still ends at step %d. To stretch it, set optim.horizon.", horizon)


def _score_best(
    context: Context,
    state: TrainState,
    plan: Plan,
    progress: Progress,
    logbook: writers.Logbook | None,
    val_only: bool,
) -> None:
    """Scores validation, and for the only time test, with the best checkpoint and the baselines."""
    last_step = int(state.step)
    if progress.monitor.best_step not in (None, last_step):
        best = resuming.find_together(plan.workdir, "best", context.team, set_aside=True)
        state = storage.adopt(best.path, best.tensors, best.meta, like=state) if best else state
    state = gather_state(state)
    names = building.split_names(state.task, "val")
    names += [] if val_only else building.split_names(state.task, "test")
    scores = {
        name: scoring.score_split(state, name, context.config, with_baselines=not val_only) for name in names
    }
    if logbook:
        results = report.by_split(scores)
        for split in [split for split in results if split.startswith("test")]:
            logbook.scalars(last_step, split, {**results[split], "checkpoint": int(state.step)})
        logbook.summary(
            last_step, {f"{s}/{name}": value for s, row in results.items() for name, value in row.items()}
        )
        report.write_results(
            plan.workdir, int(state.step), scores, trained_steps=last_step, seconds=progress.seconds
        )


def _has_results(workdir: Path, step: int) -> bool:
    written = all((workdir / name).exists() for name in ("results.json", "report.json"))
    return written and rundir.read_json(workdir / "report.json").get("trained_steps") == step


def _conclude(context: Context, workdir: Path) -> dict[str, Any]:
    def conclude() -> dict[str, Any]:
        report.show_results(workdir)
        log.info("\nCheckpoints, logs and results are in %s", workdir)
        return rundir.read_json(workdir / "results.json")

    return context.team.by_leader(conclude)
