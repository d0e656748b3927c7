"""The scene graph head written by hand in JAX and Optax, for the models `narrow` and `wide` only."""

import itertools
from collections.abc import Callable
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

Params = dict[str, Any]
Attend = Callable[[Array, Array, Array], Array]
"""Queries, keys and values [objects, heads, width] -> their mixture."""


def linear(layer: Params, x: Array) -> Array:
    return x @ layer["weight"].T + layer.get("bias", 0)  # Checkpoints keep torch's axis order.


def mlp(layers: Params, x: Array) -> Array:
    for index in sorted(layers, key=int):
        x = jax.nn.relu(linear(layers[index], x))
    return x


def pair_linear(layer: Params, subjects: Array, objects: Array, pairs: Array) -> Array:
    return linear(layer["subject"], subjects)[pairs[:, 0]] + linear(layer["object"], objects)[pairs[:, 1]]


def layer_norm(layer: Params, x: Array) -> Array:
    return jax.nn.standardize(x, epsilon=1e-5) * layer["weight"] + layer["bias"]


def encoder(layers: Params, x: Array, settings: dict[str, Any], attend: Attend) -> Array:
    def attention(layer: Params, x: Array) -> Array:
        q, k, v = linear(layer["query_key_value"], x).reshape(len(x), 3, settings["heads"], -1).swapaxes(0, 1)
        return linear(layer["output"], attend(q, k, v).reshape(x.shape))

    def feed_forward(layer: Params, x: Array) -> Array:
        return linear(layer["2"], jax.nn.relu(linear(layer["0"], x)))

    for index in sorted(layers.get("attention", ()), key=int):
        for name, fn in (("attention", attention), ("feed_forward", feed_forward)):
            inner, norm = layers[name][index]["inner"], layers[name][index]["norm"]
            x = (
                x + fn(inner, layer_norm(norm, x))
                if settings["pre_norm"]
                else layer_norm(norm, x + fn(inner, x))
            )
    return layer_norm(layers["norm"], x) if settings["pre_norm"] else x


def box_features(start: Array, stop: Array) -> Array:
    sides = stop - start
    return jnp.hstack([sides, (start + stop) / 2, start, stop, sides.prod(1, keepdims=True)])


def pair_features(start: Array, stop: Array, long_side: Array) -> Array:
    """From corners [pairs, subject or object, x or y] in pixels."""
    sides, origin = stop - start, start.min(1)
    extent, areas = stop.max(1) - origin, sides.prod(2)
    shared = (sides.sum(1) - extent).clip(0).prod(1, keepdims=True)
    offset = (start + stop)[:, 0] / 2 - (start + stop)[:, 1] / 2
    return jnp.hstack(
        [
            *(2 * (corner[:, role] - origin) / extent - 1 for role in (0, 1) for corner in (start, stop)),
            jnp.log(sides[:, 0] / sides[:, 1]),
            jnp.log(8 * sides / long_side).reshape(-1, 4),
            jnp.arcsinh(offset / jnp.sqrt(sides.prod(1))),
            shared / areas,
            shared / (areas.sum(1, keepdims=True) - shared),
        ]
    )


def predicate_logits(
    params: Params,
    settings: dict[str, Any],
    boxes: Array,
    labels: Array,
    pairs: Array,
    size: Array,
    appearance: tuple[Array, Array] | None = None,
    attend: Attend = jax.nn.dot_product_attention,
) -> Array:
    """[pairs, predicates] for one image: boxes [n, 4], labels [n], pairs [pairs, 2], (width, height).

    For several images laid end to end, give a size for each box, and an `attend` that keeps them apart.
    """
    looks, union_looks = appearance or (jnp.zeros((len(boxes), 0)), 0)
    start, stop, head = boxes[:, :2], boxes[:, 2:] + 1, params["head"]
    position = mlp(params["position"], box_features(start / size, stop / size))
    nodes = linear(
        params["node_input"], jnp.hstack([looks, position, params["label_embedding"]["weight"][labels]])
    )
    long_side = jnp.broadcast_to(size, start.shape).max(1)[pairs[:, 0], None, None]
    layout = linear(params["pair_geometry"], pair_features(start[pairs], stop[pairs], long_side))
    unions = jax.nn.relu(layout + pair_linear(params["pair_objects"], nodes, nodes, pairs))
    unions = mlp(params["pair_mlp"], unions) + union_looks

    context = encoder(head["object_context"], nodes, settings, attend)
    edges = linear(
        head["edge_input"], jnp.hstack([looks, context, head["label_embedding"]["weight"][labels]])
    )
    subjects, objects = jnp.split(
        linear(head["roles"], encoder(head["edge_context"], edges, settings, attend)), 2, 1
    )
    logits = linear(head["classifier"], pair_linear(head["gate"], subjects, objects, pairs) * unions)
    logits += pair_linear(head["context_classifier"], subjects, objects, pairs)
    if "frequency_bias" in params:
        logits += params["frequency_bias"][labels[pairs[:, 0]], labels[pairs[:, 1]]]
    return logits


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
