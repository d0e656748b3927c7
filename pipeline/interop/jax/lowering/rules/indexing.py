"""Gathering, scattering and embeddings.

Compiled code cannot raise on an index that is out of range, as torch does. Reading there gives NaN.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pipeline.interop.jax.lowering.registry import rule
from pipeline.interop.jax.lowering.rules.common import (
    along,
    lowest,
    overwritten,
    pull_back,
    quotient,
    with_gradient_of,
)

_SUM, _MEAN, _MAX = range(3)


def _subscript(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@rule("index", "_unsafe_index")
def _index(x: Array, indices: Sequence[Array | None], *, out: Any) -> Array:
    return x.at[_subscript(indices)].get(mode="fill") if out.size != 0 else jnp.zeros(out.shape)


@rule("index_put", "_unsafe_index_put", "_index_put_impl")
def _index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool, *_: Any) -> Array:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    values = values.astype(x.dtype)
    if any(index.dtype in (jnp.bool_, jnp.uint8) for _, index in given):
        if len(given) > 1:
            raise NotImplementedError("a mask beside other indices selects a number of elements that varies")
        return _put_masked(x, *given[0], values, accumulate)
    places = _subscript(indices)
    return x.at[places].add(values) if accumulate else overwritten(x, places, values)


def _put_masked(x: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """x[:, ..., mask] = values, with the mask at `axis`. `values` has one row, or one for each True."""
    flat = x.reshape(*x.shape[:axis], mask.size, *x.shape[axis + mask.ndim :])
    mask = mask.ravel().astype(bool)
    values = values.reshape((1,) * (flat.ndim - values.ndim) + values.shape)
    if values.shape[axis] == 0:
        return x
    if values.shape[axis] != 1:
        values = jnp.take(values, jnp.cumsum(mask) - 1, axis, mode="clip")
    chosen = mask.reshape(-1, *[1] * (flat.ndim - axis - 1))
    return jnp.where(chosen, flat + values if accumulate else values, flat).reshape(x.shape)


@rule("masked_scatter")
def _masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    return _put_masked(x, 0, mask, source.ravel(), False)


@rule("masked_scatter_backward")
def _masked_scatter_backward(grad: Array, mask: Array, shape: Sequence[int]) -> Array:
    return pull_back(
        lambda source: _masked_scatter(grad, mask, source), [jnp.zeros(shape, grad.dtype)], grad
    )[0]


@rule("histc")
def _histc(x: Array, bins: int, low: Any, high: Any) -> Array:
    if low == high:
        raise NotImplementedError("it needs min and max")
    places = jnp.minimum(quotient((x - low) * float(bins), high - low).astype(jnp.int32), bins - 1)
    return jnp.zeros(bins, x.dtype).at[jnp.where((x >= low) & (x <= high), places, bins)].add(1)


@rule("repeat_interleave.Tensor")
def _repeat_interleave(counts: Array, *, output_size: int) -> Array:
    return jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=output_size)


@rule("index_select")
def _index_select(x: Array, axis: int, index: Array) -> Array:
    x = jnp.atleast_1d(x)
    return x.at[along(x, axis, index)].get(mode="fill", wrap_negative_indices=False)


def _places(index: Array, axis: int, index_strides: Sequence[int]) -> tuple[Any, ...]:
    """The subscript of `gather` and `scatter`. An index that was expanded along the last axes takes whole
    rows there, which is several times faster than taking each element."""
    axis, rank = axis % index.ndim, index.ndim
    while rank > axis + 1 and index_strides[rank - 1] == 0:
        rank -= 1
    grid = list(jnp.ix_(*map(jnp.arange, index.shape[:rank])))
    grid[axis] = index[..., *[0] * (index.ndim - rank)]
    return (*grid, *map(slice, index.shape[rank:]))


@rule("gather")
def _gather(x: Array, axis: int, index: Array, *, sparse_grad: bool, index_strides: Any) -> Array:
    if index.size == 0:
        return jnp.zeros(index.shape)
    x, index = jnp.atleast_1d(x, index)
    return x.at[_places(index, axis, index_strides)].get(mode="fill", wrap_negative_indices=False)


@rule("scatter_reduce")
def _scatter_reduce(
    x: Array, axis: int, index: Array, source: Any, how: str, *, include_self: bool, index_strides: Any
) -> Array:
    if index.size == 0:
        return x
    x, index = jnp.atleast_1d(x, index)
    source = jnp.asarray(source, x.dtype)
    source = lax.slice(source, [0] * x.ndim, index.shape) if source.ndim else source
    places = _places(index, axis, index_strides)
    if how == "set":
        return overwritten(x, places, source)
    if not include_self:
        neutral = {"prod": 1, "amax": lowest(x.dtype), "amin": -(lowest(x.dtype) + 1)}
        x = x.at[places].set(neutral.get(how, 0))
    method = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}.get(how, how)
    result = getattr(x.at[places], method)(source)
    if how != "mean":
        return result
    counts = jnp.full_like(x, include_self).at[places].add(1).clip(1)
    return result / counts if jnp.issubdtype(x.dtype, jnp.inexact) else result // counts


@rule("scatter")
def _scatter(*args: Any, reduce: str = "set", index_strides: Any) -> Array:
    x, axis, index, source = args
    return _scatter_reduce(x, axis, index, source, reduce, include_self=True, index_strides=index_strides)


rule("scatter_add")(lambda *args, index_strides: _scatter(*args, reduce="add", index_strides=index_strides))


@rule("embedding")
def _embedding(table: Array, ids: Array, padding_id: int, by_frequency: bool, sparse: bool = False) -> Array:
    rows = table.at[ids].get(mode="fill", wrap_negative_indices=False)
    if by_frequency:
        counts = jnp.zeros(len(table), rows.dtype).at[ids].add(1)
        rows = with_gradient_of(rows / counts[ids][..., None], rows)
    if padding_id < 0:
        return rows
    return jnp.where((ids == padding_id)[..., None], lax.stop_gradient(rows), rows)


@rule("embedding_dense_backward")
def _embedding_backward(
    grad: Array, ids: Array, _: int, padding_id: int, by_frequency: bool, *, out: Any
) -> Any:
    table = jnp.zeros(out.shape, grad.dtype)
    return pull_back(lambda table: _embedding(table, ids, padding_id, by_frequency), [table], grad)[0]


def _bag_of(ids: Array, offsets: Array, bags: int, padding_id: int) -> Array:
    """Each id's bag. Padding goes to one beyond the last, which scatters drop."""
    bag = jnp.searchsorted(offsets, jnp.arange(ids.shape[0]), side="right") - 1
    return jnp.where(ids == padding_id, bags, bag)


def _pooled(rows: Array, bag: Array, bags: int, mode: int, weights: Array | None) -> Array:
    rows = rows if weights is None else rows * weights[:, None]
    total = jnp.zeros((bags, rows.shape[1]), rows.dtype).at[bag].add(rows)
    return total / jnp.zeros((bags, 1), rows.dtype).at[bag].add(1).clip(1) if mode == _MEAN else total


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(table: Array, ids: Array, offsets: Array, *options: Any, out: Any) -> list[Array]:
    by_frequency, mode, _, weights, _, padding_id = options
    if by_frequency:
        raise NotImplementedError("scale_grad_by_freq has no rule")
    bags, unused = out[0].shape[0], [jnp.zeros(part.shape, part.dtype) for part in out[1:]]
    rows, bag = _embedding(table, ids, -1, False), _bag_of(ids, offsets, bags, padding_id)
    if mode != _MAX or ids.shape[0] == 0:
        return [_pooled(rows, bag, bags, mode, weights), *unused]
    peaks = jnp.full(out[0].shape, -jnp.inf, rows.dtype).at[bag].max(lax.stop_gradient(rows))
    places = jnp.where(rows == peaks[bag], jnp.arange(len(ids))[:, None], len(ids))
    first = jnp.full(peaks.shape, len(ids)).at[bag].min(places)
    winners = ids.at[first].get(mode="fill", fill_value=len(table))
    return [jnp.take_along_axis(rows, first, 0, mode="fill", fill_value=0), *unused[:2], winners]


@rule("_embedding_bag_backward")
def _embedding_bag_backward(grad: Array, ids: Array, offsets: Array, *options: Any, out: Any) -> Array:
    _, _, winners, _, _, mode, _, weights, padding_id = options
    table, bags = jnp.zeros(out.shape, grad.dtype), grad.shape[0]
    if mode == _MAX:
        return table.at[winners, jnp.arange(grad.shape[1])].add(grad)
    bag = _bag_of(ids, offsets, bags, padding_id)
    return pull_back(lambda table: _pooled(table[ids], bag, bags, mode, weights), [table], grad)[0]


@rule("searchsorted")
def _searchsorted(edges: Array, x: Any, *, out_int32: bool, right: bool, side: Any, sorter: Any) -> Array:
    edges = edges if sorter is None else jnp.take_along_axis(edges, sorter, -1)

    def search(edges: Array, x: Any) -> Array:
        return jnp.searchsorted(edges, x, side="right" if right or side == "right" else "left")

    return search(edges, x) if edges.ndim == 1 else jnp.vectorize(search, signature="(n),(m)->(m)")(edges, x)


@rule("bucketize")
def _bucketize(x: Any, edges: Array, *, out_int32: bool, right: bool) -> Array:
    return _searchsorted(edges, x, out_int32=out_int32, right=right, side=None, sorter=None)
