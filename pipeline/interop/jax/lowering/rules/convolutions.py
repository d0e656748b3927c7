"""Convolutions of any rank: grouped, dilated, transposed and deformable."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pipeline.interop.jax.lowering.registry import rule
from pipeline.interop.jax.lowering.rules.common import per_axis, pull_back
from pipeline.interop.jax.lowering.rules.resampling import interpolate


@rule("convolution")
def _convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    rank = weight.ndim - 2
    stride, padding, dilation, extra = (
        per_axis(v, rank) for v in (stride, padding, dilation, output_padding)
    )
    pairs, spacing = [(width, width) for width in padding], None
    if transposed:  # An ordinary convolution of the spread-out input with the mirrored kernel.
        kernel = weight.shape[2:]
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(-1, weight.shape[2], *kernel), range(2, rank + 2))
        margins = [d * (k - 1) - p for d, k, p in zip(dilation, kernel, padding, strict=True)]
        pairs = [(margin, margin + more) for margin, more in zip(margins, extra, strict=True)]
        stride, spacing = (1,) * rank, stride
    y = lax.conv_general_dilated(x, weight, stride, pairs, spacing, dilation, feature_group_count=groups)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


@rule("convolution_backward")
def _convolution_backward(grad: Array, x: Array, weight: Array, _: Any, *options: Any) -> list[Array | None]:
    *geometry, wanted = options
    grads = pull_back(lambda x, weight: _convolution(x, weight, None, *geometry), [x, weight], grad)
    grads = *grads, grad.sum((0, *range(2, grad.ndim)))
    return [part if keep else None for part, keep in zip(grads, wanted, strict=True)]


@rule("torchvision::deform_conv2d")
def _deform_conv2d(x: Array, weight: Array, offset: Array, mask: Array, bias: Array, *options: Any) -> Array:
    stride, padding, dilation = options[0:2], options[2:4], options[4:6]
    groups, offset_groups, masked = options[6:]
    rows, kernel, size = x.shape[0], weight.shape[2:], offset.shape[2:]
    offset = offset.reshape(rows, offset_groups, *kernel, 2, *size)
    taps = jnp.indices((*kernel, *size), offset.dtype, sparse=True)
    points = [
        offset[:, :, :, :, axis] + taps[axis] * dilation[axis] + taps[2 + axis] * stride[axis] - padding[axis]
        for axis in (0, 1)
    ]
    maps = x.reshape(rows, offset_groups, -1, *x.shape[2:])
    columns = jax.vmap(jax.vmap(interpolate))(maps, points)  # [rows, offset groups, channels, *kernel, *size]
    if masked:
        columns *= mask.reshape(rows, offset_groups, 1, *kernel, *size)
    columns = columns.reshape(rows, groups, weight[0].size, *size)
    y = jnp.einsum("ngkhw,gok->ngohw", columns, weight.reshape(groups, -1, weight[0].size))
    return y.reshape(rows, len(weight), *size) + bias[:, None, None]


@rule("torchvision::_deform_conv2d_backward")
def _deform_conv2d_backward(grad: Array, *args: Any) -> tuple[Array, ...]:
    return pull_back(lambda *tensors: _deform_conv2d(*tensors, *args[5:]), args[:5], grad)
