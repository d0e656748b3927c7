"""Sums, extremes, norms, sorting and normalisation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pipeline.interop.jax.lowering.registry import rule
from pipeline.interop.jax.lowering.rules.common import root_or_zero
from pipeline.interop.jax.lowering.rules.elementwise import absolute

Axes = int | Sequence[int] | None


def _axes(x: Array, axes: Axes) -> tuple[int, ...]:
    """For torch, no axes mean all, and a scalar has an axis 0."""
    if not x.ndim or axes is None or axes == []:
        return tuple(range(x.ndim))
    return (axes,) if isinstance(axes, int) else tuple(axes)


def _reduction(fn: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axes=None, keepdim=False: fn(x, _axes(x, axes))


def _on_one_axis(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis, *_: fn(jnp.atleast_1d(x), axis % max(x.ndim, 1))


rule("sum", promote="result")(_reduction(jnp.sum))
rule("mean", promote="result")(_reduction(jnp.mean))
rule("prod", promote="result")(_reduction(jnp.prod))
rule("amax", "max.default")(_reduction(jnp.max))
rule("amin", "min.default")(_reduction(jnp.min))
rule("logsumexp", promote="result")(_reduction(jax.nn.logsumexp))
rule("any")(lambda x, axes=None, keepdim=False: jnp.any(x, () if axes == [] else _axes(x, axes)))
rule("all")(lambda x, axes=None, keepdim=False: jnp.all(x, () if axes == [] else _axes(x, axes)))
rule("cumsum", promote="result")(_on_one_axis(jnp.cumsum))
rule("cumprod", promote="result")(_on_one_axis(jnp.cumprod))
rule("logcumsumexp", promote="result")(_on_one_axis(lax.cumlogsumexp))
rule("_softmax", promote="result")(_on_one_axis(jax.nn.softmax))
rule("_log_softmax", promote="result")(_on_one_axis(jax.nn.log_softmax))


@rule("_safe_softmax", promote="result")
def _safe_softmax(x: Array, axis: int, dtype: Any) -> Array:
    """Attention's softmax: a row that is all masked gives zeros."""
    x = jnp.atleast_1d(x)
    peak = lax.stop_gradient(x.max(axis, keepdims=True, initial=-jnp.inf))
    weights = jnp.exp(x - jnp.where(peak == -jnp.inf, 0, peak))
    return weights / jnp.where(peak == -jnp.inf, 1, weights.sum(axis, keepdims=True))


def _position(find: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axis, keepdim: find(x, axis if x.ndim else None)


def _extreme(find: Callable[..., Array]) -> Callable[..., Any]:
    return _on_one_axis(lambda x, axis: _taken(x, find(x, axis, keepdims=True), axis))


def _taken(x: Array, index: Array, axis: int) -> tuple[Array, Array]:
    return jnp.take_along_axis(x, index, axis, mode="promise_in_bounds"), index


rule("argmax")(_position(jnp.argmax))
rule("argmin")(_position(jnp.argmin))
rule("max.dim")(_extreme(jnp.argmax))
rule("min.dim")(_extreme(jnp.argmin))


def _running(accumulate: Callable[..., Array]) -> Callable[..., Any]:
    def running(x: Array, axis: int) -> tuple[Array, Array]:
        record = (x == accumulate(lax.stop_gradient(x), axis)) | (x != x)
        places = jnp.where(record, lax.broadcasted_iota(jnp.int32, x.shape, axis), 0)
        return _taken(x, lax.cummax(places, axis), axis)

    return _on_one_axis(running)


rule("cummax")(_running(lax.cummax))
rule("cummin")(_running(lax.cummin))


@rule("sort.default")
def _sort(x: Array, axis: int, descending: bool) -> tuple[Array, Array]:
    x = jnp.atleast_1d(x)
    return _taken(x, jnp.argsort(lax.stop_gradient(x), axis, descending=descending), axis)


rule("sort.stable")(lambda x, *, stable, dim, descending: _sort(x, dim, descending))


@rule("topk")
def _topk(x: Array, k: int, axis: int, largest: bool, ordered: bool) -> tuple[Array, ...]:
    x = jnp.atleast_1d(x)
    if largest:
        return tuple(jnp.moveaxis(part, -1, axis) for part in lax.top_k(jnp.moveaxis(x, axis, -1), k))
    return tuple(lax.slice_in_dim(part, 0, k, axis=axis) for part in _sort(x, axis, False))


@rule("kthvalue")
def _kthvalue(x: Array, k: int, axis: int, keepdim: bool) -> tuple[Array, ...]:
    return tuple(lax.slice_in_dim(part, k - 1, k, axis=axis) for part in _sort(x, axis, False))


@rule("median.dim")
def _median(x: Array, axis: int, keepdim: bool) -> tuple[Array, Array]:
    x = jnp.atleast_1d(x)
    middle, missing = _kthvalue(x, (x.shape[axis] + 1) // 2, axis, keepdim)[1], x != x
    first_nan = missing.argmax(axis, keepdims=True)
    return _taken(x, jnp.where(missing.any(axis, keepdims=True), first_nan, middle), axis)


@rule("median.default")
def _median_of_all(x: Array) -> Array:
    """Elements that tie share the gradient."""
    value = lax.stop_gradient(_median(x.ravel(), 0, False)[0][0])
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return value
    return value + jnp.mean(x - lax.stop_gradient(x), where=x == value)


@rule("var_mean")
def _var_mean(x: Array, axes: Axes, *, correction: Any, keepdim: bool) -> tuple[Array, Array]:
    x, axes = x.astype(jnp.promote_types(x.dtype, jnp.float32)), _axes(x, axes)
    mean, count = x.mean(axes, keepdims=True), math.prod(x.shape[axis] for axis in axes)
    freedom = jnp.maximum(jnp.asarray(count) - (1 if correction is None else correction), 0)
    centred = x - mean
    return (centred * centred.conj()).real.sum(axes) / freedom.astype(x.real.dtype), mean


@rule("std_mean")
def _std_mean(x: Array, axes: Axes, *, correction: Any, keepdim: bool) -> tuple[Array, Array]:
    variance, mean = _var_mean(x, axes, correction=correction, keepdim=keepdim)
    return root_or_zero(variance), mean


rule("var")(lambda x, axes, **options: _var_mean(x, axes, **options)[0])
rule("std")(lambda x, axes, **options: _std_mean(x, axes, **options)[0])


@rule("linalg_vector_norm")
def vector_norm(x: Array, degree: float, axes: Axes, keepdim: bool = False, *, out: Any) -> Array:
    sizes = absolute(x) if degree != 2 or jnp.iscomplexobj(x) else x
    sizes, axes = sizes.astype(jnp.promote_types(out.dtype, jnp.float32)), _axes(x, axes)
    if degree == 0:
        return (sizes != 0).sum(axes)
    if math.isinf(degree):
        return sizes.max(axes, initial=0) if degree > 0 else sizes.min(axes)
    if degree in (1, 2):
        return root_or_zero(jnp.square(sizes).sum(axes)) if degree == 2 else sizes.sum(axes)
    if degree < 0:
        return (sizes**degree).sum(axes) ** (1 / degree)
    return root_or_zero(root_or_zero(sizes, 1 / degree).sum(axes), degree)


@rule("_weight_norm_interface_backward", promote="result")
def _weight_norm_backward(grad: Array, direction: Array, gain: Array, norms: Array, axis: int) -> Any:
    others = tuple(other for other in range(direction.ndim) if other != axis)
    gain_grad = (grad * direction).sum(others, keepdims=True) / norms
    return gain / norms * (grad - direction * gain_grad / norms), gain_grad


@rule("native_layer_norm", promote="result")
def _layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Array, ...]:
    axes = tuple(range(-len(shape), 0))
    mean = x.mean(axes, keepdims=True)
    scale = lax.rsqrt(jnp.square(x - mean).mean(axes, keepdims=True) + eps)
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, *lax.stop_gradient((mean, scale))
