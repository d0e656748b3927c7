"""purestep: the donating step alone, and in the real loop."""

import itertools
import tempfile

from ml_collections import ConfigDict

import pipeline
from benchmarks.steps.pacing import Pacer
from benchmarks.workloads import Workload
from pipeline.core.parallel import DataParallel
from pipeline.core.state import TrainState
from pipeline.core.task import Batch, Request
from pipeline.run.config import building
from pipeline.run.feed import loading
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.training import training_batches
from pipeline.run.loop import allocator, compiling, solver
from pipeline.run.loop.durations import Calendar
from pipeline.run.loop.loop import Loop
from pipeline.run.processes import launch

_ENDLESS = 10**9


def start(config: ConfigDict, count: int) -> tuple[TrainState, list[Batch]]:
    """A run's first state and batches. They are padded to buckets only if the step is compiled."""
    task, device = building.build_task(config, Request()), launch.choose_device(config.device)
    optimizer = solver.build_optimizer(config, _ENDLESS, Calendar.of(config, task))
    state = solver.first_state(config, task, optimizer, device, DataParallel.current())
    loading.prepare(state)
    return state, list(
        training_batches(state, Feed.of(config), range(count), bucketed=config.compile == "on")
    )


def bare_step(workload: Workload, overrides: dict[str, str], pacer: Pacer) -> None:
    config = workload.config(*overrides.items())
    state, batches = start(config, workload.model.batches)
    pacer.ready()
    step = compiling.donating_step(config.compile == "on")
    with allocator.keeping_freed_memory():  # As in the loop.
        for batch in itertools.cycle(batches):
            pacer.tick()
            state, metrics = step(state, batch)
            pacer.record(metrics["loss"])
            if step.fallback:
                raise RuntimeError(f"The step did not compile: {step.fallback}")


def in_the_loop(workload: Workload, overrides: dict[str, str], pacer: Pacer) -> None:
    """`pipeline.train`, which loads, guards and logs. It never comes to evaluate or save."""
    never = dict.fromkeys(["train.eval_every", "train.eval_every_epochs", "checkpoint.every_minutes"], "0")
    config = workload.config(*{**overrides, **never, "train.steps": str(_ENDLESS)}.items())
    take_step = Loop.take_step
    Loop.take_step = lambda *arguments: pacer.tick() or take_step(*arguments)  # type: ignore[method-assign, assignment, func-returns-value]
    with tempfile.TemporaryDirectory() as folder:
        pacer.ready()
        pipeline.train(config, folder)
