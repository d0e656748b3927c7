"""Reading an image between its pixels: grid sampling, antialiased resizing, and regions of interest.

Resizing without antialiasing needs no rule: torch decomposes it into indexing.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pipeline.interop.jax.lowering.registry import rule
from pipeline.interop.jax.lowering.rules.common import pull_back, quotient

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_REGIONS_AT_ONCE = 16

Taps = list[tuple[Array, Any]]
"""Along one axis: the pixels that a point reads, each with its weight."""


def _taps(point: Array, mode: int) -> Taps:
    if mode == _NEAREST:
        return [(jnp.round(point), 1)]
    left = jnp.floor(point)
    share = point - left
    if mode == _LINEAR:
        return [(left, 1 - share), (left + 1, share)]
    inner = [(1.25 * t - 2.25) * t * t + 1 for t in (share, 1 - share)]
    outer = [-0.75 * (((t - 5) * t + 8) * t - 4) for t in (share + 1, 2 - share)]
    return [(left - 1, outer[0]), (left, inner[0]), (left + 1, inner[1]), (left + 2, outer[1])]


def _mix(image: Array, taps: Sequence[Taps]) -> Array:
    """[channels, *size] -> [channels, *points]. Pixels outside the image are 0."""
    terms = []
    for corner in itertools.product(*taps):
        pixels = image.at[:, *(place.astype(jnp.int32) for place, _ in corner)]
        values = pixels.get(mode="fill", fill_value=0, wrap_negative_indices=False)
        terms.append(values * math.prod(weight for _, weight in corner))
    return sum(terms[1:], terms[0])


def interpolate(image: Array, points: Sequence[Array]) -> Array:
    """[channels, *size] at fractional pixel coordinates, one array for each axis -> [channels, *points]."""
    return _mix(image, [_taps(point, _LINEAR) for point in points])


def _folded(point: Array, length: int, padding: int, corners: bool) -> Array:
    """Moves a coordinate outside the image to the one inside that the padding repeats."""
    if padding == _REFLECTION:
        low, span = (0, length - 1) if corners else (-0.5, length)
        phase = (point - low) % (2 * span or 1)
        point = low + jnp.where(phase > span, 2 * span - phase, phase)
    if padding == _ZEROS:
        return point
    return jnp.where(point <= 0, 0, jnp.where(point >= length - 1, length - 1, point))


@rule("grid_sampler_2d", "grid_sampler_3d", promote="result")
def _grid_sample(x: Array, grid: Array, mode: int, padding: int, corners: bool) -> Array:
    def axis_taps(unit: Array, length: int) -> Taps:
        point = (unit + 1) / 2 * (length - 1) if corners else ((unit + 1) * length - 1) / 2
        fold = partial(_folded, length=length, padding=padding, corners=corners)
        if mode == _CUBIC:
            return [(fold(place), weight) for place, weight in _taps(point, mode)]
        return _taps(fold(point), mode)

    def sample(image: Array, grid: Array) -> Array:
        return _mix(image, [axis_taps(grid[..., -1 - axis], n) for axis, n in enumerate(image.shape[1:])])

    return jax.vmap(sample)(x, grid)


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(grad: Array, x: Array, grid: Array, *options: Any) -> tuple[Array, ...]:
    return pull_back(lambda x, grid: _grid_sample(x, grid, *options[:3]), [x, grid], grad)


def _antialiased(method: str, x: Array, size: Sequence[int], corners: bool, *scales: float | None) -> Array:
    if corners:
        raise NotImplementedError("antialiasing with align_corners=True has no rule")
    factors = [scale or new / old for scale, new, old in zip(scales, size, x.shape[2:], strict=True)]
    zoom = jnp.asarray(factors, x.dtype)
    return jax.image.scale_and_translate(x, (*x.shape[:2], *size), (2, 3), zoom, 0 * zoom, method)


def _antialiased_backward(method: str, grad: Array, size: Any, shape: Any, *options: Any) -> Array:
    return pull_back(lambda x: _antialiased(method, x, size, *options), [jnp.zeros(shape, grad.dtype)], grad)[
        0
    ]


for _method in ("linear", "cubic"):
    rule(f"_upsample_bi{_method}2d_aa", promote="result")(partial(_antialiased, _method))
    rule(f"_upsample_bi{_method}2d_aa_backward", promote="result")(partial(_antialiased_backward, _method))


def _each_region(fn: Callable[[Array, Array], Any], x: Array, regions: Array) -> Any:
    """`fn(image, box)` for regions [count, 5], a few at a time, because each takes a copy of its image."""

    def one(region: Array) -> Any:
        return fn(x[region[0].astype(jnp.int32)], region[1:].reshape(2, 2))

    regions = lax.stop_gradient(regions)
    if isinstance(regions.shape[0], int) and regions.shape[0] > _REGIONS_AT_ONCE:
        return lax.map(one, regions, batch_size=_REGIONS_AT_ONCE)
    return jax.vmap(one)(regions)


def _bin_weights(start: Array, extent: Array, bins: int, samples: int, length: int) -> Array:
    """[bins, length]: how much each pixel along one axis adds to each bin's mean."""
    width = quotient(extent, bins)
    count = samples if samples > 0 else jnp.ceil(width)
    gap, edges = width / jnp.maximum(count, 1), start + width * jnp.arange(bins, dtype=start.dtype)[:, None]
    numbers = jnp.arange(samples if samples > 0 else 2 * length + 5, dtype=start.dtype)
    if samples <= 0:  # Their count is data. They lie over half a pixel apart, so only that many can hit.
        numbers += jnp.maximum(jnp.floor((-1 - edges) / jnp.maximum(gap, 0.5)) - 1, 0)
    points = edges + (numbers + 0.5) * gap
    counted = (numbers < count) & (points >= -1) & (points <= length)
    nearness = 1 - jnp.abs(points.clip(0, length - 1)[..., None] - jnp.arange(length, dtype=start.dtype))
    return jnp.where(counted[..., None], nearness.clip(0), 0).sum(1) / jnp.maximum(count, 1)


@rule("torchvision::roi_align", promote="result")
def _roi_align(x: Array, regions: Array, scale: float, *options: Any) -> Array:
    height, width, samples, aligned = options

    def align(image: Array, box: Array) -> Array:
        start, stop = box * scale - 0.5 * aligned
        extent = stop - start if aligned else jnp.maximum(stop - start, 1)
        rows = _bin_weights(start[1], extent[1], height, samples, image.shape[1])
        columns = _bin_weights(start[0], extent[0], width, samples, image.shape[2])
        return jnp.einsum("chw,ih,jw->cij", image, rows, columns)

    return _each_region(align, x, regions)


@rule("torchvision::_roi_align_backward", promote="result")
def _roi_align_backward(grad: Array, regions: Array, *options: Any, out: Any) -> Array:
    settings = *options[:3], *options[7:]
    return pull_back(lambda x: _roi_align(x, regions, *settings), [jnp.zeros(out.shape, grad.dtype)], grad)[0]


@rule("torchvision::roi_pool")
def _roi_pool(x: Array, regions: Array, scale: float, height: int, width: int) -> tuple[Array, Array]:
    def members(start: Array, stop: Array, bins: int, length: int) -> Array:
        """bool [bins, length]"""
        size = quotient(jnp.maximum(stop - start + 1, 1), bins)
        edges, pixels = size * jnp.arange(bins + 1, dtype=size.dtype)[:, None], jnp.arange(length) - start
        return (pixels >= jnp.floor(edges[:-1])) & (pixels < jnp.ceil(edges[1:]))

    def pool(image: Array, box: Array) -> tuple[Array, Array]:
        start, stop = lax.round(box * scale)
        rows = members(start[1], stop[1], height, image.shape[1])
        columns = members(start[0], stop[0], width, image.shape[2])
        by_column = jnp.where(columns, lax.stop_gradient(image)[:, :, None], -jnp.inf)  # [c, h, bins, w]
        row = jnp.where(rows[:, :, None], by_column.max(3)[:, None], -jnp.inf).argmax(2)
        places = row * image.shape[2] + jnp.take_along_axis(by_column.argmax(3), row, 1)
        filled = rows.any(1)[:, None] & columns.any(1)
        values = jax.vmap(lambda channel, places: channel.ravel()[places])(image, places)
        return jnp.where(filled, values, 0), jnp.where(filled, places, -1)

    return _each_region(pool, x, regions)


@rule("torchvision::_roi_pool_backward")
def _roi_pool_backward(grad: Array, regions: Array, places: Array, *_: Any, out: Any) -> Array:
    flat = jnp.zeros((*out.shape[:2], math.prod(out.shape[2:])), grad.dtype)
    images, channels = regions[:, 0, None, None, None].astype(jnp.int32), jnp.arange(out.shape[1])
    targets = flat.at[images, channels[:, None, None], places]
    return targets.add(grad, wrap_negative_indices=False).reshape(out.shape)
