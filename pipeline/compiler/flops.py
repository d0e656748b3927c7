"""Counts the arithmetic of matrix products, convolutions, attention and recurrent layers.

A multiplication and an addition are two operations. Elementwise work is left out, as is usual. torch's own
counter decomposes operators, which would change a real step, and does not know the fused CPU kernels.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
"""The place of each one's left factor among its arguments."""
_RECURRENT = ("mkldnn_rnn_layer", "_cudnn_rnn", "recurrent_layer")


def of_call(func: Any, args: Sequence[Any], result: Any) -> int:
    name, backward = _kind(func)
    if name in _PRODUCTS:
        return 2 * result.numel() * args[_PRODUCTS[name]].shape[-1]
    if name == "convolution":
        outputs, inputs, weight = args[:3] if backward else (result, *args[:2])
        transposed, passes = (args[7], sum(args[-1][:2])) if backward else (args[6], 1)
        return 2 * passes * (inputs if transposed else outputs).numel() * weight.shape[1:].numel()
    if name.startswith("_scaled_dot_product"):
        query, key, value = args[1:4] if backward else args[:3]
        return (
            (4 if backward else 2)
            * query.shape[:-1].numel()
            * key.shape[-2]
            * (key.shape[-1] + value.shape[-1])
        )
    if name in _RECURRENT:
        inputs, *others = (leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor))
        matrices = others[:2] if name == "mkldnn_rnn_layer" else args[1]
        weights = sum(matrix.numel() for matrix in matrices if matrix.ndim == 2)
        return (4 if backward else 2) * inputs.shape[:-1].numel() * weights
    return 0


@functools.cache
def _kind(func: Any) -> tuple[str, bool]:
    """The name of the forward operator, and whether this is its backward."""
    name = func.overloadpacket.__name__ if isinstance(func, torch._ops.OpOverload) else ""
    return name.removesuffix("_backward"), name.endswith("_backward")


def of_graph(graph: torch.fx.GraphModule) -> int:
    def value(node: torch.fx.Node) -> Any:
        return node.meta.get("val")

    calls = (node for node in graph.graph.nodes if node.op == "call_function")
    return sum(of_call(node.target, torch.fx.map_arg(node.args, value), value(node)) for node in calls)


class Counter(TorchDispatchMode):
    """Counts the calls that pass through it, and leaves them as they are."""

    supports_higher_order_operators = True
    flops = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A part of the model that is under torch.compile stays compiled."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The default would import Dynamo, which takes over a second."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.note(func, args, result)
        return result

    def note(self, func: Any, args: Sequence[Any], result: Any) -> None:
        if not any(isinstance(value, Tensor) and value.is_nested for value in args):  # These have no shape.
            self.flops += of_call(func, args, result)
