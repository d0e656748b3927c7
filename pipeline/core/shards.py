"""One process's equal share of each tensor, flattened and padded with zeros."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional as F

from pipeline.core import parallel
from pipeline.core.parallel import DataParallel


def take(tensors: Mapping[str, Tensor], group: DataParallel) -> dict[str, Tensor]:
    """A copy of this process's share of each tensor."""
    shares = {}
    for name, tensor in tensors.items():
        length = -(-tensor.numel() // group.size)
        share = tensor.reshape(-1)[group.rank * length : (group.rank + 1) * length]
        shares[name] = F.pad(share, (0, length - len(share))) if len(share) < length else share.clone()
    return shares


def join_into(wholes: Mapping[str, Tensor], shares: Mapping[str, Tensor], group: DataParallel) -> None:
    """Overwrites each whole tensor with the shares of all processes. Every process must call it."""
    for name, rows in zip(shares, parallel.gather_all(list(shares.values()), group.size), strict=True):
        whole = wholes[name]
        whole.copy_(rows.reshape(-1)[: whole.numel()].view(whole.shape))
