"""A bidirectional LSTM over padded sequences, with shapes that do not depend on their lengths."""

import torch
from torch import Tensor, nn

from pipeline.compiler.recurrent_ops import in_one_block, opaque_layer
from pipeline.core import modes

_STEP_MULTIPLE = 16  # The fused kernel keeps a plan for each length that it has seen.


def take_steps(sequences: Tensor, index: Tensor) -> Tensor:
    """[rows, steps, width] at `index` [rows, n] -> [rows, n, width]."""
    return sequences.gather(1, index[..., None].expand(-1, -1, sequences.shape[2]))


def reverse_steps(sequences: Tensor, mask: Tensor) -> Tensor:
    """Reverses the real steps of [rows, steps, width], which `mask` marks and which come first."""
    steps = torch.arange(mask.shape[1], device=mask.device)
    return take_steps(sequences, torch.where(mask, mask.sum(1, keepdim=True) - 1 - steps, steps))


class _Direction(nn.Module):
    """One layer in one direction, with `nn.LSTM`'s weights and kernel.

    `nn.LSTM` itself moves its weights to new memory on a GPU whenever it is handed other ones.
    """

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        shapes = {"weight_ih": (inputs,), "weight_hh": (width,), "bias_ih": (), "bias_hh": ()}
        self.names, self.width = tuple(shapes), width
        for name, shape in shapes.items():
            values = torch.empty(4 * width, *shape).uniform_(-(width**-0.5), width**-0.5)
            self.register_parameter(name, nn.Parameter(values))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        weights = [getattr(self, name) for name in self.names]
        x = x.to(weights[0].dtype)
        start = (x.new_zeros(1, len(x), self.width),) * 2
        if x.is_cpu and modes.is_tracing():
            # A compiled step's batch is padded to a bucket, and a CPU can skip that padding for free.
            steps = -(-mask.sum(1).max() // _STEP_MULTIPLE) * _STEP_MULTIPLE
            return opaque_layer("lstm", [x.transpose(0, 1), *start, *weights], True, steps)[0].transpose(0, 1)
        if x.is_cuda:  # cuDNN warns at each call unless the weights are in one block of memory.
            weights = in_one_block(weights)
        with torch.autocast("cpu", enabled=False):  # Many processors have no half-precision LSTM kernel.
            return torch.lstm(x, start, weights, True, 1, 0.0, torch.is_grad_enabled(), False, True)[0]


class BiLSTM(nn.Module):
    """As `nn.LSTM(bidirectional=True)` on packed sequences: each row runs back from its last real step."""

    def __init__(self, inputs: int, width: int, layers: int, dropout: float = 0.0) -> None:
        super().__init__()
        sizes = [inputs] + [2 * width] * (layers - 1)
        self.forwards = nn.ModuleList(_Direction(size, width) for size in sizes)
        self.backwards = nn.ModuleList(_Direction(size, width) for size in sizes)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """[rows, steps, inputs] -> [rows, steps, 2 * width]. Steps where `mask` is False are arbitrary."""
        for layer, (forward, backward) in enumerate(zip(self.forwards, self.backwards, strict=True)):
            x = self.dropout(x) if layer else x
            backwards = reverse_steps(backward(reverse_steps(x, mask), mask), mask)
            x = torch.cat([forward(x, mask), backwards], dim=-1)
        return x
