"""Views, copies, padding, and tensors made from nothing."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pipeline.interop.jax.lowering.registry import rule
from pipeline.interop.jax.lowering.rules.common import along, pull_back

RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "lift_fresh")

rule(*RESHAPES)(lambda x, *_, out: lax.reshape(x, out.shape))
rule("clone", "lift_fresh_copy", "_to_copy")(lambda x: x)
rule("detach")(lambda x: x)  # The interpreter stops its gradient.
rule("_local_scalar_dense")(lambda x: lax.stop_gradient(x.reshape(())))
rule("expand")(lambda x, _, *, out, implicit: jnp.broadcast_to(x, out.shape))
rule("permute")(lambda x, axes: jnp.transpose(x, axes))
rule("t")(lambda x: x.T)
rule("transpose")(lambda x, first, second: jnp.swapaxes(x, first, second) if x.ndim else x)
rule("diagonal")(lambda x, offset, first, second: jnp.diagonal(x, offset, first, second))
rule("flip")(lambda x, axes: jnp.flip(x, axes) if x.ndim else x)
rule("repeat")(lambda x, repeats: jnp.tile(x, repeats))
rule("tril")(lambda x, diagonal: jnp.tril(x, diagonal))
rule("triu")(lambda x, diagonal: jnp.triu(x, diagonal))
rule("view_as_real")(lambda x: jnp.stack([x.real, x.imag], -1))
rule("view_as_complex")(lambda x: lax.complex(x[..., 0], x[..., 1]))
rule("_conj")(lambda x: jnp.conj(x))

_BLANK = (
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided zero zeros zeros_like "
    "new_zeros _efficientzerotensor"
)
rule(*_BLANK.split())(lambda *_, out: jnp.zeros(out.shape, out.dtype))
rule("ones", "ones_like", "new_ones")(lambda *_, out: jnp.ones(out.shape, out.dtype))


@rule("full", "full_like", "new_full", "fill", "scalar_tensor")
def _fill(*args: Any, out: Any) -> Array:
    """The value is each operator's last argument."""
    value = jnp.asarray(args[-1], out.dtype)
    return jnp.broadcast_to(value.reshape(value.shape[max(value.ndim - out.ndim, 0) :]), out.shape)


rule("copy", "copy_")(lambda _, source, non_blocking, *, out: _fill(source, out=out))


@rule("view.dtype")
def _reinterpret(x: Array, dtype: Any, *, out: Any) -> Array:
    if out.dtype.itemsize != dtype.itemsize:
        raise NotImplementedError("the bits of 64-bit numbers need jax_enable_x64")
    return x.view(out.dtype)


@rule("arange")
def _arange(*bounds: Any, out: Any) -> Array:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    exact = jnp.issubdtype(out.dtype, jnp.integer)
    dtype = out.dtype if exact else jnp.promote_types(out.dtype, jnp.float32)
    return jnp.asarray(start, dtype) + jnp.asarray(step, dtype) * lax.iota(dtype, out.shape[0])


@rule("select")
def _select(x: Array, axis: int, index: Any) -> Array:
    if isinstance(index, int):
        return lax.index_in_dim(x, index, axis % x.ndim, keepdims=False)
    return x[along(x, axis, index)]


@rule("slice")
def _slice(x: Array, axis: int, start: Any, stop: Any, step: int, *, out: Any) -> Array:
    length, start = out.shape[axis], 0 if start is None else start
    if length == 0 or length == x.shape[axis]:
        return lax.slice_in_dim(x, 0, length, axis=axis % x.ndim)
    if isinstance(start, int) and isinstance(x.shape[axis], int):
        start = slice(start, None).indices(x.shape[axis])[0]
    elif start < 0:
        start = start + x.shape[axis]
    return lax.slice_in_dim(x, start, start + (length - 1) * step + 1, step, axis % x.ndim)


@rule("select_scatter")
def select_scatter(x: Array, values: Array, axis: int, index: int) -> Array:
    return lax.dynamic_update_index_in_dim(x, values.astype(x.dtype), index, axis % x.ndim)


@rule("slice_scatter")
def slice_scatter(x: Array, values: Array, axis: int, start: Any, stop: Any, step: int) -> Array:
    if values.shape == x.shape:
        return values
    start = 0 if start is None else start
    if step == 1:  # A start that is out of range is moved into it, as in a slice.
        return lax.dynamic_update_slice_in_dim(x, values.astype(x.dtype), start, axis % x.ndim)
    return x.at[along(x, axis, slice(start, stop, step))].set(values.astype(x.dtype))


@rule("unfold")
def _unfold(x: Array, axis: int, size: int, step: int, *, out: Any) -> Array:
    if not x.ndim:
        return x[None][:size]
    axis %= x.ndim
    index = step * jnp.arange(out.shape[axis])[:, None] + jnp.arange(size)
    return jnp.moveaxis(jnp.take(x, index, axis), axis + 1, -1)


@rule("as_strided")
def _as_strided(memory: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    """The interpreter passes the flat memory that the tensor is a view of."""
    index = jnp.full(shape, offset, jnp.int32)
    for axis, stride in enumerate(strides):
        index += lax.broadcasted_iota(jnp.int32, shape, axis) * jnp.asarray(stride, jnp.int32)
    return memory[index] if index.size else jnp.zeros(shape, memory.dtype)


@rule("resize")
def _resize(x: Array, shape: Sequence[int]) -> Array:
    count = math.prod(shape)
    return jnp.pad(x.ravel()[:count], (0, max(count - x.size, 0))).reshape(shape)


@rule("cat")
def _cat(parts: Sequence[Array], axis: int, *, out: Any) -> Array:
    # torch passes over empty vectors, whatever the rank of the others.
    return jnp.concatenate([part.astype(out.dtype) for part in parts if part.ndim == out.ndim], axis)


@rule("constant_pad_nd")
def _pad(x: Array, widths: Sequence[int], value: Any) -> Array:
    pairs = [(widths[index], widths[index + 1], 0) for index in range(0, len(widths), 2)]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(pairs)) + pairs[::-1])


@rule("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def _replication_backward(grad: Array, x: Array, widths: Sequence[int]) -> Array:
    def replicate(x: Array) -> Array:
        for axis, before in zip(range(-1, -x.ndim, -1), widths[::2], strict=False):
            x = jnp.take(x, (jnp.arange(grad.shape[axis]) - before).clip(0), axis, mode="clip")
        return x

    return pull_back(replicate, [x], grad)[0]
