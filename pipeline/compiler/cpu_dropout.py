"""Cheaper dropout masks for steps that Inductor compiles for a CPU.

Inductor runs a scalar Philox round for every element, which costs twice what eager dropout does. One draw
of torch's generator has bits enough for four elements.
"""

import operator

import torch
from torch import Tensor

_ATEN = torch.ops.aten
_LEVELS = 2**16
_MIN_SHARE = 0.01  # Nearer to 0 or 1, rounding the rate to 16 bits would begin to show.


def _keep_mask(like: Tensor, rate: float) -> Tensor:
    draws = torch.empty(like.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    # NumPy compares small integers several times as fast as torch.
    keep = draws.numpy().view("int16")[: like.numel()] >= round(rate * _LEVELS) - _LEVELS // 2
    # Inductor turns bytes into floats a vector at a time, but booleans one by one.
    return torch.from_numpy(keep.view("uint8").reshape(like.shape))


# `custom_op` would wrap each call in more Python than a small mask takes to draw.
_LIBRARY = torch.library.Library("purestep", "FRAGMENT")
_LIBRARY.define("keep_mask(Tensor like, float rate) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
_LIBRARY.impl("keep_mask", _keep_mask, "CPU")
torch.library.register_fake(
    "purestep::keep_mask", lambda like, rate: like.new_empty(like.shape, dtype=torch.uint8), lib=_LIBRARY
)


def use_cheap_masks(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Rewrites the graph's dropout on the CPU, in place."""
    graph = module.graph
    for node in list(graph.find_nodes(op="call_function", target=_ATEN.native_dropout.default)):
        x, rate, train = node.args
        if train is not False and node.meta["val"][0].is_cpu and _MIN_SHARE <= rate <= 1 - _MIN_SHARE:
            with graph.inserting_before(node):
                mask = graph.call_function(torch.ops.purestep.keep_mask.default, (x, rate))
                kept = graph.call_function(_ATEN.mul.Tensor, (x, mask))
                scaled = graph.call_function(_ATEN.mul.Tensor, (kept, 1 / (1 - rate)))
                results = scaled, graph.call_function(_ATEN.ne.Scalar, (mask, 0))
            for item in list(node.users):
                assert item.target is operator.getitem
                for user in list(item.users) if item.args[1] else ():
                    if user.target is _ATEN.native_dropout_backward.default:
                        user.replace_input_with(item, mask)
                item.replace_all_uses_with(results[item.args[1]])
                graph.erase_node(item)
            graph.erase_node(node)
    module.recompile()
    return module
