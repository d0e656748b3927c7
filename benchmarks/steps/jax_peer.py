"""Our own step lowered to JAX, under `jax.jit` with donation. It takes our buckets, as jit needs."""

import itertools

import jax

import pipeline
from benchmarks.steps import ours
from benchmarks.steps.pacing import Pacer
from benchmarks.workloads import Workload
from pipeline.run.loop import allocator


def run(workload: Workload, pacer: Pacer) -> None:
    state, batches = ours.start(workload.config(("compile", "on")), workload.model.batches)
    tree, batches = jax.device_put(pipeline.to_jax(state), jax.devices()[0]), pipeline.to_jax(batches)
    pacer.wait_for_device = lambda: jax.block_until_ready(tree["step"])
    pacer.ready()
    step = jax.jit(pipeline.as_jax_step(state), donate_argnums=0)
    with allocator.keeping_freed_memory():
        for batch in itertools.cycle(batches):
            pacer.tick()
            tree, metrics = step(tree, batch)
            pacer.record(metrics["loss"])
