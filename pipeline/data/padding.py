"""Padding batches to a few shapes, so that a compiled step needs few graphs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.core.batch_plan import BatchPlan
from pipeline.core.parallel import DataParallel

_GROWTH = 1.5
_SIMULATED_BATCHES = 20_000
_CANDIDATE_CUTS = 200
_USUAL_SHARE = 0.98


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_to(tensor: Tensor, shape: Sequence[int], value: float = 0) -> Tensor:
    """Pads the end of the leading axes up to `shape`; further axes are left alone."""
    full = (*shape, *tensor.shape[len(shape) :])
    if tensor.shape == full:
        return tensor
    padded = tensor.new_full(full, value)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def pad_alike(batches: Sequence[Any]) -> list[Any]:
    """Zero-pads each tensor to the largest shape that it has in any batch. It fits `Task.align_fn`."""
    flat = [pytree.tree_flatten(batch) for batch in batches]
    columns = []
    for leaves in zip(*(leaves for leaves, _ in flat), strict=True):
        if isinstance(leaves[0], Tensor):
            shape = [max(sizes) for sizes in zip(*(leaf.shape for leaf in leaves), strict=True)]
            leaves = tuple(pad_to(leaf, shape) for leaf in leaves)
        columns.append(leaves)
    return [
        pytree.tree_unflatten([leaves[i] for leaves in columns], spec) for i, (_, spec) in enumerate(flat)
    ]


def batch_plan(config: Any, group: DataParallel | None = None) -> BatchPlan:
    """The plan that a config gives on these processes; by default, on one."""
    accum_steps, may_compile = config.train.accum_steps, config.compile != "off"
    return BatchPlan(config.data.batch_size, accum_steps, group or DataParallel(), may_compile)


@dataclass(frozen=True)
class Buckets:
    """A ladder of shapes, each at least as large as the one before on every axis.

    So `pad_alike` on batches padded to the ladder gives a shape on the ladder.
    """

    shapes: tuple[tuple[int, ...], ...]

    def fit(self, *sizes: int) -> tuple[int, ...]:
        """The smallest shape that holds `sizes`. Past its top, the ladder goes on in steps of 1.5."""
        for shape in self.shapes:
            if all(size <= room for size, room in zip(sizes, shape, strict=True)):
                return shape
        return Buckets((tuple(math.ceil(room * _GROWTH) for room in self.shapes[-1]),)).fit(*sizes)


def choose_buckets(sizes: np.ndarray, count: int, multiple: int = 8) -> Buckets:
    """At most `count` shapes that hold all of `sizes` [batches, axes] and waste least on the last axis."""
    ordered = sizes[np.argsort(sizes[:, -1], kind="stable")]
    ends = np.unique(np.linspace(0, len(ordered), _CANDIDATE_CUTS + 1).astype(int))
    room = np.r_[0, ordered[ends[1:] - 1, -1]]
    # cost[i, j]: the padded size of the batches from cut i to cut j, if they share a bucket.
    spans = ends[None, :] - ends[:, None]
    cost = np.where(spans >= 0, spans * room[None, :], np.inf)
    best, choices = cost[0], []
    for _ in range(count - 1):
        totals = best[:, None] + cost
        choices.append(totals.argmin(0))
        best = totals.min(0)
    cuts = [len(ends) - 1]
    for choice in reversed(choices):
        cuts.append(choice[cuts[-1]])
    # In the lower buckets, the few batches that are very large on another axis move up instead.
    lower = [
        [*np.quantile(ordered[: ends[cut], :-1], _USUAL_SHARE, axis=0, method="higher"), room[cut]]
        for cut in reversed(cuts)
        if 0 < cut < len(ends) - 1
    ]
    largest = np.maximum.accumulate(np.array([*lower, ordered.max(0)]))
    return Buckets(tuple(sorted({tuple(round_up(max(1, int(n)), multiple) for n in row) for row in largest})))


def packed_buckets(sizes: np.ndarray, batch_size: int, count: int, multiple: int = 8) -> Buckets:
    """Buckets for the totals of random batches of examples of `sizes` [examples, axes], laid end to end."""
    generator = torch.Generator().manual_seed(0)
    totals = np.zeros((_SIMULATED_BATCHES, sizes.shape[1]), np.int64)
    for _ in range(batch_size):
        totals += sizes[torch.randint(len(sizes), (_SIMULATED_BATCHES,), generator=generator).numpy()]
    return choose_buckets(totals, count, multiple)
