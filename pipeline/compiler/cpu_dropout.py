"""Cheaper dropout masks for steps that Inductor compiles for a CPU.

Inductor runs a scalar Philox round for every element, which costs twice what eager dropout does. One draw
of torch's generator has bits enough for four elements.
"""

import torch
from torch import Tensor

_LEVELS = 2**16
_MIN_SHARE = 0.01  # Nearer to 0 or 1, rounding the rate to 16 bits would begin to show.


@torch.library.custom_op("purestep::keep_mask", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _keep_mask(like: Tensor, rate: float) -> Tensor:
    draws = torch.empty(like.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    return draws.view(torch.int16)[: like.numel()].view(like.shape) >= round(rate * _LEVELS) - _LEVELS // 2


@_keep_mask.register_fake
def _(like: Tensor, rate: float) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.bool)


def _dropout(x: Tensor, rate: float, train: bool) -> tuple[Tensor, Tensor]:
    mask = _keep_mask(x, rate)
    return x * mask * (1 / (1 - rate)), mask


def use_cheap_masks(graph: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Rewrites the graph's dropout on the CPU, in place."""
    for node in list(
        graph.graph.find_nodes(op="call_function", target=torch.ops.aten.native_dropout.default)
    ):
        _, rate, train = node.args
        if train is not False and node.meta["val"][0].is_cpu and _MIN_SHARE <= rate <= 1 - _MIN_SHARE:
            node.target = _dropout
    graph.recompile()
    return graph
