"""The leaves of a JAX tree, under dotted names."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.interop.jax import arrays

T = TypeVar("T")


def name_of(path: Sequence[Any]) -> str:
    """The dotted name of a key path, from JAX's tree functions or torch's."""
    return ".".join(
        str(next(getattr(key, field) for field in ("key", "idx", "name") if hasattr(key, field)))
        for key in path
    )


def unique(items: Iterable[tuple[str, T]]) -> dict[str, T]:
    named: dict[str, T] = {}
    for name, item in items:
        if name in named:
            raise InputError(f"Two arrays have the name {name}.")
        named[name] = item
    return named


def named(tree: Any) -> dict[str, Any]:
    return unique((name_of(path), leaf) for path, leaf in jax.tree_util.tree_leaves_with_path(tree))


def map_named(fn: Callable[[str, Any], Any], tree: Any) -> Any:
    return jax.tree_util.tree_map_with_path(lambda path, leaf: fn(name_of(path), leaf), tree)


def outline(leaf: Any, name: str) -> Tensor:
    """A tensor with no data and the leaf's shape and dtype. The leaf may be from `jax.eval_shape`."""
    if not hasattr(leaf, "dtype"):
        return arrays.to_tensor(leaf, name).to("meta")
    return torch.empty(leaf.shape, dtype=arrays.torch_dtype(leaf.dtype, name), device="meta")


def filled(like: Any, tensors: Mapping[str, Tensor]) -> Any:
    """`like` with copies of the tensors in place of the leaves they name, placed as those leaves are."""

    def fill(name: str, leaf: Any) -> Any:
        if name not in tensors:
            return leaf
        sharding = getattr(leaf, "sharding", None)
        on_host = sharding is not None and all(device.platform != "gpu" for device in sharding.device_set)
        array = arrays.to_array(tensors[name].cpu() if on_host else tensors[name], name)
        return array if sharding is None else jax.device_put(array, sharding)

    return map_named(fill, like)
