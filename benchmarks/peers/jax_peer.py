"""Our own step lowered to JAX, under `jax.jit` with donation. It takes our buckets, as jit needs."""

import itertools

import jax

import pipeline
from benchmarks.peers import ours, workloads
from benchmarks.peers.pacing import Pacer
from benchmarks.peers.workloads import Workload


def run(workload: Workload, pacer: Pacer) -> None:
    config = workload.config(compile=True)
    _, encoder = workloads.build(config)
    batches = pipeline.to_jax(workloads.load_batches(encoder, config, workload.model.batches, bucketed=True))
    state, _ = ours.start(workload, config, encoder)
    tree = jax.device_put(pipeline.to_jax(state), jax.devices()[0])
    pacer.wait_for_device = lambda: jax.block_until_ready(tree["step"])
    pacer.ready()
    step = jax.jit(pipeline.as_jax_step(state), donate_argnums=0)
    for batch in itertools.cycle(batches):
        pacer.tick()
        tree, metrics = step(tree, batch)
        pacer.record(metrics["loss"])
