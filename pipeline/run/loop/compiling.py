"""Whether the loop's step is compiled, and the step itself."""

import logging
import shutil
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from ml_collections import ConfigDict

from pipeline.compiler.jit import NO_COMPILER, Jitted, jit
from pipeline.core.state import TrainState
from pipeline.core.steps import one_step, train_step
from pipeline.run.feed.loading import Feed
from pipeline.run.loop import allocator, compile_costs
from pipeline.run.processes import exchange, signals

log = logging.getLogger(__name__)


def decide(
    state: TrainState, config: ConfigDict, feed: Feed, steps: int, record: Mapping[str, Any] | None
) -> tuple[bool, bool | None]:
    """Whether to compile, and the choice of `compile=auto`, which a resumed run takes from its `record`."""
    auto = record["compile_auto"] if record else None
    if auto is None and config.compile == "auto":
        auto = worth_compiling(state, feed, steps)
    wanted = auto if config.compile == "auto" else config.compile == "on"
    return bool(wanted) and not config.guard.detect_anomaly, auto


def worth_compiling(state: TrainState, feed: Feed, steps: int) -> bool:
    """`compile=auto`, decided alike on all processes."""
    if state.device.type == "cuda":
        return True
    if steps < compile_costs.FEWEST_STEPS:
        return False
    group = feed.plan.group
    if steps < max(exchange.gather(group, compile_costs.steps_to_repay(state, feed))):
        return False
    if not all(exchange.gather(group, _has_compiler())):
        log.warning("The step runs uncompiled: %s.", NO_COMPILER)
        return False
    return True


def _has_compiler() -> bool:
    from torch._inductor import config

    return any(name and shutil.which(name) for name in config.cpp.cxx)


def donating_step(
    compile: bool, step_fn: Callable[..., Any] | None = None, cuda_graphs: bool = True
) -> Jitted:
    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        from pipeline.compiler import tracing

        start = time.monotonic()
        log.info("Compiling graph %d of the step, for new batch shapes.", step.num_graphs + 1)
        with signals.shielding_children():  # A killed compiler would send this step down another route.
            compiled = tracing.inductor(graph, inputs)
        allocator.release_freed_memory()
        log.info("Compiled in %.0f s.", time.monotonic() - start)
        return compiled

    step = jit(
        one_step(step_fn or train_step),
        donate=True,
        compile=compile,
        backend=backend,
        cuda_graphs=cuda_graphs,
    )
    return step
