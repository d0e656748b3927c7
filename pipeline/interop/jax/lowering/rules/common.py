"""What rules of several kinds share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_jvp
def with_gradient_of(source: Array, value: Array) -> Array:
    """`value`, whose gradient goes to `source` unchanged."""
    return value


with_gradient_of.defjvp(lambda primals, tangents: (with_gradient_of(*primals), tangents[0]))


def overwritten(x: Array, places: Any, values: Array) -> Array:
    """x[places] = values. As in torch, all values that go to one place get its gradient."""
    result = x.at[places].set(values)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return result
    return with_gradient_of(x.at[places].set(0).at[places].add(values), lax.stop_gradient(result))


def quotient(x: Any, y: Any) -> Array:
    """XLA turns a division by a constant into a multiplication by its rounded reciprocal, after which
    floor(41 / 41) is 0. A divisor that depends on `x` is no constant."""
    return jnp.true_divide(x, jnp.where(x != x, jnp.nan, y).astype(jnp.result_type(x, y)))


def pull_back(fn: Callable[..., Any], inputs: Sequence[Any], grad: Any) -> tuple[Any, ...]:
    """The gradients of `fn(*inputs)`: a backward operator's rule, made from the forward one's."""
    results, vjp = jax.vjp(fn, *inputs)
    return vjp(jax.tree.map(lambda result, part: part.astype(result.dtype), results, grad))


def per_axis(values: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """torch takes one number for all spatial axes."""
    values = [values] if isinstance(values, int) else values
    return tuple(values) * (rank if len(values) == 1 else 1)


def along(x: Array, axis: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to one axis of `x`."""
    return (*[slice(None)] * (axis % x.ndim), index)


def lowest(dtype: Any) -> Any:
    return -jnp.inf if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).min


def root_or_zero(total: Array, degree: float = 2) -> Array:
    """total ** (1 / degree), with the gradient 0 at 0 that torch gives norms and deviations."""
    safe = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, jnp.sqrt(safe) if degree == 2 else safe ** (1 / degree))
