"""Modulated deformable convolution, also where the gradient must repeat to the bit."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchvision.ops import deform_conv2d

from pipeline.nn.determinism import must_be_deterministic


def deformable_conv(conv: nn.Conv2d, x: Tensor, shifts: Tensor, gates: Tensor) -> Tensor:
    """`conv(x)`, with each tap moved and weighted at each place of the output.

    Args:
        x: [b, channels, height, width].
        shifts: [b, 2 * taps, h, w] on the output's grid: for each tap, pixels down and then right.
        gates: [b, taps, h, w].
    """
    if must_be_deterministic(x):
        # The samples are 45 times the size of a 3 x 3 layer's input, so the backward pass takes them again.
        return checkpoint(_by_indexing, conv, x, shifts, gates, use_reentrant=False, preserve_rng_state=False)
    # On a GPU, autocast runs the kernel in float32. On a CPU, it would leave the inputs' dtypes mixed.
    x, shifts, gates = (tensor.to(conv.weight.dtype) for tensor in (x, shifts, gates))
    return deform_conv2d(x, shifts, conv.weight, conv.bias, conv.stride, conv.padding, mask=gates)


def _by_indexing(conv: nn.Conv2d, x: Tensor, shifts: Tensor, gates: Tensor) -> Tensor:
    """Torchvision's result from `index_select`, whose gradient torch can sum in a fixed order."""
    images, channels, height, width = x.shape
    gates = gates.permute(0, 2, 3, 1).unflatten(-1, conv.kernel_size)  # [b, h, w, tap row, tap column]
    down, right = shifts.permute(0, 2, 3, 1).unflatten(-1, (*conv.kernel_size, 2)).unbind(-1)
    rows = _neighbours(_tap_places(conv, 0, gates)[:, None, :, None], down, height)
    columns = _neighbours(_tap_places(conv, 1, gates)[:, None, :], right, width)
    pixels = x.permute(0, 2, 3, 1).reshape(-1, channels)
    first_rows = height * torch.arange(images, device=x.device).view(-1, 1, 1, 1, 1)
    samples = sum(
        pixels.index_select(0, ((first_rows + row) * width + column).flatten())
        * (gates * row_weight * column_weight).reshape(-1, 1)
        for (row, row_weight), (column, column_weight) in itertools.product(rows, columns)
    )
    assert isinstance(samples, Tensor)
    kernel = conv.weight.permute(0, 2, 3, 1).flatten(1)
    return F.linear(samples.reshape(*gates.shape[:3], -1), kernel, conv.bias).permute(0, 3, 1, 2)


def _tap_places(conv: nn.Conv2d, axis: int, gates: Tensor) -> Tensor:
    """int64 [outputs, taps] along one axis: the input pixel that each unshifted tap reads."""
    outputs, taps = (torch.arange(gates.shape[first + axis], device=gates.device) for first in (1, 3))
    return outputs[:, None] * conv.stride[axis] - int(conv.padding[axis]) + taps


def _neighbours(places: Tensor, shifts: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """The pixel before and after each shifted place, with its linear weight, which is 0 off the map."""
    whole = shifts.detach().floor()
    before, share = places + whole.long(), shifts - whole
    return [
        (pixel.clamp(0, size - 1), weight * ((pixel >= 0) & (pixel < size)))
        for pixel, weight in ((before, 1 - share), (before + 1, share))
    ]
