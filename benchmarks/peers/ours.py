"""purestep: the donating step alone, and the real loop."""

import dataclasses
import importlib
import itertools
import tempfile
from typing import Any

from ml_collections import ConfigDict

import pipeline
from benchmarks.peers import workloads
from benchmarks.peers.pacing import Pacer
from benchmarks.peers.workloads import Workload
from pipeline.compiler.jit import Jitted
from pipeline.core.parallel import DataParallel
from pipeline.core.state import TrainState
from pipeline.run.config import building
from pipeline.run.loop import allocator, compiling, solver
from pipeline.run.loop.durations import Calendar


def start(workload: Workload, config: ConfigDict, encoder: TrainState) -> tuple[TrainState, Jitted]:
    """The first state and the step, as the loop makes them. `encoder` is from `workloads.build`."""
    optimizer = solver.build_optimizer(config, workload.steps, Calendar.of(config, encoder.task))
    state = solver.first_state(config, encoder.task, optimizer, encoder.device, DataParallel.current())
    return state, compiling.donating_step(config.compile == "on")


def bare_step(workload: Workload, compile: bool, pacer: Pacer, *, repeats: bool = True) -> None:
    """Every round takes the same batches, or without `repeats` those of the whole loop's round."""
    config = workload.config(compile)
    _, encoder = workloads.build(config)
    count = workload.model.batches if repeats else workload.steps
    batches = workloads.load_batches(encoder, config, count, bucketed=compile)
    pacer.ready()
    state, step = start(workload, config, encoder)
    with allocator.keeping_freed_memory():  # As in the loop.
        for batch in itertools.cycle(batches):
            pacer.tick()
            state, metrics = step(state, batch)
            pacer.record(metrics["loss"])
            if step.fallback:
                raise RuntimeError(f"The step did not compile: {step.fallback}")


def whole_loop(workload: Workload, compile: bool, pacer: Pacer) -> None:
    """`pipeline.train`, with its logs and one checkpoint, and no validation."""
    importlib.import_module("orbax.checkpoint")  # Or the first checkpoint would pay for that.
    config = workload.config(compile)
    task = building.build_task(config, pipeline.Request())
    config.task = lambda _: _paced(task, pacer)
    _train_only(config, workload)
    with tempfile.TemporaryDirectory() as folder:
        pacer.ready()
        pipeline.train(config, folder)


def _train_only(config: ConfigDict, workload: Workload) -> None:
    config.data.val = "none"
    config.monitor.update(metric="none", patience=0)
    config.train.update(steps=workload.steps + 1, eval_every=0, eval_every_epochs=0.0)
    config.checkpoint.update(every=workload.steps // 2 + 1, every_epochs=0.0)


def _paced(task: pipeline.Task, pacer: Pacer) -> pipeline.Task:
    """The task, with a tick in the last of its functions that the loop calls for a batch."""
    recurrence, encode_fn = task.recurrence, task.encode_fn

    def window(batch: Any, index: int) -> Any:
        pacer.tick()
        return recurrence.window_fn(batch, index) if recurrence and recurrence.window_fn else batch

    def encode(model: Any, batch: Any) -> Any:
        pacer.tick()
        return encode_fn(model, batch) if encode_fn else batch

    if recurrence:
        return dataclasses.replace(task, recurrence=dataclasses.replace(recurrence, window_fn=window))
    return dataclasses.replace(task, encode_fn=encode)
