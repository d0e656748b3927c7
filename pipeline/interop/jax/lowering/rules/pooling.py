"""Average and maximum pooling over the last one to three axes, one axis at a time."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pipeline.interop.jax.lowering.registry import rule
from pipeline.interop.jax.lowering.rules.common import lowest, per_axis, pull_back

Taps = Callable[[Array, int, Any], list[Array]]
"""(array, axis, padding value) -> for each place in the window, the element there for every output."""


def _sliding(rank: int, size: Sequence[int], kernel: Any, stride: Any, padding: Any, dilation: Any) -> Taps:
    settings = [per_axis(values, rank) for values in (kernel, stride or kernel, padding, dilation)]

    def taps(x: Array, axis: int, fill: Any) -> list[Array]:
        count, step, before, gap = (values[axis] for values in settings)
        span = (size[axis] - 1) * step + 1
        widths = [(0, 0, 0)] * x.ndim
        widths[axis] = before, span + (count - 1) * gap - before - x.shape[axis], 0
        x = lax.pad(x, jnp.asarray(fill, x.dtype), widths)
        return [lax.slice_in_dim(x, tap * gap, tap * gap + span, step, axis % x.ndim) for tap in range(count)]

    return taps


def _adaptive_windows(length: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    places = np.arange(outputs)
    return places * length // outputs, -(-(places + 1) * length // outputs)


def _adaptive(size: Sequence[int]) -> Taps:
    def taps(x: Array, axis: int, fill: Any) -> list[Array]:
        start, stop = _adaptive_windows(x.shape[axis], size[axis])
        return [jnp.take(x, np.minimum(start + tap, stop - 1), axis) for tap in range(max(stop - start))]

    return taps


def _max_pool(x: Array, rank: int, taps: Taps) -> tuple[Array, Array]:
    """The maxima and their flat positions. As in torch, the first of equals wins, and takes the gradient."""
    places = jnp.broadcast_to(jnp.arange(math.prod(x.shape[-rank:])).reshape(x.shape[-rank:]), x.shape)
    for axis in range(-1, -rank - 1, -1):
        (x, places), *others = zip(taps(x, axis, lowest(x.dtype)), taps(places, axis, -1), strict=True)
        for value, place in others:
            better = (value > x) | (value != value)
            x, places = jnp.where(better, value, x), jnp.where(better | (places < 0), place, places)
    return x, places


def _sliding_max(rank: int, x: Array, *options: Any, out: Any) -> tuple[Array, Array]:
    return _max_pool(x, rank, _sliding(rank, out[0].shape, *options[:4]))


def _adaptive_max(rank: int, x: Array, size: Any, *, out: Any) -> tuple[Array, Array]:
    return _max_pool(x, rank, _adaptive(out[0].shape))


def _max_backward(rank: int, grad: Array, x: Array, *options: Any) -> Array:
    rows = math.prod(x.shape[:-rank])
    places = jnp.arange(rows)[:, None], options[-1].reshape(rows, -1)
    flat = jnp.zeros((rows, math.prod(x.shape[-rank:])), grad.dtype)
    return flat.at[places].add(grad.reshape(rows, -1)).reshape(x.shape)


def _average(rank: int, x: Array, *options: Any, out: Any) -> Array:
    kernel, stride, padding, _, count_padding, divisor = options
    taps = _sliding(rank, out.shape, kernel, stride, padding, 1)
    kernel, stride, padding = (per_axis(values, rank) for values in (kernel, stride or kernel, padding))
    counts = np.ones(())
    for axis in range(-rank, 0):
        start = np.arange(out.shape[axis]) * stride[axis] - padding[axis]
        margin = padding[axis] if count_padding else 0
        first, stop = (
            np.clip(edge, -margin, x.shape[axis] + margin) for edge in (start, start + kernel[axis])
        )
        counts = counts[..., None] * (stop - first)
        x, *others = taps(x, axis, 0)
        x = sum(others, x)
    return x / (divisor or counts.astype(x.dtype))


def _adaptive_average(rank: int, x: Array, size: Any = None, *, out: Any) -> Array:
    for axis in range(-rank, 0):
        start, stop = _adaptive_windows(x.shape[axis], out.shape[axis])
        places = np.arange(x.shape[axis])[:, None]
        weights = ((places >= start) & (places < stop)) / (stop - start)
        x = jnp.moveaxis(jnp.moveaxis(x, axis, -1) @ weights.astype(x.dtype), -1, axis)
    return x


def _backward_of(forward: Callable[..., Array], rank: int) -> Callable[..., Array]:
    return lambda grad, x, *options: pull_back(lambda x: forward(rank, x, *options, out=grad), [x], grad)[0]


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices")(partial(_sliding_max, _rank))
    rule(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max, _rank))
    rule(f"max_pool{_rank}d_with_indices_backward", f"adaptive_max_pool{_rank}d_backward")(
        partial(_max_backward, _rank)
    )
    for _name, _fn in ((f"avg_pool{_rank}d", _average), (f"_adaptive_avg_pool{_rank}d", _adaptive_average)):
        rule(_name, promote="result")(partial(_fn, _rank))
        rule(f"{_name}_backward", promote="result")(_backward_of(_fn, _rank))
