"""A state as nested dicts of tensors: the layout of checkpoints and of `to_jax`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.core.errors import InputError, listed
from pipeline.core.precision import wide
from pipeline.core.sharded import Sharded
from pipeline.core.state import CHANGING_FIELDS, TrainState


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """{"a.b": x} -> {"a": {"b": x}}."""
    tree: dict[str, Any] = {}
    for name, leaf in flat.items():
        *parents, last = name.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise InputError(f"{name} lies under another array's name.")
        if last in node:
            raise InputError(f"{name} names both an array and a group of arrays.")
        node[last] = leaf
    return tree


def unnest(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """{"a": {"b": x}} -> {"a.b": x}. Two paths that spell one name are refused."""
    flat: dict[str, Any] = {}
    for name, leaf in _walk(tree, ""):
        if name in flat:
            raise InputError(f"Two arrays have the name {name}.")
        flat[name] = leaf
    return flat


def _walk(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, node in tree.items():
        if isinstance(node, Mapping):
            yield from _walk(node, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", node


def named_tensors(state: TrainState) -> dict[str, Tensor]:
    """What training changes, under names such as "opt_state.mu.encoder.0.weight". No frozen weights."""
    state.require_live()
    fields = {name: getattr(state, name) for name in CHANGING_FIELDS}
    return unnest({**fields, "carry": dict(enumerate(pytree.tree_leaves(state.carry)))})


def with_tensors(like: TrainState, tensors: Mapping[str, Tensor], source: str) -> TrainState:
    """`like` with the values of `tensors`, named as by `named_tensors`, on its devices and in its layouts."""
    expected = named_tensors(like)
    # Earlier releases kept the averages of 16-bit weights in 16 bits.
    tensors = {name: wide(tensor) if name.startswith("ema.") else tensor for name, tensor in tensors.items()}
    require_same_layout(tensors, expected, source)
    values = {name: empty_like(old) for name, old in expected.items()}
    for name, value in values.items():
        value.copy_(tensors[name])
    return holding(like, values)


def holding(like: TrainState, values: Mapping[str, Tensor]) -> TrainState:
    """`like` with these very tensors, which have all the names of `named_tensors`."""

    def fill(node: Any, name: str) -> Any:
        if isinstance(node, Mapping):
            return {key: fill(child, f"{name}.{key}") for key, child in node.items()}
        return values[name]

    leaves, structure = pytree.tree_flatten(like.carry)
    fields = {name: fill(getattr(like, name), name) for name in CHANGING_FIELDS if name != "carry"}
    return like.replace(
        **fields, carry=structure.unflatten([values[f"carry.{i}"] for i in range(len(leaves))])
    )


def empty_like(old: Tensor) -> Tensor:
    return (
        torch.empty_like(old) if isinstance(old, Sharded) else old.new_empty_strided(old.shape, old.stride())
    )


def require_same_layout(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], source: str, target: str = "the state"
) -> None:
    """Refuses a missing or extra name and another shape or dtype, by name."""
    problems = []
    if missing := [name for name in expected if name not in found]:
        problems.append(f"it lacks {listed(missing)}")
    if extra := [name for name in found if name not in expected]:
        problems.append(f"{target} has no {listed(extra)}")
    if changed := [
        f"{name} is {_layout(found[name])}, not {_layout(tensor)}"
        for name, tensor in expected.items()
        if name in found and _layout(found[name]) != _layout(tensor)
    ]:
        problems.append(listed(changed, limit=4))
    if problems:
        raise InputError(f"{source} does not fit {target}: {'; '.join(problems)}.")


def _layout(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
