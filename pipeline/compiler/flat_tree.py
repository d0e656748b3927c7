"""Trees as the flat lists of tensors that a graph takes and returns."""

from collections import UserDict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.core import modes
from pipeline.core.state import TrainState

_SOME_TENSOR = torch.empty(0)
_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)


class FlatTree:
    """A tree's tensors, and all else about it that a graph depends on."""

    def __init__(self, tree: Any) -> None:
        self._leaves, self._spec = pytree.tree_flatten(tree)
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]

    def signature(self) -> Hashable:
        return self._spec, tuple(map(describe, self._leaves))

    def rebuild(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        return self._spec.unflatten(
            [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        )

    def without_values(self) -> "FlatTree":
        self._leaves = [_SOME_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        self.tensors = []
        return self


def describe(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    if not isinstance(leaf, _PLAIN):
        remedy = "; pass dict(batch)" if isinstance(leaf, UserDict) else ""
        raise modes.UntraceableError(f"a {type(leaf).__name__} is not a tree of tensors{remedy}")
    return type(leaf).__name__, leaf


def state_leaves(state: TrainState) -> list[Tensor]:
    """`tree_leaves(state)` without its recursion, which would take a tenth of a small model's step."""
    leaves = [state.step, state.rng, *state.params.values(), *state.buffers.values()]
    for entry in state.opt_state.values():
        leaves.extend(entry.values() if isinstance(entry, dict) else [entry])
    for part in (state.ema, state.loss_scale, state.counters):
        leaves.extend(part.values())
    return [*leaves, *pytree.tree_leaves(state.carry), *state.frozen.values()]
