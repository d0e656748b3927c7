"""The scene graph head in JAX and Optax, under jit with donation. It takes our buckets, as jit needs."""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from torch.utils import _pytree as pytree

import pipeline
from benchmarks.peers import workloads
from benchmarks.peers.pacing import Pacer
from benchmarks.peers.workloads import CLIP_NORM, EPS, WEIGHT_DECAY, Workload
from docs.examples.sgg_head_in_jax import predicate_logits


def loss_fn(params: Any, batch: Any, settings: dict[str, Any]) -> Array:
    objects, real = batch["objects"], batch["pairs"].real

    def attend(queries: Array, keys: Array, values: Array) -> Array:
        grids = (rows[objects.row] for rows in (queries, keys, values))
        mixed = jax.nn.dot_product_attention(*grids, mask=objects.filled[:, None, None, :])
        return mixed[objects.example, objects.slot]

    scene = batch["boxes"], batch["labels"], batch["ends"], batch["sizes"].clip(1)
    logits = predicate_logits(params, settings, *scene, attend=attend)
    return (
        optax.softmax_cross_entropy_with_integer_labels(logits, batch["predicates"]) * real
    ).sum() / real.sum()


def run(workload: Workload, pacer: Pacer) -> None:
    config = workload.config(compile=True)
    _, state = workloads.build(config)
    batches = workloads.load_batches(state, config, workload.model.batches, bucketed=True)
    batches = pytree.tree_map(lambda tensor: jnp.asarray(tensor.cpu().numpy()), batches)
    optimizer = optax.chain(
        optax.clip_by_global_norm(CLIP_NORM), optax.adamw(config.optim.lr, eps=EPS, weight_decay=WEIGHT_DECAY)
    )
    settings, params = config.model.to_dict(), jax.tree.map(jnp.array, pipeline.to_jax(state)["params"])

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, moments: Any, batch: Any) -> tuple[Any, Any, Array]:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch, settings)
        updates, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    pacer.wait_for_device = lambda: jax.block_until_ready(params)
    pacer.ready()
    moments = optimizer.init(params)
    for batch in itertools.cycle(batches):
        pacer.tick()
        params, moments, loss = step(params, moments, batch)
        pacer.record(loss)
