"""Trees as the flat lists of tensors that a graph takes and returns."""

from collections import UserDict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.compiler.unread import Unread, place_of
from pipeline.core import modes
from pipeline.core.deferred import Deferred
from pipeline.core.state import TrainState

_SOME_TENSOR = torch.empty(0)
_SETTINGS = (type(None), bool, int, float, torch.dtype, torch.device)
_PLAIN = (*_SETTINGS, str, bytes)

Field = tuple[Any, ...]
"""The dict keys that lead to a leaf. All the strings of one list are in one field."""


@dataclass
class _Opened:
    """A dict-like wrapper, such as a tokenizer's output, in a form that pytree enters."""

    kind: type
    data: Any


pytree.register_pytree_node(
    _Opened,
    lambda opened: ([opened.data], opened.kind),
    lambda children, kind: kind(*children),
    flatten_with_keys_fn=lambda opened: ([(pytree.SequenceKey(0), opened.data)], opened.kind),
)


def _open(tree: Any) -> Any:
    return pytree.tree_map_only(UserDict, lambda leaf: _Opened(type(leaf), _open(leaf.data)), tree)


class FlatTree:
    """A tree's tensors, and all else about it that a graph depends on."""

    def __init__(self, tree: Any) -> None:
        self._leaves, self._spec = pytree.tree_flatten(tree)
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        if len(self.tensors) < len(self._leaves) and any(isinstance(leaf, UserDict) for leaf in self._leaves):
            tree = _open(tree)
            self._leaves, self._spec = pytree.tree_flatten(tree)
            self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self._tree = tree

    def fields(self) -> list[Field]:
        paths = [path for path, _ in pytree.tree_leaves_with_path(self._tree)]
        return [tuple(key for key in path if not isinstance(key, pytree.SequenceKey)) for path in paths]

    def unread(self, read: Collection[Field]) -> set[int]:
        """The places of the strings and other objects that are not in one of the fields `read`."""
        if len(self.tensors) == len(self._leaves):
            return set()
        places = {n for n, leaf in enumerate(self._leaves) if not isinstance(leaf, (Tensor, *_SETTINGS))}
        fields = self.fields() if places and read else None
        return {place for place in places if fields[place] not in read} if fields else places

    def signature(self, unread: Collection[int] = ()) -> tuple[Any, ...]:
        """Equal for the trees that one graph serves. Of the leaves in `unread`, only the type counts."""
        leaves = enumerate(self._leaves)
        return self._spec, tuple(type(leaf) if place in unread else describe(leaf) for place, leaf in leaves)

    def rebuild(self, tensors: Sequence[Tensor], source: "FlatTree | None" = None) -> Any:
        """The tree with these tensors. A stand-in is replaced by the leaf of `source` that it stands for."""
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        if source and len(leaves) > len(tensors):
            leaves = [source._leaves[place_of(leaf)] if type(leaf) is Unread else leaf for leaf in leaves]
        return self._spec.unflatten(leaves)

    def with_stand_ins(self, tensors: Sequence[Tensor], unread: Collection[int], reads: set[int]) -> Any:
        """The tree with these tensors and with stand-ins, which note in `reads` that they were used."""
        remaining, leaves = iter(tensors), list(self._leaves)
        for place, leaf in enumerate(leaves):
            if place in unread or isinstance(leaf, Tensor):
                leaves[place] = Unread(type(leaf), place, reads) if place in unread else next(remaining)
        return self._spec.unflatten(leaves)

    def without_values(self) -> "FlatTree":
        self._leaves = [_SOME_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        self.tensors, self._tree = [], None
        return self


def describe(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        if isinstance(leaf, Deferred):
            raise modes.UntraceableError("it takes or returns a sharded tensor outside a state")
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    if type(leaf) is Unread:
        return Unread
    if not isinstance(leaf, _PLAIN):
        remedy = "; pass dict(batch)" if isinstance(leaf, UserDict) else ""
        raise modes.UntraceableError(f"a {type(leaf).__name__} is not a tree of tensors{remedy}")
    return type(leaf).__name__, leaf


def state_leaves(state: TrainState) -> list[Tensor]:
    """`tree_leaves(state)`, which itself would take a tenth of a small model's step."""
    if state.settings.parallel.shard_weights:  # These leaves are the shares.
        return pytree.tree_leaves(state)
    leaves = [state.step, state.rng, *state.params.values(), *state.buffers.values()]
    _add_leaves(state.opt_state, leaves)
    for part in (state.ema, state.loss_scale, state.counters):
        leaves.extend(part.values())
    return [*leaves, *pytree.tree_leaves(state.carry), *state.frozen.values()]


def _add_leaves(tree: dict[str, Any], leaves: list[Tensor]) -> None:
    if dict not in map(type, tree.values()):
        return leaves.extend(tree.values())
    for entry in tree.values():
        if type(entry) is dict:
            _add_leaves(entry, leaves)
        else:
            leaves.append(entry)


def key_order(tree: dict[str, Any]) -> Hashable:
    return tuple((key, key_order(entry)) if type(entry) is dict else key for key, entry in tree.items())
