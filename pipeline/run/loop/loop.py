"""The one training loop."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ml_collections import ConfigDict

from pipeline.compiler import cuda_graph
from pipeline.compiler.jit import Jitted
from pipeline.core.guards import REASONS
from pipeline.core.sharding import evaluating
from pipeline.core.state import TrainState
from pipeline.core.task import Scores
from pipeline.data import order
from pipeline.run.config.building import split_names
from pipeline.run.feed.training import StoredPositions, TrainingBatches
from pipeline.run.logs import console
from pipeline.run.logs.logbook import Logbook
from pipeline.run.loop import hooks, pictures, report, scoring
from pipeline.run.loop.divergence import DivergenceWatch
from pipeline.run.loop.durations import Calendar
from pipeline.run.loop.meters import Arithmetic, Means, MetricBuffer, peak_memory
from pipeline.run.loop.monitor import Monitor, merit_of, monitored_split
from pipeline.run.loop.profiling import StepProfiler
from pipeline.run.loop.scoring import Scorer
from pipeline.run.processes import exchange, signals
from pipeline.run.store.rundir import RunDir
from pipeline.run.store.saving import CheckpointWriter

log = logging.getLogger(__name__)

OnEvaluation = Callable[[int, float], bool | None]
"""(step, monitored value) -> True to end the run there. It runs on rank 0."""


@dataclass
class Progress:
    """The host's part of a checkpoint. The position in indexed data follows from the step."""

    monitor: Monitor = field(default_factory=Monitor)
    since_log: Means = field(default_factory=Means)
    since_epoch: Means = field(default_factory=Means)
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    evaluated_step: int = 0
    stop_reason: str = ""
    log_rows: int = 0
    seconds: float = 0.0

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Progress":
        parts = {"monitor": Monitor, "since_log": Means, "since_epoch": Means, "arithmetic": Arithmetic}
        return cls(**{key: parts[key](**value) if key in parts else value for key, value in values.items()})


@dataclass(frozen=True)
class Plan:
    config: ConfigDict
    run: RunDir
    calendar: Calendar
    total_steps: int

    def next_evaluation(self, step: int) -> float:
        return self.calendar.next_due(step, self.config.train.eval_every, self.config.train.eval_every_epochs)

    def next_checkpoint(self, step: int) -> float:
        return self.calendar.next_due(step, self.config.checkpoint.every, self.config.checkpoint.every_epochs)

    def owes_evaluation(self, step: int, progress: Progress) -> bool:
        due = step >= self.total_steps or (step > 0 and self.next_evaluation(step - 1) == step)
        return due and progress.evaluated_step != step


class Loop:
    """Trains from `state` to the plan's end. Only rank 0 has a logbook."""

    batches: TrainingBatches

    def __init__(
        self,
        plan: Plan,
        scorer: Scorer,
        state: TrainState,
        progress: Progress,
        logbook: Logbook | None,
        writer: CheckpointWriter,
        on_evaluation: OnEvaluation | None,
    ) -> None:
        self.plan, self.config, self.state, self.progress = plan, plan.config, state, progress
        self.scorer, self.on_evaluation, self.group = scorer, on_evaluation, state.settings.parallel
        self.logbook, self.writer = logbook, writer
        self.step = self.saved_step = int(state.step)
        self.merit: float | None = None
        self.metrics = MetricBuffer(progress.since_log, progress.since_epoch)
        now = time.monotonic()
        self.started, self.saved_at = now - progress.seconds, now
        self.rate_step, self.rate_start, self.waited = self.step, now, 0.0
        self.shown_at = -math.inf
        self.best_scores: tuple[int, Mapping[str, dict[str, Scores]]] = (-1, {})
        """A step and its validation scores, which the end of the run need not compute again."""

    def run(self, step_fn: Jitted, positions: StoredPositions) -> TrainState:
        plan, config, guard, feed = self.plan, self.config, self.config.guard, self.scorer.feed
        steps = range(self.step, plan.total_steps)
        watch = DivergenceWatch(plan.run, guard.max_bad_steps, guard.detect_anomaly, callable(config.task))
        profiler = StepProfiler(plan.run.trace, config.log.profile_steps if self.group.is_main else 0, steps)
        self.batches = TrainingBatches(
            self.state, feed, steps, bucketed=step_fn.compiles, positions=positions
        )
        bar = console.ProgressBar(self.step, plan.total_steps, config.log.progress and self.group.is_main)
        with bar, contextlib.closing(self.batches), contextlib.closing(profiler), order.generators_kept():
            if plan.owes_evaluation(self.step, self.progress):
                self.evaluate()
            epoch_ends = plan.calendar.next_due(self.step, 0, 1)
            evaluation_due, checkpoint_due = plan.next_evaluation(self.step), plan.next_checkpoint(self.step)
            while self.step < plan.total_steps and not self.progress.stop_reason:
                profiler.before(self.step)
                self.take_step(step_fn, watch)
                bar.advance(self.step)
                if self.step % config.train.log_every == 0 or self.step == plan.total_steps:
                    bar.report(self.step, self.log_training())
                if self.step == epoch_ends:
                    self.log_epoch()
                    epoch_ends = plan.calendar.next_due(self.step, 0, 1)
                stop, overdue = exchange.any_of(
                    self.group, signals.stop_requested(), self.checkpoint_overdue()
                )
                if stop:
                    self.interrupt()
                if self.step in (evaluation_due, plan.total_steps):
                    self.evaluate()
                    evaluation_due = plan.next_evaluation(self.step)
                if overdue or self.step == checkpoint_due:
                    self.save_once()
                    checkpoint_due = plan.next_checkpoint(self.step)
        self.finish_writing()
        return self.state

    def take_step(self, step_fn: Jitted, watch: DivergenceWatch) -> None:
        start = time.monotonic()
        batch = self.batches.next(self.state)
        self.waited += time.monotonic() - start
        # The step seeds torch itself. This is for a loss that draws from NumPy or `random`, as mixup may.
        order.seed_generators("step", self.scorer.feed.seed, self.step, self.group.rank)
        counting = self.progress.arithmetic.observing(step_fn, self.step + 1)
        with counting if self.config.log.flops else contextlib.nullcontext():
            self.state, metrics = watch.step(step_fn, self.state, batch, self.step)
        self.step, self.merit = self.step + 1, None
        self.metrics.append(metrics)
        self.state = hooks.run_due(self.state, self.step, step_fn, self.plan.run, self.logbook)
        self.writer.raise_if_failed()

    def log_training(self) -> dict[str, float]:
        self.metrics.read()
        now, counters = time.monotonic(), {name: int(count) for name, count in self.state.counters.items()}
        seconds_per_step = (now - self.rate_start) / (self.step - self.rate_step)
        flops = self.progress.arithmetic.mean()
        row = {
            **self.progress.since_log.take(),
            "epoch": float(self.plan.calendar.epochs(self.step)),
            "skipped_steps": counters["skipped"],
            **{f"skipped_{reason}": counters[reason] for reason in REASONS if counters[reason]},
            "examples_per_second": self.config.data.batch_size / seconds_per_step,
            **({} if flops is None else {"flops_per_second": self.group.size * flops / seconds_per_step}),
            "data_wait": self.waited / (now - self.rate_start),
            **peak_memory(self.state.device),
            "eta_seconds": seconds_per_step * (self.plan.total_steps - self.step),
            "total_seconds": now - self.started,
        }
        self.rate_step, self.rate_start, self.waited = self.step, now, 0.0
        if self.logbook:
            self.logbook.scalars(self.step, "train", row)
        return row

    def log_epoch(self) -> None:
        self.metrics.read()
        row = {**self.progress.since_epoch.take(), "epoch": math.floor(self.plan.calendar.epochs(self.step))}
        if self.logbook:
            self.logbook.scalars(self.step, "epoch", row)

    def evaluate(self) -> None:
        """Scores the validation splits, acts on the monitored metric, and saves if the step must be kept."""
        config, task, start = self.config, self.state.task, time.monotonic()
        if config.data.num_workers:
            self.writer.wait()  # Workers must not be forked while its thread holds locks.
        cuda_graph.release_memory()
        names = split_names(task, "val")
        try:
            scores = {name: self.scorer.score(self.state, name, quick=True) for name in names}
        except scoring.ScoringStopped:
            self.interrupt()
        results = report.by_split(scores)
        for split, metrics in results.items():
            shown = [name for name in task.headline or list(metrics)[:4] if name in metrics]
            text = "  ".join(f"{name} {console.number(metrics[name])}" for name in shown)
            log.info("step %d  %s: %s", self.step, split, text)
            if self.logbook:
                self.logbook.scalars(self.step, split, metrics)
        if monitored := monitored_split(config, task):
            self.update_monitor(results[monitored][config.monitor.metric])
        self.progress.evaluated_step = self.step
        ended = self.step >= self.plan.total_steps or self.progress.stop_reason
        if names and task.predict_fn and self.samples_due(bool(ended)):
            with evaluating(self.state) as state:
                self.show_samples(state, task.splits[names[0]])
        if self.progress.monitor.best_step in (None, self.step):
            self.best_scores = self.step, scores
        if ended or self.step in (self.progress.monitor.best_step, self.saved_step):
            self.save()
        self.rate_start += time.monotonic() - start

    def samples_due(self, ended: bool) -> bool:
        """The first and the last evaluation show samples, and those between only now and then."""
        now, minutes = time.monotonic(), self.config.log.pictures_every_minutes
        [due] = exchange.any_of(self.group, ended or now - self.shown_at >= 60 * minutes)
        self.shown_at = now if due else self.shown_at
        return due

    def show_samples(self, state: TrainState, split: Any) -> None:
        task = state.task
        if not (self.logbook and task.predict_fn and (task.draw_fn or task.show_fn)):
            return
        for index, example in enumerate(pictures.spread_examples(split, self.config.log.pictures)):
            record = pictures.predict_one(state, example, index, self.scorer.ema)
            if task.draw_fn:
                picture = task.draw_fn(example, record)
                self.logbook.media(self.step, f"predictions/{index}", picture)
                pictures.save_picture(picture, self.plan.run.pictures, f"val_{index}")
            for name, item in task.show_fn(example, record).items() if task.show_fn else ():
                self.logbook.media(self.step, f"predictions/{index}/{name}", item)

    def update_monitor(self, value: float) -> None:
        config, monitor = self.config, self.progress.monitor
        self.merit, lr_scale = merit_of(value, config.monitor.mode), monitor.lr_scale
        monitor.offer(self.step, self.merit)
        # The extra evaluation at the end does not count, so an extended run equals one that never stopped.
        if self.plan.next_evaluation(self.step - 1) == self.step:
            monitor.count(self.merit, config.optim)
        if monitor.lr_scale != lr_scale:
            self.state = self.state.with_hyperparams(lr_scale=monitor.lr_scale)
            log.info(
                "%s has reached a plateau: the rate is now x%g.", config.monitor.metric, monitor.lr_scale
            )
        if monitor.exhausted(config.monitor.patience):
            self.progress.stop_reason = (
                f"{config.monitor.metric} did not improve in {monitor.stale} evaluations"
            )
        callback = self.on_evaluation
        if callback and exchange.on_main(self.group, lambda: callback(self.step, value)):
            self.progress.stop_reason = "on_evaluation asked to stop"

    def checkpoint_overdue(self) -> bool:
        minutes = self.config.checkpoint.every_minutes
        return bool(minutes) and time.monotonic() - self.saved_at >= 60 * minutes

    def save_once(self) -> None:
        if self.saved_step != self.step:
            self.save()

    def save(self) -> None:
        self.metrics.read()
        if self.logbook:
            self.logbook.flush()
            self.progress.log_rows, self.progress.seconds = self.logbook.rows, time.monotonic() - self.started
        meta = {
            "progress": dataclasses.asdict(self.progress),
            "merit": self.merit,
            "data_position": {"step": self.step, "epoch": float(self.plan.calendar.epochs(self.step))},
            "streams": self.batches.stream_positions(),
        }
        self.writer.save(self.state, meta, self.progress.monitor.best_step)
        self.saved_step, self.saved_at = self.step, time.monotonic()

    def interrupt(self) -> None:
        self.save_once()
        self.finish_writing()
        log.info("Saved step %d.", self.step)
        exchange.on_main(self.group, self.writer.wait_for_mirror)
        raise signals.Interrupted

    def finish_writing(self) -> None:
        """All processes wait, or a launcher would end the writer when the first of them exits."""
        exchange.on_main(self.group, self.writer.wait)
