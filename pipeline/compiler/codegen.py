"""Hands a traced graph to Inductor, in a form that PyTorch's disk cache knows again in another process."""

import platform
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.compiler.cpu_dropout import use_cheap_masks
from pipeline.compiler.cpu_pooling import keep_pooling_kernels

_SMALL_WORK = 2**19  # Elements of the largest tensor, times the threads that could share it.


def compile_graph(
    graph: torch.fx.GraphModule, inputs: list[Tensor], fingerprint: str
) -> Callable[..., Sequence[Tensor]]:
    """The cache's own key leaves out the values of the graph's constants, so `fingerprint` must cover them.

    The cache is skipped for a graph that calls a Python function, so the rewrites must leave operators only.
    """
    from torch._inductor import config, standalone_compile

    from pipeline.compiler import cpp_units

    options: dict[str, Any] = {"triton.autotune_at_compile_time": config.triton.autotune_at_compile_time}
    if _too_small_to_share(graph):
        options["cpp.threads"] = 1
    # Every compiler that builds PyTorch's headers knows AVX, and trying each kind out takes seconds.
    trusted = platform.machine() == "x86_64" and config.cpp.vec_isa_ok is None
    with (
        torch.no_grad(),
        config.patch({"cpp.vec_isa_ok": True} if trusted else {}),
        torch.compiler.config.patch(cache_key_tag=torch.compiler.config.cache_key_tag + fingerprint),  # type: ignore[attr-defined]
        cpp_units.gathering(),
    ):
        return standalone_compile(
            keep_pooling_kernels(use_cheap_masks(graph)),
            [*inputs],
            dynamic_shapes="from_example_inputs",
            options={"config_patches": options},
        )


def _too_small_to_share(graph: torch.fx.GraphModule) -> bool:
    """Whether threads would cost the generated CPU kernels more, in waits and atomic sums, than they save."""
    values = pytree.tree_leaves([node.meta.get("val") for node in graph.graph.nodes if node.users])
    sizes = [value.numel() for value in values if isinstance(value, Tensor)]
    return all(isinstance(size, int) and size * torch.get_num_threads() <= _SMALL_WORK for size in sizes)
