"""A frozen 3 x 3 convolution on a CPU, by Winograd's algorithm.

A plain convolution already runs at the processor's peak, so only fewer multiplications make it faster.
The algorithm makes 4 x 4 outputs from 6 x 6 inputs with 36 of them for each pair of channels, where the
plain way takes 144.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_OUTPUTS, _INPUTS = 4, 6  # The sides of a tile.
_POINTS = (0, 1, -1, 0.5, -2)  # Where the polynomials are evaluated, besides infinity.
_LEAST_CHANNELS = 128  # With fewer, transforming the tiles costs more than it saves.


def suits(conv: nn.Conv2d) -> bool:
    shape = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    wide = min(conv.in_channels, conv.out_channels) >= _LEAST_CHANNELS
    return (
        wide and shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros") and conv.weight.dtype == torch.float32
    )


class WinogradConv:
    """A 3 x 3 convolution with a stride and a padding of 1. Its weights take four times the memory."""

    def __init__(self, conv: nn.Conv2d) -> None:
        to_filter, self.to_tile, self.to_output = (
            torch.kron(matrix, matrix).to(conv.weight)
            for matrix in (
                _evaluation(3),
                _evaluation(_INPUTS).inverse().T.contiguous(),
                _evaluation(_OUTPUTS).T.contiguous(),
            )
        )
        filters = to_filter @ conv.weight.detach().permute(2, 3, 1, 0).reshape(9, -1)
        # They go to `bmm`. oneDNN's packed weights suit only some input sizes and thread counts, and for
        # the others it repacks them at every call, which takes a hundred times as long as multiplying.
        self.filters = filters.view(_INPUTS**2, conv.in_channels, conv.out_channels)
        self.bias = None if conv.bias is None else conv.bias.detach()

    def __call__(self, x: Tensor) -> Tensor:
        """[images, channels, height, width], and the same with the channels last in memory."""
        images, channels, height, width = x.shape
        below, right = -height % _OUTPUTS, -width % _OUTPUTS
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + right, 1, 1 + below))
        tiles = padded.unfold(1, _INPUTS, _OUTPUTS).unfold(2, _INPUTS, _OUTPUTS)
        values = self.to_tile @ tiles.movedim((4, 5), (0, 1)).reshape(_INPUTS**2, -1)
        products = values.view(_INPUTS**2, -1, channels).bmm(self.filters)
        y = (self.to_output @ products.flatten(1)).view(_OUTPUTS, _OUTPUTS, *tiles.shape[:3], -1)
        y = y.movedim((0, 1), (2, 4)).reshape(images, height + below, width + right, -1)[:, :height, :width]
        return (y if self.bias is None else y.add_(self.bias)).contiguous().permute(0, 3, 1, 2)


def _evaluation(coefficients: int) -> Tensor:
    """float64 [6, coefficients]: from a polynomial's coefficients to its values at the points."""
    powers = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(coefficients)
    return torch.cat([powers, torch.eye(coefficients, dtype=torch.float64)[-1:]])
