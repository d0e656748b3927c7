"""Turns what `loss_fn` returns into each micro-batch's share of the whole update's loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.core import parallel
from pipeline.core.batches import leading_size
from pipeline.core.errors import InputError, listed
from pipeline.core.task import Batch, Loss, Task

EXAMPLES = "examples"
EMPTY = "empty examples"
STEP_METRICS = frozenset({"loss", "grad_norm", "lr", "weight_decay", "skipped", "loss_scale"})

Counts = Mapping[str, Tensor | int]


@dataclass(frozen=True)
class Values:
    """A checked `Loss`: named scalars of at least float32."""

    terms: dict[str, Tensor]
    metrics: dict[str, Tensor]
    carry: Any


def read_loss(output: Any) -> Values:
    if isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], Mapping):
        output = Loss(*output)
    loss = output if isinstance(output, Loss) else Loss(output)
    terms = dict(loss.terms) if isinstance(loss.terms, Mapping) else {"loss": loss.terms}
    if not terms:
        raise InputError("loss_fn returned no terms.")
    if "loss" in terms and len(terms) > 1:
        raise InputError(
            f"loss_fn returned {listed(terms)}. A dict's terms are added up, so none may be named 'loss'. "
            "For values that are only logged, return pipeline.Loss(loss, metrics={...})."
        )
    taken = (loss.metrics.keys() & (STEP_METRICS | terms.keys())) | (terms.keys() & STEP_METRICS - {"loss"})
    if taken:
        raise InputError(f"loss_fn uses the name {listed(sorted(taken))}, which is taken. Choose another.")
    return Values(_scalars(terms), _scalars(loss.metrics), loss.carry)


def count(task: Task, batch: Batch, with_empty: bool = False) -> Counts:
    """One micro-batch's examples, and the count of each summed term."""
    counted = task.count_fn(batch) if task.count_fn else {}
    counts: dict[str, Tensor | int] = {**counted} if isinstance(counted, Mapping) else {"loss": counted}
    if EXAMPLES not in counts:
        counts[EXAMPLES] = leading_size(batch)
    if with_empty and task.empty_fn:
        counts[EMPTY] = task.empty_fn(batch).sum()
    return counts


def total_counts(parts: Sequence[Counts], processes: int, device: torch.device) -> Counts:
    """The counts of the whole update: over its micro-batches and over all processes."""
    totals = {name: sum((part[name] for part in parts[1:]), first) for name, first in parts[0].items()}
    if processes == 1:
        return totals
    local = [
        total.double()
        if isinstance(total, Tensor)
        else torch.full((), total, dtype=torch.float64, device=device)
        for total in totals.values()
    ]
    return dict(zip(totals, parallel.sum_one(torch.stack(local)).unbind(), strict=True))


def shares(values: Values, counts: Counts, totals: Counts, *, strict: bool = True) -> dict[str, Tensor]:
    """This micro-batch's part of "loss", of each term and of each metric; the parts add up to the means.

    With `strict`, each count must belong to a term or a metric.
    """
    named = {**values.terms, **values.metrics}
    if strict and (unknown := counts.keys() - named.keys() - {EXAMPLES, EMPTY}):
        raise InputError(f"count_fn counts {listed(sorted(unknown))}, but loss_fn returns {listed(named)}.")
    parts = {}
    for name, value in named.items():
        if name in counts:
            parts[name] = _divide(value, totals[name])
        elif counts[EXAMPLES] is totals[EXAMPLES]:
            parts[name] = value
        else:
            parts[name] = _divide(value * counts[EXAMPLES], totals[EXAMPLES])
    first, *others = (parts[name] for name in values.terms)
    return {"loss": sum(others, first), **parts}


def _divide(total: Tensor, number: Tensor | int) -> Tensor:
    """Division in which a count of 0 gives 0, since the sum is then 0 too."""
    if isinstance(number, Tensor):
        return total / (number + (number == 0)).to(total.dtype)
    return total / (number or 1)


def _scalars(values: Mapping[str, Any]) -> dict[str, Tensor]:
    for name, value in values.items():
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"loss_fn must give {name!r} as a scalar tensor, not {found}.")
    return {
        name: (value.reshape(()) if value.ndim else value).to(torch.promote_types(value.dtype, torch.float32))
        for name, value in values.items()
    }
