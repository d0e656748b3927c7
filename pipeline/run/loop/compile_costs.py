"""Estimates whether compiling a step pays on a CPU. It times nothing, so one command always decides alike.

The constants are fitted to the seven models of docs/performance.md.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.core.gradients import compute_grads
from pipeline.core.state import TrainState
from pipeline.core.task import Batch
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.training import training_batches

# All in seconds.
_SAVED_PER_OPERATION = 18e-6
_LOST_PER_PADDED_ELEMENT = 1.5e-9
_LOST_PER_CONVOLUTION_FLOP = 2e-12
_COMPILING_PER_GRAPH, _COMPILING_PER_OPERATION = 25.0, 0.025

FEWEST_STEPS = _COMPILING_PER_OPERATION / _SAVED_PER_OPERATION
"""No model repays its compilation sooner."""
_BATCHES_FOR_SHAPES, _BATCHES_FOR_WORK = 24, 8


def steps_to_repay(state: TrainState, feed: Feed) -> float:
    """The length of run from which compiling is the faster route. Infinite if it never is."""
    with _batches(state, feed, _BATCHES_FOR_SHAPES, bucketed=True) as batches:
        graphs = len({tuple(getattr(leaf, "shape", ()) for leaf in pytree.tree_leaves(b)) for b in batches})
    plain, padded = (_work(state, feed, bucketed) for bucketed in (False, True))
    if not (plain and padded) or graphs > _BATCHES_FOR_SHAPES // 2:
        return math.inf
    saved = (
        _SAVED_PER_OPERATION * padded.operations
        - _LOST_PER_PADDED_ELEMENT * (padded.elements - plain.elements)
        - _LOST_PER_CONVOLUTION_FLOP * padded.convolution_flops
    ) / _BATCHES_FOR_WORK
    per_graph = _COMPILING_PER_GRAPH + _COMPILING_PER_OPERATION * padded.operations / _BATCHES_FOR_WORK
    return graphs * per_graph / saved if saved > 0 else math.inf


class _Work(TorchDispatchMode):
    """Counts the operations that compute something, their results' elements, and convolutions' arithmetic."""

    operations = elements = convolution_flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.operations += 1
            self.elements += sum(leaf.numel() for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf))
        if func is torch.ops.aten.convolution.default:  # The backward pass does twice as much again.
            self.convolution_flops += 3 * 2 * result.numel() * math.prod(args[1].shape[1:])
        return result


def _work(state: TrainState, feed: Feed, bucketed: bool) -> _Work | None:
    work = _Work()
    with _batches(state, feed, _BATCHES_FOR_WORK, bucketed) as batches:
        for batch in batches:
            try:
                with work:
                    (state.task.step_fn or compute_grads)(state, batch)
            except Exception:  # It could not be traced either. A fault of its own shows in the first step.
                return None
    return work


def _batches(
    state: TrainState, feed: Feed, count: int, bucketed: bool
) -> contextlib.AbstractContextManager[Iterator[Batch]]:
    return contextlib.closing(training_batches(state, feed, range(count), bucketed=bucketed))
