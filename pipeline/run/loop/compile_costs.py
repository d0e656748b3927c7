"""Estimates whether compiling a step pays on a CPU.

It times nothing, so one command always decides alike, and gives the same bits. Both what compiling costs and
what it saves are mostly Python's time for each operation, so their ratio changes little between machines.
What it saves and loses was fitted to the shipped tasks.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pipeline.compiler import flops
from pipeline.compiler.jit import roots_of
from pipeline.compiler.python_state import PythonState
from pipeline.core.gradients import compute_grads
from pipeline.core.state import TrainState
from pipeline.core.task import Batch
from pipeline.data import order
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.training import training_batches
from pipeline.run.processes import exchange

# All in seconds.
_SAVED_PER_OPERATION = 18e-6
_LOST_PER_PADDED_ELEMENT = 1.5e-9
_LOST_PER_CONVOLUTION_FLOP = 2e-12
_COMPILING_PER_RUN, _COMPILING_PER_GRAPH, _COMPILING_PER_OPERATION = 5.0, 4.0, 0.025

FEWEST_STEPS = _COMPILING_PER_OPERATION / _SAVED_PER_OPERATION
"""No model repays its compilation sooner."""
_BATCHES_FOR_SHAPES, _BATCHES_FOR_WORK = 24, 8


def steps_to_repay(state: TrainState, feed: Feed) -> float:
    """The length of run from which compiling is the faster route. Infinite if it never is."""
    with contextlib.closing(
        training_batches(state, feed, range(_BATCHES_FOR_SHAPES), bucketed=True)
    ) as batches:
        graphs = len({tuple(getattr(leaf, "shape", ()) for leaf in pytree.tree_leaves(b)) for b in batches})
    graphs = max(exchange.gather(feed.plan.group, graphs))  # All processes must try the step, or none.
    if graphs > _BATCHES_FOR_SHAPES // 2:
        return math.inf
    count = _BATCHES_FOR_WORK if state.task.bucket_fn else 1
    padded = _work(state, feed, count, bucketed=True)
    plain = padded and (_work(state, feed, count, bucketed=False) if state.task.bucket_fn else padded)
    if not (plain and padded):
        return math.inf
    saved = (
        _SAVED_PER_OPERATION * padded.operations
        - _LOST_PER_PADDED_ELEMENT * (padded.elements - plain.elements)
        - _LOST_PER_CONVOLUTION_FLOP * padded.convolution_flops
    ) / count
    per_graph = _COMPILING_PER_GRAPH + _COMPILING_PER_OPERATION * padded.operations / count
    return (_COMPILING_PER_RUN + graphs * per_graph) / saved if saved > 0 else math.inf


class _Work(flops.Counter):
    """Counts the operations that compute something, their results' elements, and convolutions' arithmetic."""

    operations = elements = convolution_flops = 0

    def note(self, func: Any, args: Sequence[Any], result: Any) -> None:
        if not getattr(func, "is_view", False):
            self.operations += 1
            self.elements += sum(leaf.numel() for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf))
        if "convolution" in func.__name__:
            self.convolution_flops += flops.of_call(func, args, result)


def _work(state: TrainState, feed: Feed, count: int, bucketed: bool) -> _Work | None:
    work = _Work()
    with contextlib.closing(training_batches(state, feed, range(count), bucketed=bucketed)) as batches:
        return work if all(_try_step(state, batch, work) for batch in batches) else None


def _try_step(state: TrainState, batch: Batch, work: _Work) -> bool:
    """Runs the step and leaves no trace, not even in a counter or an iterator that the model keeps."""
    step = state.task.step_fn or compute_grads
    try:
        with PythonState(roots_of(step, state)).restored_afterwards(), order.generators_kept(), work:
            step(state, batch)
    except Exception:  # It could not be traced either. A fault of its own shows in the first step.
        return False
    return True
