"""`to_jax` and `from_jax`: states, batches and other trees, with their names and axis order kept."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from pipeline.core import state_tree
from pipeline.core.batches import MicroBatches
from pipeline.core.errors import InputError
from pipeline.core.sharding import gather_state
from pipeline.core.state import TrainState
from pipeline.interop import states
from pipeline.interop.jax import arrays, leaves

# A step must still be able to tell micro-batches from a batch that is a tuple.
jax.tree_util.register_pytree_with_keys(
    MicroBatches,
    lambda parts: ([(jax.tree_util.SequenceKey(place), part) for place, part in enumerate(parts)], None),
    lambda _, parts: MicroBatches(parts),
)


def to_jax(tree: Any, *, copy: bool = True) -> Any:
    """A tree of tensors as JAX arrays on the same devices; a `TrainState` as the dicts of its checkpoint.

    Unless JAX is in 64-bit mode, int64 becomes int32 if its values fit, and float64 is refused.

    Args:
        copy: If false, arrays share the tensors' memory where they can, so a donating step changes them.
    """

    def convert(name: str, leaf: Any) -> Any:
        if isinstance(leaf, TrainState):
            return _state_to_jax(leaf, copy)
        if isinstance(leaf, nn.Module) or dataclasses.is_dataclass(leaf):
            raise InputError(
                f"{name} is a {type(leaf).__name__}, not a tree of tensors. Pass a dict of them."
            )
        if arrays.is_array(leaf) and not isinstance(leaf, jax.Array):
            leaf = arrays.to_tensor(leaf, name)
        return arrays.to_array(leaf, name, copy=copy) if isinstance(leaf, Tensor) else leaf

    return _map_named(convert, tree, plain=True)


def from_jax(tree: Any, like: Any = None, *, copy: bool = True) -> Any:
    """A tree of JAX or NumPy arrays as tensors on the same devices.

    Args:
        like: A `TrainState` or a tree of tensors. The result gets its structure, devices and 64-bit
            integers; any other difference in names, shapes or dtypes is refused.
        copy: If false, tensors share the JAX arrays' memory and must not be changed. A state is always
            copied, because donating steps change it.
    """
    if like is None:
        return leaves.map_named(
            lambda name, leaf: (
                arrays.to_tensor(leaf, name or _ROOT, copy=copy) if arrays.is_array(leaf) else leaf
            ),
            tree,
        )
    if isinstance(like, TrainState):
        return _state_from_jax(leaves.named(tree), like)
    slots: list[tuple[str, Any]] = []
    _map_named(lambda name, leaf: slots.append((name, leaf)), like, plain=True)
    if any(isinstance(leaf, TrainState) for _, leaf in slots):
        raise InputError("from_jax takes a TrainState as `like` on its own, not inside another tree.")
    expected = leaves.unique((name, leaf) for name, leaf in slots if isinstance(leaf, Tensor))
    others = {name for name, _ in slots} - expected.keys()
    found = {name or _ROOT: leaf for name, leaf in leaves.named(tree).items()}
    tensors = _tensors({name: leaf for name, leaf in found.items() if name not in others}, expected, copy)
    state_tree.require_same_layout(tensors, expected, "The JAX tree", target="`like`")
    return _map_named(
        lambda name, leaf: tensors[name].to(leaf.device) if name in tensors else found.get(name, leaf),
        like,
        plain=False,
    )


_ROOT = "the value"


def _map_named(fn: Callable[[str, Any], Any], tree: Any, plain: bool, above: tuple[Any, ...] = ()) -> Any:
    """`fn(name, leaf)` over a torch tree. With `plain`, its containers become ones that JAX knows."""

    def is_foreign(node: Any) -> bool:
        return isinstance(node, Mapping | MicroBatches) and type(node) is not dict

    def visit(path: tuple[Any, ...], node: Any) -> Any:
        if not is_foreign(node):
            return fn(leaves.name_of((*above, *path)) or _ROOT, node)
        content = dict(node) if isinstance(node, Mapping) else tuple(node)
        mapped = _map_named(fn, content, plain, (*above, *path))
        if (plain and isinstance(node, Mapping)) or hasattr(node, "default_factory"):
            return mapped
        return type(node)(mapped)

    return pytree.tree_map_with_path(
        visit, tree, is_leaf=lambda node: is_foreign(node) or isinstance(node, TrainState)
    )


def _state_to_jax(state: TrainState, copy: bool) -> dict[str, Any]:
    state = gather_state(state)
    tensors = {**state_tree.named_tensors(state), **states.prefixed("frozen", state.frozen)}
    step, seed = tensors.pop("step"), tensors.pop("rng")
    # A seed has 64 bits. Its two halves are the raw JAX key for that seed.
    words = torch.stack([seed >> 32, seed], -1).to(torch.uint32)
    # These two live on the host. Left uncommitted, they follow the others to their device.
    on_host = {
        name: jax.numpy.array(np.asarray(arrays.to_array(tensor, name)))
        for name, tensor in {"step": step, "rng": words}.items()
    }
    converted = {name: arrays.to_array(tensor, name, copy=copy) for name, tensor in tensors.items()}
    return state_tree.nest({**on_host, **converted})


def _state_from_jax(found: dict[str, Any], like: TrainState) -> TrainState:
    frozen = states.prefixed("frozen", like.frozen)
    changing = state_tree.named_tensors(gather_state(like))
    if arrays.is_key(found.get("rng")):
        found["rng"] = jax.random.key_data(found["rng"])
    tensors = _tensors(found, {**changing, **frozen}, copy=True)
    words = tensors.get("rng")
    if words is not None and words.dtype == torch.uint32 and words.shape == (*like.rng.shape, 2):
        tensors["rng"] = words[..., 0].long() << 32 | words[..., 1].long()
    # A checkpoint's tree has no empty arrays, and may keep its frozen weights elsewhere.
    tensors = {**{name: old for name, old in changing.items() if not old.numel()}, **frozen, **tensors}
    state_tree.require_same_layout(tensors, {**changing, **frozen}, "The JAX tree")
    return states.updated(like, tensors)


def _tensors(found: Mapping[str, Any], expected: Mapping[str, Tensor], copy: bool) -> dict[str, Tensor]:
    tensors = {name: arrays.to_tensor(leaf, name, copy=copy) for name, leaf in found.items()}
    return {
        name: arrays.widened(tensor, expected[name].dtype) if name in expected else tensor
        for name, tensor in tensors.items()
    }
