"""One process's share of each tensor: a range of its rows, cut as by `torch.chunk`. A scalar stays whole."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pipeline.core import parallel
from pipeline.core.kernels import global_norm, operator
from pipeline.core.parallel import DataParallel


def own_rows(length: int, rank: int, size: int) -> slice:
    """The rows that a process holds. The last processes may hold fewer than the first, or none."""
    most = -(-length // size)
    return slice(min(rank * most, length), min((rank + 1) * most, length))


def own(tensor: Tensor, rank: int, size: int) -> Tensor:
    """A process's share of a whole tensor, as a view."""
    return tensor[own_rows(len(tensor), rank, size)] if tensor.ndim else tensor


def take(tensors: Mapping[str, Tensor], group: DataParallel) -> dict[str, Tensor]:
    """A contiguous copy of this process's share of each tensor."""
    return dict(zip(tensors, _shares(list(tensors.values()), group.rank, group.size), strict=True))


def _empty_shares(tensors: list[Tensor], rank: int, size: int) -> list[Tensor]:
    return [tensor.new_empty(own(tensor, rank, size).shape) for tensor in tensors]


# This is an operator because torch 2.11's Inductor drops the copy of a slice and then loses its offset.
@operator(fake=_empty_shares)
def _shares(tensors: list[Tensor], rank: int, size: int) -> list[Tensor]:
    return [own(tensor, rank, size).clone(memory_format=torch.contiguous_format) for tensor in tensors]


def norm(shares: Sequence[Tensor], group: DataParallel) -> Tensor:
    """The 2-norm of the whole tensors. Every process must call it."""
    once = [share if share.ndim or group.is_main else torch.zeros_like(share) for share in shares]
    return parallel.sum_one(global_norm(once).square()).sqrt()


def joined(
    shares: Mapping[str, Tensor], like: Mapping[str, Tensor], group: DataParallel
) -> dict[str, Tensor]:
    """The whole tensors, laid out as in `like`. Every process must call it."""
    wholes = {name: torch.empty_like(like[name], dtype=share.dtype) for name, share in shares.items()}
    join_into(wholes, shares, group)
    return wholes


def join_into(wholes: Mapping[str, Tensor], shares: Mapping[str, Tensor], group: DataParallel) -> None:
    """Overwrites each whole tensor with the shares of all processes. Every process must call it."""
    padded = [_padded(share, wholes[name].shape, group.size) for name, share in shares.items()]
    for name, rows in zip(shares, parallel.gather_all(padded, group.size), strict=True):
        whole = wholes[name]
        whole.copy_(rows.reshape(-1)[: whole.numel()].view(whole.shape))


def _padded(share: Tensor, shape: Sequence[int], size: int) -> Tensor:
    """The share, flat and as long as rank 0's."""
    width = own_rows(shape[0], 0, size).stop * math.prod(shape[1:]) if shape else 1
    flat = share.reshape(-1)
    return flat if len(flat) == width else torch.cat([flat, flat.new_zeros(width - len(flat))])
