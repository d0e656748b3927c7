"""Whether the loop's step is compiled, and the step itself."""

import contextlib
import logging
import math
import shutil
import time
from typing import Any

import torch
from ml_collections import ConfigDict
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.core.gradients import compute_grads
from pipeline.core.jit import NO_COMPILER, Jitted, jit
from pipeline.core.state import TrainState
from pipeline.core.steps import train_step
from pipeline.core.task import Batch
from pipeline.run import allocator, loading, signals
from pipeline.run.team import Team

log = logging.getLogger(__name__)

STEPS_TO_REPAY_A_GRAPH = 6000
LARGEST_MEAN_RESULT = 2**16
"""In elements. Compiling saves each operation's overhead, which larger operations hardly notice."""
_SAMPLED_BATCHES = 24


def worth_compiling(state: TrainState, config: ConfigDict, steps: int) -> bool:
    """`compile=auto`. It counts, and times nothing, so that one command always decides alike."""
    if state.device.type == "cuda":
        return True
    if steps < STEPS_TO_REPAY_A_GRAPH:
        return False
    shapes = set()
    batches = loading.training_batches(state, config, range(_SAMPLED_BATCHES), bucketed=True)
    with contextlib.closing(batches):
        for batch in batches:
            shapes.add(tuple(getattr(leaf, "shape", ()) for leaf in pytree.tree_leaves(batch)))
    findings = len(shapes), _mean_result(state, batch), _has_compiler()
    graphs, mean_sizes, compilers = zip(*Team.of(state.settings.parallel).gather(findings), strict=True)
    few_graphs = max(graphs) <= min(_SAMPLED_BATCHES // 2, steps // STEPS_TO_REPAY_A_GRAPH)
    pays = few_graphs and max(mean_sizes) <= LARGEST_MEAN_RESULT
    if pays and not all(compilers):
        log.warning("The step runs uncompiled: %s.", NO_COMPILER)
    return pays and all(compilers)


def _mean_result(state: TrainState, batch: Batch) -> float:
    try:
        with _ResultSizes() as sizes:
            compute_grads(state, batch)
    except Exception:  # Such a step could not be traced either. A fault of its own shows in the first step.
        return math.inf
    return sizes.elements / sizes.operations


class _ResultSizes(TorchDispatchMode):
    """Counts the operations that compute something, and the elements of their results."""

    operations = elements = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.operations += 1
            self.elements += sum(leaf.numel() for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf))
        return result


def _has_compiler() -> bool:
    from torch._inductor import config

    return any(name and shutil.which(name) for name in config.cpp.cxx)


def donating_step(compile: bool) -> Jitted:
    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        from pipeline.core import tracing

        start = time.monotonic()
        log.info("Compiling graph %d of the step, for new batch shapes.", step.num_graphs + 1)
        with signals.shielding_children():  # A killed compiler would send this step down another route.
            compiled = tracing.inductor(graph, inputs)
        allocator.release_freed_memory()
        log.info("Compiled in %.0f s.", time.monotonic() - start)
        return compiled

    step = jit(train_step, donate=True, compile=compile, backend=backend)
    return step
