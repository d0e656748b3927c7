"""The recurrent state between the windows of truncated back-propagation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.core.batches import leading_size, to_device
from pipeline.core.errors import InputError
from pipeline.core.task import Batch, Recurrence


def initial(recurrence: Recurrence, rows: int, device: torch.device) -> Any:
    with device:
        return to_device(recurrence.init_fn(rows), device)


def restart(recurrence: Recurrence, carry: Any, batch: Batch) -> Any:
    """The carry, with the rows that begin a sequence in `batch` set to their initial value."""
    return _reset(recurrence, carry, recurrence.starts_fn(batch))


def without_nonfinite(recurrence: Recurrence, carry: Any) -> Any:
    """The carry, with every row that holds a NaN or an infinity set to its initial value."""
    finite = [leaf.isfinite().reshape(len(leaf), -1).all(1) for leaf in pytree.tree_leaves(carry)]
    return _reset(recurrence, carry, ~torch.stack(finite).all(0))


def join(parts: Sequence[Any], like: Any) -> Any:
    """The micro-batches' carries as one, cut off from the window's graph."""
    if any(pytree.tree_structure(part) != pytree.tree_structure(like) for part in parts):
        raise InputError(
            "A recurrent loss_fn must return pipeline.Loss(..., carry=) with the carry's structure."
        )

    def join_leaf(old: Tensor, *leaves: Tensor) -> Tensor:
        new = torch.cat([leaf.detach() for leaf in leaves]).to(old.dtype)
        if new.shape != old.shape:
            raise InputError(
                f"loss_fn changed the carry's shape from {tuple(old.shape)} to {tuple(new.shape)}."
            )
        return new

    return pytree.tree_map(join_leaf, like, *parts)


def _reset(recurrence: Recurrence, carry: Any, rows: Tensor) -> Any:
    fresh = initial(recurrence, leading_size(carry), pytree.tree_leaves(carry)[0].device)
    return pytree.tree_map(
        lambda new, old: torch.where(rows.reshape(-1, *[1] * (old.ndim - 1)), new, old), fresh, carry
    )
