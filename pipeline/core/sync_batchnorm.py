"""BatchNorm over the examples of all processes, for any BatchNorm subclass, on any backend."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pipeline.core import parallel

_active = threading.Event()  # Not thread-local: on a GPU, autograd recomputes on threads of its own.


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return parallel.sum_one(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is needed for the backward pass."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return parallel.sum_one(grad)


def batch_sum(tensor: Tensor) -> Tensor:
    """For a norm layer of one's own: sums a statistic over the processes if BatchNorm is synchronised."""
    return _SumOverProcesses.apply(tensor) if _active.is_set() else tensor


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    local_var, local_mean = torch.var_mean(values, [0, *range(2, input.ndim)], correction=0)
    # Raw moments let one collective suffice; float64 keeps their difference accurate.
    local_mean = local_mean.double()
    moments = torch.stack([torch.ones_like(local_mean), local_mean, local_var + local_mean**2])
    count, total, squares = _SumOverProcesses.apply(moments * (input.numel() // input.shape[1]))
    mean = total / count
    var = (squares / count - mean**2).clamp(min=0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((var * count / (count - 1)).to(running_var.dtype), momentum)
    per_channel = (-1,) + (1,) * (input.ndim - 2)
    scale = torch.rsqrt(var + eps).to(values.dtype)
    scale = scale if weight is None else scale * weight
    output = (values - mean.to(values.dtype).view(per_channel)) * scale.view(per_channel)
    return (output if bias is None else output + bias.view(per_channel)).to(input.dtype)


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


def _redirected(forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _Redirect():
            return forward(*args, **kwargs)

    return call


@contextlib.contextmanager
def synchronised(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Wraps each layer's own `forward`, so subclasses and activation checkpointing are covered too."""
    layers = [module for module in modules if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    patches = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        vars(layer)["forward"] = _redirected(layer.forward)
    _active.set()
    try:
        yield
    finally:
        _active.clear()
        for layer, patch in zip(layers, patches, strict=True):
            del vars(layer)["forward"]
            if patch is not None:
                vars(layer)["forward"] = patch
