"""Puts tensors that came from elsewhere into a state."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pipeline.core import state_tree
from pipeline.core.sharding import gather_state, shard_state
from pipeline.core.state import TrainState


def prefixed(field: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{field}.{name}": tensor for name, tensor in tensors.items()}


def updated(like: TrainState, tensors: Mapping[str, Tensor]) -> TrainState:
    """A copy of `like` with new values for names such as "params.head.bias" or "frozen.embed.weight"."""
    whole = gather_state(like)
    changing = {name: tensors.get(name, old) for name, old in state_tree.named_tensors(whole).items()}
    frozen = dict(like.frozen)
    for name, old in like.frozen.items():
        new = tensors.get(f"frozen.{name}", old)
        if new is not old and not same_bits(new, old):  # Equal ones stay shared with the other states.
            frozen[name] = torch.empty_like(old).copy_(new)
    state = state_tree.with_tensors(whole, changing, "The tree").replace(frozen=frozen)
    return shard_state(state) if like.settings.parallel.sharded else state


def same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    both = (tensor.to(first.device).contiguous().reshape(-1) for tensor in (first, second))
    return not first.numel() or torch.equal(*(tensor.view(torch.uint8) for tensor in both))
