"""Batches as trees of tensors: counting, splitting and moving them."""

import itertools
import zlib
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.core import modes
from pipeline.core.errors import InputError
from pipeline.core.raw import raw_bytes
from pipeline.core.task import Batch

_DIGESTED_ELEMENTS = 2**16  # A larger tensor is sampled.


class MicroBatches(tuple[Batch, ...]):
    """The parts of one update. Their sizes and shapes may differ."""


pytree.register_pytree_node(
    MicroBatches,
    lambda parts: (list(parts), None),
    lambda parts, _: MicroBatches(parts),
    serialized_type_name="pipeline.MicroBatches",
    flatten_with_keys_fn=lambda parts: (
        [(pytree.SequenceKey(n), part) for n, part in enumerate(parts)],
        None,
    ),
)


def map_tensors(fn: Callable[[Tensor], Any], tree: Any) -> Any:
    """`fn` over a tree's tensors. Dict-like wrappers, such as a tokenizer's output, are entered too."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, UserDict):
            return type(leaf)(map_tensors(fn, leaf.data))
        return fn(leaf) if isinstance(leaf, Tensor) else leaf

    return pytree.tree_map(visit, tree)


def to_device(tree: Any, device: torch.device) -> Any:
    return map_tensors(lambda leaf: leaf.to(device, non_blocking=device.type == "cuda"), tree)


def leading_size(batch: Batch) -> int:
    """The length of the first tensor's first axis; 1 for a batch of scalars."""
    for leaf in pytree.tree_leaves(batch):
        if isinstance(leaf, UserDict):
            return leading_size(leaf.data)
        if isinstance(leaf, Tensor) and leaf.ndim:
            return leaf.shape[0]
    return 1


def digest(batch: Batch) -> int:
    """A number that tells batches apart by their tensors and strings."""
    checksum = 0
    for leaf in pytree.tree_leaves(batch):
        if isinstance(leaf, UserDict):
            leaf = digest(leaf.data)
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            values = (torch.func.debug_unwrap(leaf) if modes.is_transformed() else leaf).detach().flatten()
            # An odd stride does not keep to one channel or column of the usual even-sized tensors.
            checksum = zlib.crc32(raw_bytes(values[:: len(values) // _DIGESTED_ELEMENTS | 1]), checksum)
        elif isinstance(leaf, str | int | float):
            checksum = zlib.crc32(ascii(leaf).encode(), checksum)
    return checksum


def take_rows(tree: Any, start: int, stop: int) -> Any:
    """Cuts the tensors, and also each array or list of other values that has one entry for each row."""
    size = leading_size(tree)

    def is_column(node: Any) -> bool:
        # A tuple of numbers is rather a setting, such as an image size. Torch collates strings into tuples.
        if isinstance(node, MicroBatches) or not isinstance(node, list | tuple) or len(node) != size:
            return False
        if isinstance(node, tuple):
            return all(isinstance(item, str) for item in node)
        if all(type(item) is tuple and is_column(item) for item in node):
            raise InputError(
                f"accum_steps cannot tell which axis of a {size} x {size} list of strings holds the "
                "examples. Pass pipeline.MicroBatches([...]) instead."
            )
        return not any(isinstance(leaf, Tensor | UserDict) for leaf in pytree.tree_leaves(node))

    def cut(node: Any) -> Any:
        if isinstance(node, UserDict):
            return type(node)(pytree.tree_map(cut, node.data, is_leaf=is_column))
        if isinstance(node, Tensor):
            return node[start:stop] if node.ndim else node
        rows = isinstance(node, np.ndarray) and node.shape[:1] == (size,)
        return node[start:stop] if rows or is_column(node) else node

    return pytree.tree_map(cut, tree, is_leaf=is_column)


def even_bounds(size: int, parts: int) -> list[tuple[int, int]]:
    """Consecutive (start, stop) ranges that cover `size` and differ in length by at most one."""
    edges = [-(-size * part // parts) for part in range(parts + 1)]
    return list(itertools.pairwise(edges))


def micro_batches(batch: Batch, accum_steps: int) -> Sequence[Batch]:
    """The batch's own parts, or else its rows cut into at most `accum_steps` parts."""
    if isinstance(batch, MicroBatches):
        return batch
    if accum_steps == 1:
        return [batch]
    size = leading_size(batch)

    def check(leaf: Tensor) -> None:
        if leaf.ndim and leaf.shape[0] != size:
            raise InputError(
                f"accum_steps cuts a batch along its first axis, but that axis is {size} long in one tensor "
                f"and {leaf.shape[0]} in another. Pass pipeline.MicroBatches([...]) instead."
            )

    map_tensors(check, batch)
    return [take_rows(batch, start, stop) for start, stop in even_bounds(size, min(accum_steps, size))]
