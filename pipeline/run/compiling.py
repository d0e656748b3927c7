"""Whether the loop's step is compiled, and the step itself."""

import contextlib
import logging
import time
from typing import Any

import torch
from ml_collections import ConfigDict
from torch.utils import _pytree as pytree

from pipeline.core.jit import Jitted, jit
from pipeline.core.state import TrainState
from pipeline.core.steps import train_step
from pipeline.run import allocator, loading, signals
from pipeline.run.team import Team

log = logging.getLogger(__name__)

STEPS_TO_REPAY_A_GRAPH = 3000
_SAMPLED_BATCHES = 24


def worth_compiling(state: TrainState, config: ConfigDict, steps: int) -> bool:
    """`compile=auto`. It counts steps and shapes, and times nothing, so one command always decides alike."""
    if state.device.type == "cuda":
        return True
    if steps < STEPS_TO_REPAY_A_GRAPH:
        return False
    batches = loading.training_batches(state, config, range(_SAMPLED_BATCHES), bucketed=True)
    with contextlib.closing(batches):
        shapes = {
            tuple(getattr(leaf, "shape", ()) for leaf in pytree.tree_leaves(batch)) for batch in batches
        }
    graphs = max(Team.of(state.settings.parallel).gather(len(shapes)))
    return graphs <= _SAMPLED_BATCHES // 2 and steps >= STEPS_TO_REPAY_A_GRAPH * graphs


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
