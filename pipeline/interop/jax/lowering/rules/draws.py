"""Random operators. They draw from torch's distributions with a JAX key, so not torch's numbers."""

from typing import Any

import jax.numpy as jnp
from jax import Array, random

from pipeline.interop.jax.lowering.registry import rule

rule("rand", "rand_like")(lambda *_, key, out: random.uniform(key, out.shape, out.dtype))
rule("randn", "randn_like")(lambda *_, key, out: random.normal(key, out.shape, out.dtype))
rule("randperm")(lambda count, *, key: random.permutation(key, count))
rule("exponential")(lambda _, rate, *, key, out: random.exponential(key, out.shape, out.dtype) / rate)
rule("poisson")(lambda rate, generator, *, key: random.poisson(key, rate))


@rule("randint.default", "randint.generator")
def _randint_below(high: int, shape: Any, *, key: Array) -> Array:
    return _randint(0, high, shape, key=key)


@rule("randint")
def _randint(low: int, high: int, shape: Any, *, key: Array) -> Array:
    return random.randint(key, shape, low, high)


@rule("randint_like")
def _randint_like(x: Array, *bounds: int, key: Array) -> Array:
    return _randint(bounds[0] if len(bounds) > 1 else 0, bounds[-1], x.shape, key=key)


@rule("native_dropout")
def _dropout(x: Array, rate: float, train: bool | None, *, key: Array) -> tuple[Array, Array]:
    rate = 0.0 if train is False else rate
    kept = random.uniform(key, x.shape, jnp.float32) >= rate
    return x * kept * (1 / (1 - rate) if rate < 1 else 0), kept


@rule("multinomial")
def _multinomial(weights: Array, count: int, replace: bool, *, key: Array) -> Array:
    draws = random.categorical(key, jnp.log(weights), shape=(count, *weights.shape[:-1]), replace=replace)
    return jnp.moveaxis(draws, 0, -1)
