"""Whether the loop's step is compiled, and the step itself."""

import logging
import shutil
import time
from typing import Any

import torch
from ml_collections import ConfigDict

from pipeline.compiler.jit import NO_COMPILER, Jitted, jit
from pipeline.core.state import TrainState
from pipeline.core.steps import train_step
from pipeline.run.loop import allocator, compile_costs
from pipeline.run.processes import signals
from pipeline.run.processes.team import Team

log = logging.getLogger(__name__)


def worth_compiling(state: TrainState, config: ConfigDict, steps: int) -> bool:
    """`compile=auto`, decided alike on all processes."""
    if state.device.type == "cuda":
        return True
    if steps < compile_costs.FEWEST_STEPS:
        return False
    team = Team.of(state.settings.parallel)
    if steps < max(team.gather(compile_costs.steps_to_repay(state, config))):
        return False
    if not all(team.gather(_has_compiler())):
        log.warning("The step runs uncompiled: %s.", NO_COMPILER)
        return False
    return True


def _has_compiler() -> bool:
    from torch._inductor import config

    return any(name and shutil.which(name) for name in config.cpp.cxx)


def donating_step(compile: bool) -> Jitted:
    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        from pipeline.compiler import tracing

        start = time.monotonic()
        log.info("Compiling graph %d of the step, for new batch shapes.", step.num_graphs + 1)
        with signals.shielding_children():  # A killed compiler would send this step down another route.
            compiled = tracing.inductor(graph, inputs)
        allocator.release_freed_memory()
        log.info("Compiled in %.0f s.", time.monotonic() - start)
        return compiled

    step = jit(train_step, donate=True, compile=compile, backend=backend)
    return step
