"""Scores a split: every example once, in memory that does not grow, on any number of processes."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from pipeline.core import losses
from pipeline.core.batches import map_tensors, to_device
from pipeline.core.errors import InputError
from pipeline.core.sharding import evaluating
from pipeline.core.state import TrainState
from pipeline.core.steps import eval_step, evaluate_loss
from pipeline.core.task import Batch, Scores, Task
from pipeline.data import order
from pipeline.run.feed import loading
from pipeline.run.feed.evaluation import EvalBatch, evaluation_batches
from pipeline.run.feed.loading import Feed
from pipeline.run.loop.metric_objects import MetricObjects
from pipeline.run.processes import exchange, signals

MODEL = "model"
Totals = dict[str, Any]


class ScoringStopped(Exception):
    """A signal arrived before the split was finished."""


@dataclass(frozen=True)
class Scorer:
    feed: Feed
    ema: bool = False
    """Whether the model is scored with its averaged weights."""
    both_weights: bool = False
    needs_loss: bool = False

    @classmethod
    def of(cls, config: ConfigDict, feed: Feed) -> "Scorer":
        ema = bool(config.optim.ema_decay) and config.monitor.weights != "raw"
        return cls(feed, ema, config.monitor.both_weights, config.monitor.metric == "loss")

    def score(
        self,
        state: TrainState,
        name: str,
        *,
        with_baselines: bool = False,
        quick: bool = False,
        first_batch_only: bool = False,
        known: Mapping[str, Scores] | None = None,
    ) -> dict[str, Scores]:
        """A split's scores by contender: `MODEL`, "raw" or "ema" with `both_weights`, and the baselines.

        All processes call it, and all get the same result. The contenders in `known` are not scored again.
        """
        with evaluating(state) as readable:
            contenders = self._contenders(readable, with_baselines, quick)
            scores = dict(known or {})
            if missing := {who: how for who, how in contenders.items() if who not in scores}:
                scores |= self._score(readable, name, missing, first_batch_only)
            return scores

    def _score(
        self,
        state: TrainState,
        name: str,
        contenders: dict[str, tuple[TrainState, bool, bool]],
        first_batch_only: bool,
    ) -> dict[str, Scores]:
        task = state.task
        objects = {who: MetricObjects(task.metrics, state.device) for who in contenders}
        totals: Totals = {}
        with_examples = loading.asks_for(task.score_fn, "examples")
        batches = evaluation_batches(state, task.splits[name], self.feed, with_examples)
        with contextlib.closing(batches), order.generators_kept():
            for item in batches:
                own = {who: _score_batch(item, *how) for who, how in contenders.items()} if item else {}
                # Adding in batch order makes the sums the same, to the bit, on any number of processes.
                outcomes = exchange.gather(self.feed.plan.group, (own, signals.stop_requested()))
                if any(stop for _, stop in outcomes):
                    raise ScoringStopped
                for scored, _ in outcomes:
                    for who, (more, metric_inputs) in scored.items():
                        add(totals, {who: more})
                        objects[who].update(metric_inputs)
                if first_batch_only:
                    break
        if not totals:
            raise InputError(f"The split {name!r} has no examples.")
        return {who: _summarize(task, totals[who], objects[who].compute()) for who in contenders}

    def _contenders(
        self, state: TrainState, with_baselines: bool, quick: bool
    ) -> dict[str, tuple[TrainState, bool, bool]]:
        """For each, its state, whether it uses the averages, and whether its loss is computed."""
        if quick and state.task.quick_eval_fn:
            state = _with_eval_fn(state, state.task.quick_eval_fn)
        task = state.task
        # A task that brings all of its own scoring pays for a second pass, for the loss, only on request.
        with_loss = self.needs_loss or not (task.eval_fn and task.score_fn and task.summarize_fn)
        contenders = {MODEL: (state, self.ema, with_loss)}
        if self.both_weights:
            contenders["raw" if self.ema else "ema"] = state, not self.ema, with_loss
        for baseline, eval_fn in task.baselines.items() if with_baselines else ():
            contenders[baseline] = _with_eval_fn(state, eval_fn), self.ema, False
        return contenders


def _with_eval_fn(state: TrainState, eval_fn: Callable[[Any, Batch], Any]) -> TrainState:
    return state.replace(task=dataclasses.replace(state.task, eval_fn=eval_fn))


def _score_batch(item: EvalBatch, state: TrainState, ema: bool, with_loss: bool) -> tuple[Totals, Any]:
    """The batch's totals, and its inputs for the task's metric objects."""
    task, batch = state.task, item.batch
    order.seed_generators("scoring", item.number)
    totals: Totals = {"examples": float(losses.count(task, batch)[losses.EXAMPLES])}
    outputs = metric_inputs = None
    if with_loss:
        totals["losses"], outputs = _loss_totals(state, batch, item.number, ema)
    if task.eval_fn and (task.score_fn or task.metrics):
        outputs = eval_step(state, batch, ema=ema, index=item.number)
    if task.score_fn:
        scored = task.score_fn(batch, outputs, **({"examples": item.examples} if item.examples else {}))
        totals["task"] = on_host(scored, reduce=task.summarize_fn is None)
    if task.metrics:
        metric_inputs = task.metric_inputs_fn(batch, outputs) if task.metric_inputs_fn else outputs
        if state.settings.parallel.size > 1:
            metric_inputs = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), metric_inputs)
    return totals, metric_inputs


def _loss_totals(state: TrainState, batch: Batch, number: int, ema: bool) -> tuple[Totals, dict[str, Tensor]]:
    """Each value's (sum, count), over all the windows of a recurrent task, and the last window's means."""
    recurrence, carry = state.task.recurrence, None
    totals: Totals = {}
    windows = recurrence.windows if recurrence else 1
    for index in range(windows):
        window = recurrence.window_fn(batch, index) if recurrence and recurrence.window_fn else batch
        values, counts = evaluate_loss(
            state, to_device(window, state.device), ema=ema, carry=carry, index=number * windows + index
        )
        carry, means = values.carry, losses.shares(values, counts, counts)
        for kind, names in (("terms", values.terms), ("others", values.metrics)):
            for name in names:
                count = float(counts.get(name, counts[losses.EXAMPLES]))
                add(totals, {kind: {name: np.array([float(means[name]) * count, count])}})
    return totals, means


def on_host(value: Any, reduce: bool) -> Any:
    if isinstance(value, Mapping):
        return {key: on_host(item, reduce) for key, item in value.items()}
    if isinstance(value, Tensor):
        value = value.detach().to("cpu", torch.float64 if value.is_floating_point() else torch.int64).numpy()
    if isinstance(value, np.ndarray | np.generic):
        value = value.astype(np.float64 if value.dtype.kind == "f" else np.int64)
    return np.sum(value) if reduce else value


def add(totals: Totals, more: Mapping[str, Any]) -> None:
    """Adds a batch's totals: numbers and arrays are summed, and lists are joined."""
    for key, value in more.items():
        if isinstance(value, Mapping):
            add(totals.setdefault(key, {}), value)
        elif isinstance(value, list):
            totals.setdefault(key, []).extend(value)
        elif np.shape(totals.get(key, value)) != np.shape(value):
            raise InputError(f"score_fn's {key!r} changes shape between batches. Sum it, or return a list.")
        else:
            totals[key] = totals[key] + value if key in totals else value


def _summarize(task: Task, totals: Totals, computed: Mapping[str, float]) -> Scores:
    metrics: dict[str, float] = {}
    if "losses" in totals:
        terms, others = (
            {name: total / (count or 1) for name, (total, count) in totals["losses"].get(kind, {}).items()}
            for kind in ("terms", "others")
        )
        metrics = {"loss": sum(terms.values()), **terms, **others}
    summary: Scores | Mapping[str, float] = {}
    if task.summarize_fn and "task" in totals:
        summary = task.summarize_fn(totals["task"])
    elif "task" in totals:
        summary = {name: total / totals["examples"] for name, total in totals["task"].items()}
    scores = summary if isinstance(summary, Scores) else Scores(summary)
    numbers = {name: float(value) for name, value in {**metrics, **computed, **scores.metrics}.items()}
    return dataclasses.replace(scores, metrics=numbers)
