"""Scores a split: every example once, in memory that does not grow, on any number of processes."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from pipeline.core import losses
from pipeline.core.batches import to_device
from pipeline.core.errors import InputError
from pipeline.core.state import TrainState
from pipeline.core.steps import eval_step, evaluate_loss
from pipeline.core.task import Batch, Scores, Task
from pipeline.run.feed import loading
from pipeline.run.processes import signals
from pipeline.run.processes.team import Team

MODEL = "model"
Totals = dict[str, Any]


class ScoringStopped(Exception):
    """A signal arrived before the split was finished."""


def uses_ema(config: ConfigDict) -> bool:
    return bool(config.optim.ema_decay) and config.monitor.weights != "raw"


def score_split(
    state: TrainState,
    name: str,
    config: ConfigDict,
    *,
    with_baselines: bool = False,
    quick: bool = False,
    first_batch_only: bool = False,
) -> dict[str, Scores]:
    """Scores by contender: `MODEL`, "raw" or "ema" if the config asks for both, and the baselines.

    The state must not be sharded. All processes call it, and all get the same result.
    """
    if quick and state.task.quick_eval_fn:
        state = _with_eval_fn(state, state.task.quick_eval_fn)
    team, task = Team.of(state.settings.parallel), state.task
    # A task that brings all of its own scoring pays for a second pass, for the loss, only on request.
    scores_itself = task.eval_fn and task.score_fn and task.summarize_fn
    ema, with_loss = uses_ema(config), not scores_itself or config.monitor.metric == "loss"
    contenders = {MODEL: _scorer(state, ema, with_loss)}
    if config.monitor.both_weights:
        contenders["raw" if ema else "ema"] = _scorer(state, not ema, with_loss)
    for baseline, eval_fn in task.baselines.items() if with_baselines else ():
        contenders[baseline] = _scorer(_with_eval_fn(state, eval_fn), ema, False)

    totals: Totals = {}
    with contextlib.closing(
        loading.evaluation_batches(state, task.splits[name], config, team, _takes_examples(task))
    ) as batches:
        for item in batches:
            own = {who: score(*item) for who, score in contenders.items()} if item else {}
            # Adding in batch order makes the sums the same, to the bit, on any number of processes.
            outcomes = team.gather((own, signals.stop_requested()))
            if any(stop for _, stop in outcomes):
                raise ScoringStopped
            for more, _ in outcomes:
                _add(totals, more)
            if first_batch_only:
                break
    if not totals:
        raise InputError(f"The split {name!r} has no examples.")
    return {who: _summarize(task, totals[who]) for who in contenders}


def _with_eval_fn(state: TrainState, eval_fn: Callable[[Any, Batch], Any]) -> TrainState:
    return state.replace(task=dataclasses.replace(state.task, eval_fn=eval_fn))


def _scorer(state: TrainState, ema: bool, with_loss: bool) -> Callable[[list[Any], Batch], Totals]:
    task = state.task

    def score(examples: list[Any], batch: Batch) -> Totals:
        totals: Totals = {"examples": float(losses.count(task, batch)[losses.EXAMPLES])}
        outputs = None
        if with_loss:
            totals["losses"], outputs = _loss_totals(state, batch, ema)
        if task.score_fn:
            outputs = eval_step(state, batch, ema=ema) if task.eval_fn else outputs
            totals["task"] = _on_host(
                task.score_fn(batch, outputs, **({"examples": examples} if _takes_examples(task) else {})),
                reduce=task.summarize_fn is None,
            )
        return totals

    return score


def _loss_totals(state: TrainState, batch: Batch, ema: bool) -> tuple[Totals, dict[str, Tensor]]:
    """Each value's (sum, count), over all the windows of a recurrent task, and the last window's means."""
    recurrence, carry = state.task.recurrence, None
    totals: Totals = {}
    for index in range(recurrence.windows if recurrence else 1):
        window = recurrence.window_fn(batch, index) if recurrence and recurrence.window_fn else batch
        values, counts = evaluate_loss(state, to_device(window, state.device), ema=ema, carry=carry)
        carry, means = values.carry, losses.shares(values, counts, counts)
        for kind, names in (("terms", values.terms), ("others", values.metrics)):
            for name in names:
                count = float(counts.get(name, counts[losses.EXAMPLES]))
                _add(totals, {kind: {name: np.array([float(means[name]) * count, count])}})
    return totals, means


def _on_host(value: Any, reduce: bool) -> Any:
    if isinstance(value, Mapping):
        return {key: _on_host(item, reduce) for key, item in value.items()}
    if isinstance(value, Tensor):
        value = value.detach().to("cpu", torch.float64 if value.is_floating_point() else torch.int64).numpy()
    if isinstance(value, np.ndarray | np.generic):
        value = value.astype(np.float64 if value.dtype.kind == "f" else np.int64)
    return np.sum(value) if reduce else value


def _add(totals: Totals, more: Mapping[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(value, Mapping):
            _add(totals.setdefault(key, {}), value)
        elif isinstance(value, list):
            totals.setdefault(key, []).extend(value)
        elif np.shape(totals.get(key, value)) != np.shape(value):
            raise InputError(f"score_fn's {key!r} changes shape between batches. Sum it, or return a list.")
        else:
            totals[key] = totals[key] + value if key in totals else value


def _summarize(task: Task, totals: Totals) -> Scores:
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
    numbers = {name: float(value) for name, value in {**metrics, **scores.metrics}.items()}
    return dataclasses.replace(scores, metrics=numbers)


def _takes_examples(task: Task) -> bool:
    wanted = inspect.signature(task.score_fn).parameters.get("examples") if task.score_fn else None
    return wanted is not None and wanted.kind is wanted.KEYWORD_ONLY and wanted.default is wanted.empty
