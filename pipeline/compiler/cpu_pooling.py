"""Keeps torch's own max-pooling kernels in steps that Inductor compiles for a CPU, whose loops are slower."""

from typing import Any

import torch
from torch import Tensor

_ATEN = torch.ops.aten


def _pool(
    x: Tensor, size: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil: bool
) -> tuple[Tensor, Tensor]:
    return _ATEN.max_pool2d_with_indices(x, size, stride, padding, dilation, ceil)


def _unpool(
    grad: Tensor,
    x: Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil: bool,
    indices: Tensor,
) -> Tensor:
    return _ATEN.max_pool2d_with_indices_backward(grad, x, size, stride, padding, dilation, ceil, indices)


_POOL = torch.library.custom_op("purestep::max_pool", _pool, mutates_args=())
_UNPOOL = torch.library.custom_op("purestep::max_pool_backward", _unpool, mutates_args=())
_POOL.register_fake(_pool)
_UNPOOL.register_fake(_unpool)


def _with_defaults(
    x: Any,
    size: list[int],
    stride: list[int] | None = None,
    padding: list[int] | None = None,
    dilation: list[int] | None = None,
    ceil: bool = False,
) -> tuple[Any, ...]:
    return x, size, stride or size, padding or [0], dilation or [1], ceil


def keep_pooling_kernels(graph: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Rewrites the graph's max-pooling on the CPU, in place."""
    targets = {
        _ATEN.max_pool2d_with_indices.default: torch.ops.purestep.max_pool.default,
        _ATEN.max_pool2d_with_indices_backward.default: torch.ops.purestep.max_pool_backward.default,
    }
    for node in graph.graph.nodes:
        if node.target in targets and node.args[0].meta["val"].is_cpu:
            if node.target is _ATEN.max_pool2d_with_indices.default:
                node.args = _with_defaults(*node.args)
            node.target = targets[node.target]
    graph.recompile()
    return graph
