"""torch's LSTM, GRU and RNN layers as two nodes of a traced step: one forward and one backward.

Traced as they are, they unroll into a node for each time step, or reach fused kernels that keep their
workspace only while autograd records. So the forward operator runs the layer under autograd, and attaches
autograd's recording to a one-byte tensor, the ticket, which the graph passes to the backward operator. The
recording is freed with the ticket. If the backward operator finds no recording, it runs the layer again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_KINDS = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_RECORDING = "purestep_recording"
_TAGS = (torch.Tag.cudagraph_unsafe,)


def _state_count(kind: str) -> int:
    return 2 if kind == "lstm" else 1


@contextlib.contextmanager
def _autograd_on() -> Iterator[None]:
    """An operator's kernel runs with autograd switched off in the dispatcher, whatever the grad mode."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def _record(
    kind: str, inputs: list[Tensor], biased: bool, steps: Tensor | None
) -> tuple[list[Tensor], list[Tensor]]:
    """The leaves and outputs of one layer."""
    # The inputs are copied because a compiled graph reuses its buffers. cuDNN needs the weights in one block.
    split = 1 + _state_count(kind)
    x, *states = _own_copies(inputs[:split])
    weights = [weight.detach() for weight in in_one_block(inputs[split:])]
    start, both_ways = states if kind == "lstm" else states[0], len(states[0]) == 2
    with _autograd_on(), torch.autocast(x.device.type, enabled=False):
        leaves = [tensor.requires_grad_() for tensor in (x, *states, *weights)]
        used = x if steps is None else x[: int(steps)]
        y, *ends = getattr(torch, kind)(used, start, weights, biased, 1, 0.0, True, both_ways, False)
        return leaves, [y if steps is None else F.pad(y, (0, 0, 0, 0, 0, len(x) - len(y))), *ends]


def in_one_block(tensors: list[Tensor]) -> list[Tensor]:
    """Copies that lie end to end in memory."""
    parts = torch.cat([tensor.flatten() for tensor in tensors]).split([tensor.numel() for tensor in tensors])
    return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]


def _own_copies(tensors: Any) -> list[Tensor]:
    return [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]


@torch.library.custom_op("purestep::recurrent_layer", mutates_args=(), tags=_TAGS)
def _layer(kind: str, inputs: list[Tensor], biased: bool, steps: Tensor | None) -> list[Tensor]:
    """The output, the last states, and the ticket."""
    recording = _record(kind, inputs, biased, steps)
    ticket = inputs[0].new_zeros(1, dtype=torch.uint8)
    setattr(ticket.untyped_storage(), _RECORDING, recording)
    y, *ends = (output.detach() for output in recording[1])
    # The backward pass reads the recorded output, so the graph gets a copy. Padding has already made one.
    return [*(_own_copies([y]) if steps is None else [y.contiguous()]), *_own_copies(ends), ticket]


@_layer.register_fake
def _(kind: str, inputs: list[Tensor], *_: Any) -> list[Tensor]:
    x, *states = inputs[: 1 + _state_count(kind)]
    shapes = (*x.shape[:2], len(states[0]) * states[0].shape[2]), *(state.shape for state in states)
    return [*(x.new_empty(shape) for shape in shapes), x.new_empty(1, dtype=torch.uint8)]


@torch.library.custom_op("purestep::recurrent_layer_backward", mutates_args=(), tags=_TAGS)
def _layer_backward(
    kind: str, inputs: list[Tensor], biased: bool, steps: Tensor | None, ticket: Tensor, grads: list[Tensor]
) -> list[Tensor]:
    recording = vars(ticket.untyped_storage()).pop(_RECORDING, None)
    leaves, outputs = recording or _record(kind, inputs, biased, steps)
    with _autograd_on():
        x_grad, *others = torch.autograd.grad(outputs, leaves, grads)
    return [x_grad.contiguous(), *_own_copies(others)]  # The two biases may share one gradient.


@_layer_backward.register_fake
def _(kind: str, inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kind: str, biased: bool, steps: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        *outputs, ticket = _layer(kind, list(inputs), biased, steps)
        ctx.kind, ctx.biased = kind, biased
        ctx.save_for_backward(steps, ticket, *inputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        steps, ticket, *inputs = ctx.saved_tensors
        return None, None, None, *_layer_backward(ctx.kind, inputs, ctx.biased, steps, ticket, list(grads))


def opaque_layer(kind: str, inputs: list[Tensor], biased: bool, steps: Tensor | None = None) -> Any:
    """The output and the last states of one layer of `torch.lstm`, `gru`, `rnn_tanh` or `rnn_relu`.

    Args:
        inputs: x [steps, rows, width], the first states, and the weights.
        steps: A scalar that the host reads at each call. Later steps are skipped, and give 0.
    """
    return _Layer.apply(kind, biased, steps, *inputs)


def _stack(
    kind: str,
    x: Tensor,
    start: Any,
    weights: list[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """`torch.lstm` and its kin, a layer at a time, so that the dropout between them is in the graph."""
    x = x.transpose(0, 1) if batch_first else x
    device, count, ends = x.device.type, len(weights) // layers, []
    casts = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if casts else x.dtype
    for layer in range(layers):
        states = [state.chunk(layers)[layer] for state in (start if kind == "lstm" else [start])]
        inputs = F.dropout(x, dropout, train) if layer else x, *states, *weights[layer * count :][:count]
        x, *end = opaque_layer(kind, [tensor.to(dtype) for tensor in inputs], biased)
        ends.append(end)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))


class OpaqueRecurrence(TorchFunctionMode):
    """Sends recurrent layers through the operators above, except for packed inputs, whose shapes vary."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _KINDS and len(args) == 9 and isinstance(args[3], bool):
            return _stack(_KINDS[func], *args)
        return func(*args, **(kwargs or {}))
