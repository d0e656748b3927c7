"""A copy of a frozen convolutional network that runs faster on a CPU, and differs only by rounding."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from pipeline.tasks.sgg import winograd

Net = TypeVar("Net", bound=nn.Module)


@torch.no_grad()
def for_cpu(net: Net, example: Tensor) -> Net:
    """A copy with BatchNorm folded, the channels last, and Winograd's algorithm where it pays.

    It is for inference. `example` is any input, which shows how the layers are connected.
    """
    shared = {id(weight): weight for weight in (*net.parameters(), *net.buffers())}
    fast: Any = copy.deepcopy(net, shared)
    norms = _norms_to_fold(fast, example)
    # The layers stay and only their `forward` changes, since timm may collect their outputs by hooks.
    for conv in fast.modules():
        if type(conv) is not nn.Conv2d:
            continue
        if norm := norms.get(conv):
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            norm.forward = lambda x: x
        if winograd.suits(conv):
            conv.forward = winograd.WinogradConv(conv)  # type: ignore[method-assign, assignment]
        else:
            weight = conv.weight.detach().contiguous(memory_format=torch.channels_last)
            conv.weight = nn.Parameter(weight, requires_grad=False)
    return fast


class _Recorder(TorchFunctionMode):
    """Notes each call with its arguments and its result, which so stay alive and keep their ids."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Callable[..., Any], list[Any], Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not Tensor.dim:  # BatchNorm asks for it, and it reads no values.
            self.calls.append((func, pytree.tree_leaves((args, kwargs)), result))
        return result


def _norms_to_fold(net: nn.Module, example: Tensor) -> dict[nn.Module, Any]:
    """Convolution -> the BatchNorm that alone reads its output, where each of the two runs once."""
    with _Recorder() as recorder:
        outputs = net(example)
    reads = Counter(id(value) for _, values, _ in recorder.calls for value in values)
    reads.update(map(id, pytree.tree_leaves(outputs)))
    convs = {id(layer.weight): layer for layer in net.modules() if type(layer) is nn.Conv2d}
    norms = {
        id(layer.running_mean): layer
        for layer in net.modules()
        if type(layer) is nn.BatchNorm2d and layer.track_running_stats and not layer.training
    }
    made_by = {id(result): id(values[1]) for func, values, result in recorder.calls if func is F.conv2d}
    links = [(id(values[0]), id(values[1])) for func, values, _ in recorder.calls if func is F.batch_norm]
    return {
        convs[made_by[x]]: norms[mean]
        for x, mean in links
        if made_by.get(x) in convs and mean in norms and reads[x] == reads[mean] == reads[made_by[x]] == 1
    }
