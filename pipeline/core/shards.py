"""One process's equal share of each tensor, flattened and padded with zeros."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pipeline.core import parallel
from pipeline.core.kernels import operator
from pipeline.core.parallel import DataParallel


def take(tensors: Mapping[str, Tensor], group: DataParallel) -> dict[str, Tensor]:
    """A copy of this process's share of each tensor."""
    return dict(zip(tensors, _shares(list(tensors.values()), group.rank, group.size), strict=True))


def _empty_shares(tensors: list[Tensor], rank: int, size: int) -> list[Tensor]:
    return [tensor.new_empty(-(-tensor.numel() // size)) for tensor in tensors]


# This is an operator because torch 2.11's Inductor drops the copy of a slice and then loses its offset.
@operator(fake=_empty_shares)
def _shares(tensors: list[Tensor], rank: int, size: int) -> list[Tensor]:
    shares = _empty_shares(tensors, rank, size)
    for tensor, share in zip(tensors, shares, strict=True):
        own = tensor.reshape(-1)[rank * len(share) : (rank + 1) * len(share)]
        share[: len(own)], share[len(own) :] = own, 0
    return shares


def joined(
    shares: Mapping[str, Tensor], like: Mapping[str, Tensor], group: DataParallel
) -> dict[str, Tensor]:
    """The whole tensors, laid out as in `like`. Every process must call it."""
    wholes = {name: torch.empty_like(like[name], dtype=share.dtype) for name, share in shares.items()}
    join_into(wholes, shares, group)
    return wholes


def join_into(wholes: Mapping[str, Tensor], shares: Mapping[str, Tensor], group: DataParallel) -> None:
    """Overwrites each whole tensor with the shares of all processes. Every process must call it."""
    for name, rows in zip(shares, parallel.gather_all(list(shares.values()), group.size), strict=True):
        whole = wholes[name]
        whole.copy_(rows.reshape(-1)[: whole.numel()].view(whole.shape))
