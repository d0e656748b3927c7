"""`train`: claims a run directory, finds where to start, runs the loop, and scores the best checkpoint."""

import contextlib
import errno
import logging
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from pipeline.core.errors import InputError, RunError
from pipeline.core.state import TrainState
from pipeline.core.task import Request, Task
from pipeline.run.config import building, command_line, shared_keys, unused_keys
from pipeline.run.config.data_identity import DataIdentity
from pipeline.run.config.paths import PathLike, local_path
from pipeline.run.feed import loading
from pipeline.run.feed.training import stream_shares
from pipeline.run.logs import console, writers
from pipeline.run.logs.logbook import Logbook
from pipeline.run.loop import allocator, compiling, monitor, report, scoring, solver
from pipeline.run.loop.durations import Calendar
from pipeline.run.loop.loop import Loop, OnEvaluation, Plan
from pipeline.run.modes import starting
from pipeline.run.modes.context import Context, run_context
from pipeline.run.modes.starting import Start
from pipeline.run.processes import exchange, signals
from pipeline.run.store import checkpoints, claiming, json_files, records, uploading
from pipeline.run.store.records import Record
from pipeline.run.store.rundir import RunDir

log = logging.getLogger(__name__)


def train(
    config: ConfigDict,
    workdir: PathLike | None = None,
    *,
    name: str | None = None,
    on_evaluation: OnEvaluation | None = None,
    val_only: bool = False,
) -> dict[str, Any]:
    """Trains, or resumes, and returns the content of results.json.

    Args:
        config: The task and its settings. `stored_config` gives those of a run.
        workdir: By default, runs/<name>-<hash of the config and the data>.
        name: By default, the task's.
        on_evaluation: Called with the step and the monitored value; returning True ends the run there.
        val_only: Leaves the test split and the baselines unscored, as a search must.

    Raises:
        InputError: The config, the data or the directory cannot be used.
        RunError: The run diverged, a checkpoint cannot be read or written, or another process ended.
        SystemExit: With status 75, after saving on a signal.
    """
    named = RunDir(local_path(workdir, "--workdir")) if workdir else None
    with (
        signals.deferred(),
        run_context(config, named) as context,
        _explaining_stops(context),
        contextlib.ExitStack() as owned,
    ):
        config, group = context.config, context.group
        task = _build(context)
        calendar = Calendar.of(config, task)

        run, data, previous = exchange.on_main(group, lambda: _claim(context, task, named, name, owned))
        uploader = owned.enter_context(uploading.mirroring(run, config, group))
        plan = Plan(config, run, calendar, calendar.total_steps(config))
        if previous and exchange.on_main(group, lambda: _only_results_left(run, config, previous)):
            return _conclude(context, run)

        horizon = config.optim.horizon or (previous["horizon"] if previous else plan.total_steps)
        start = starting.find_start(context, task, plan, horizon, resumes=previous is not None)
        if previous and exchange.on_main(group, lambda: _is_finished(plan, start, previous, data)):
            return _conclude(context, run)
        _try_scoring(context, start.state)
        compiles, auto = compiling.decide(start.state, config, context.feed, plan.total_steps, previous)
        decisions = {"data_id": data.id, "data_digest": data.digest, "horizon": horizon, "compile_auto": auto}
        record = records.new_record(config, **decisions)
        logbook = _open_logbook(context, plan, start, record, owned) if group.is_main else None
        writer = starting.open_writer(plan, start, record, uploader)
        owned.callback(writer.close)
        _announce(context, start, plan, horizon, compiles)

        step_fn = compiling.donating_step(compiles, task.step_fn, config.cuda_graphs)
        loop = Loop(plan, context.scorer, start.state, start.progress, logbook, writer, on_evaluation)
        with allocator.keeping_freed_memory():
            loop.run(step_fn, start.stream_positions)
            _score_best(context, loop, val_only)
        return _conclude(context, run)


@contextlib.contextmanager
def _explaining_stops(context: Context) -> Iterator[None]:
    try:
        yield
    except (signals.Interrupted, scoring.ScoringStopped):
        if context.group.is_main:
            log.error("Stopped by a signal. To resume:\n  %s", command_line.whole())
        raise signals.Interrupted from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RunError("The disk is full. The checkpoints are whole: free some space and resume.") from error


def _build(context: Context) -> Task:
    """The task, after the checks that need no directory."""
    config = context.config
    # Several processes must agree on where they stop, and first do so in the loop.
    with signals.at_once() if context.group.size == 1 else contextlib.nullcontext():
        task = context.build_task(Request("train"))
    solver.check_batch_size(context.feed.plan, task)
    monitor.monitored_split(config, task)
    if config.log.wandb_project:
        writers.require_wandb()
    for note in task.notes:
        log.info("%s", note)
    return task


def _claim(
    context: Context, task: Task, run: RunDir | None, name: str | None, owned: contextlib.ExitStack
) -> tuple[RunDir, DataIdentity, Record | None]:
    """Locks the directory. Returns it, the data's identity, and the config.json of a run to continue."""
    config, data = context.config, DataIdentity.of(task)
    name = name or (config.task if isinstance(config.task, str) else "run")
    run = run or claiming.default_run_dir(name, config, data)
    owned.enter_context(run.locked())
    previous = claiming.take_over(run, config, data)
    unused_keys.check(config, refuse=previous is None)  # A run that has started must be able to go on.
    if previous and not data.matches(previous):
        if json_files.read_if_whole(run.assets) not in (None, json_files.finite_json(task.assets)):
            raise InputError(
                f"The changed data has other labels or vocabularies than {run} was trained on. "
                f"Choose another --workdir, where --config.init_from={run} starts from its weights."
            )
        log.warning("The data has changed since %s was started. The run goes on with the new data.", run)
    return run, data, previous


def _only_results_left(run: RunDir, config: ConfigDict, previous: Record) -> bool:
    stored = previous["config"]["train"]
    return starting.only_results_left(
        run, (stored["steps"], stored["epochs"]) == (config.train.steps, config.train.epochs)
    )


def _is_finished(plan: Plan, start: Start, previous: Record, data: DataIdentity) -> bool:
    """Whether nothing is left to train or to score. If so, small files that were lost are written again."""
    run, reason = plan.run, start.progress.stop_reason
    ended = start.step >= plan.total_steps or reason
    if not (ended and report.trained_steps(run) == start.step and data.matches(previous)):
        return False
    for path, content in ((run.config, previous), (run.assets, start.state.task.assets)):
        if json_files.read_if_whole(path) != (content := json_files.finite_json(content)):
            json_files.write_json(path, content)
            log.warning("%s was lost or altered, and is written again.", path)
    longer = reason or "a larger train.steps or train.epochs continues it"
    log.info("The run in %s is already finished, at step %d: %s.", run, start.step, longer)
    return True


def _try_scoring(context: Context, state: TrainState) -> None:
    """Refuses an unknown monitored metric before any training, from the first validation batch."""
    loading.prepare(state)
    if split := monitor.monitored_split(context.config, state.task):
        trial = context.scorer.score(state, split, quick=True, first_batch_only=True)
        monitor.require_metric(context.config.monitor.metric, list(trial[scoring.MODEL].metrics))


def _open_logbook(
    context: Context, plan: Plan, start: Start, record: Record, owned: contextlib.ExitStack
) -> Logbook:
    """The first writes to the directory."""
    run, task = plan.run, start.state.task
    context.log_to(run.log)
    if not start.step:
        starting.clear_earlier_start(run, run.has_saved())
    json_files.write_json(run.config, record)
    json_files.write_json(run.assets, json_files.finite_json(task.assets))
    redoes_step = plan.owes_evaluation(start.step, start.progress)
    logbook = Logbook(
        run, plan.config, task.writers, step=start.step, rows=start.progress.log_rows, redoes_step=redoes_step
    )
    owned.callback(logbook.close)
    return logbook


def _announce(context: Context, start: Start, plan: Plan, horizon: int, compiles: bool) -> None:
    config, state, size = context.config, start.state, context.group.size
    trained, frozen = (sum(w.numel() for w in part.values()) for part in (state.params, state.frozen))
    place = f"{context.device} x {size} processes" if size > 1 else context.device
    log.info(
        "Training %s parameters (%s frozen) for %d steps on %s, %s, %s, in %s",
        *(f"{trained:,}", f"{frozen:,}", plan.total_steps, place, config.precision),
        *("compiled" if compiles else "uncompiled", plan.run),
    )
    if start.step:
        log.info("Resuming from step %d.", start.step)
    shares = len(start.stream_positions) or stream_shares(state.task.splits["train"], size)
    if shares > 1:
        log.info("The stream's shards are dealt into %d shares. Each starts again when it runs out.", shares)
    if horizon < plan.total_steps and (
        state.task.optimizer_fn or config.optim.schedule in shared_keys.ENDING_SCHEDULES
    ):
        log.warning("The rate's schedule still ends at step %d. To stretch it, set optim.horizon.", horizon)


def _score_best(context: Context, loop: Loop, val_only: bool) -> None:
    """Scores validation, and for the only time test, with the best checkpoint and the baselines."""
    state, run, progress, last_step = loop.state, loop.plan.run, loop.progress, loop.step
    ending = f"Stopped early: {progress.stop_reason}." if progress.stop_reason else "Finished."
    log.info("%s %d steps took %s.", ending, last_step, console.duration(progress.seconds))
    if progress.monitor.best_step not in (None, last_step):
        state = checkpoints.find_weights(run, "best", state, set_aside=True) or state
    names = building.split_names(state.task, "val")
    names += [] if val_only else building.split_names(state.task, "test")
    scored_step, scored = loop.best_scores
    known = scored if scored_step == int(state.step) and not state.task.quick_eval_fn else {}
    scores = {
        name: context.scorer.score(state, name, with_baselines=not val_only, known=known.get(name))
        for name in names
    }
    if logbook := loop.logbook:
        results = report.by_split(scores)
        for split in [split for split in results if split.startswith("test")]:
            logbook.scalars(last_step, split, {**results[split], "checkpoint": int(state.step)})
        summary = {f"{split}/{name}": value for split, row in results.items() for name, value in row.items()}
        logbook.summary(last_step, summary)
        details = {"trained_steps": last_step, "seconds": progress.seconds, "units": state.task.units}
        report.write_results(run, int(state.step), scores, **details)


def _conclude(context: Context, run: RunDir) -> dict[str, Any]:
    def conclude() -> dict[str, Any]:
        report.show_results(run)
        log.info("\nCheckpoints, logs and results are in %s", run)
        return json_files.read_json(run.results)

    return exchange.on_main(context.group, conclude)
