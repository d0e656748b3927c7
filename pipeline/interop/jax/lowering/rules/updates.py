"""The fused kernels and the Optax calls of an update. The rest of it is lowered from its trace."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pipeline.core import host_calls
from pipeline.core.errors import InputError
from pipeline.core.schedules import HostSchedule
from pipeline.interop.jax.lowering.registry import rule

Arrays = Sequence[Array]

_SMALL = 2**13


@rule("purestep::global_norm")
def _global_norm(arrays: Arrays, *, out: Any) -> Array:
    sizes = [(jnp.abs(array) if jnp.iscomplexobj(array) else array).astype(out.dtype) for array in arrays]
    small = [part.ravel() for part in sizes if part.size < _SMALL]  # One kernel serves them all.
    parts = [part for part in sizes if part.size >= _SMALL] + ([jnp.concatenate(small)] if small else [])
    squares = [jnp.square(part).sum() for part in parts]
    return jnp.sqrt(sum(squares[1:], squares[0]))


def _for_each(update: Any, grads: Arrays, *trees: Arrays) -> list[list[Array]]:
    """`update(grad, [param, *moments])` for each parameter. A moment that is switched off stays empty."""
    rows = [update(grad, [tree[index] for tree in trees if tree]) for index, grad in enumerate(grads)]
    columns = iter(zip(*rows, strict=True))
    return [list(next(columns)) if tree else [] for tree in trees]


def _kept_unless(apply: Array, new: Arrays, old: Arrays) -> list[Array]:
    return [
        jnp.where(apply, after.astype(before.dtype), before) for after, before in zip(new, old, strict=True)
    ]


@rule("purestep::sgd_")
def _sgd(params: Arrays, grads: Arrays, trace: Arrays, *options: Any) -> list[list[Array]]:
    lr, decay, clip, apply, momentum, nesterov = options

    @partial(jax.jit, inline=True)  # Parameters of one shape are then traced once.
    def update(grad: Array, old: Arrays) -> list[Array]:
        param, *moments = old
        grad = grad if clip is None else grad * clip
        direction = grad if decay is None else grad + decay * param
        if moments:
            moments = [momentum * moments[0] + direction]
            direction = direction + momentum * moments[0] if nesterov else moments[0]
        return _kept_unless(apply, [param - lr * direction, *moments], old)

    return _for_each(update, grads, params, trace)


@rule("purestep::adam_")
def _adam(params: Arrays, grads: Arrays, mu: Arrays, nu: Arrays, nu_max: Arrays, *options: Any) -> Any:
    count, lr, decay, clip, apply, beta1, beta2, eps, decoupled = options
    # 1 - beta ** time would lose most of its digits in float32.
    first_share, second_share = (
        -jnp.expm1((count + 1).astype(lr.dtype) * jnp.log1p(beta - 1)) for beta in (beta1, beta2)
    )
    rate, correction = lr / first_share, jax.lax.rsqrt(second_share)
    # XLA would compute the moments again for the parameter, and so copy the old ones instead of overwriting
    # them. It never repeats a division, and cannot see that this divisor is 1.
    one = jnp.where(count < 0, 2, 1).astype(lr.dtype)

    @partial(jax.jit, inline=True)
    def update(grad: Array, old: Arrays) -> list[Array]:
        param, first, second, *peak = old
        grad = grad if clip is None else grad * clip
        if decay is not None:
            param, grad = (param * (1 - lr * decay), grad) if decoupled else (param, grad + decay * param)
        first, second = beta1 * first + (1 - beta1) * grad, beta2 * second + (1 - beta2) * grad * grad
        first, second = (moment / one for moment in _kept_unless(apply, [first, second], old[1:3]))
        peak = [jnp.maximum(largest, second) for largest in peak]
        param -= rate * first / (jnp.sqrt(peak[0] if peak else second) * correction + eps)
        param, *peak = _kept_unless(apply, [param, *peak], [old[0], *old[3:]])
        return [param, first, second, *peak]

    return _for_each(update, grads, params, mu, nu, nu_max)


@rule("purestep::average_")
def _average(averages: Arrays, values: Arrays, weight: Array) -> list[Array]:
    return [average + weight * (value - average) for average, value in zip(averages, values, strict=True)]


@rule("purestep::host_call_")
def _host_call(number: int, written: Arrays, read: Arrays) -> list[Array]:
    callee = host_calls.callee(number)
    if isinstance(callee, HostSchedule):
        return [callee.fn(read[0])]  # type: ignore[arg-type]
    if not hasattr(callee, "in_jax"):
        raise InputError(
            "An optimizer from optim.from_torch runs in torch, so JAX cannot run this step. Use optim.sgd, "
            "adam or adamw, or an Optax optimizer through optim.from_optax."
        )
    return callee.in_jax(written, read)
