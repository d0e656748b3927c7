"""Data parallelism: collectives that work in eager and traced steps alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from pipeline.core import modes

BUCKET_BYTES = 64 * 2**20
COLLECTIVES = torch.ops._c10d_functional

Pending = Callable[[], list[Tensor]]
"""A collective that is under way. Call it once, to wait for its results."""


@dataclass(frozen=True)
class DataParallel:
    """This process's place in torch.distributed's default group. The default is a lone process."""

    rank: int = 0
    size: int = 1
    sync_batchnorm: bool = False
    """BatchNorm uses the statistics of all processes. Otherwise, all keep rank 0's running statistics."""
    shard_optimizer: bool = False
    """Each process keeps 1/size of the optimizer's moments and of the parameters' averages."""
    shard_weights: bool = False
    """Each process also keeps only 1/size of the parameters, frozen or not, and of their gradients."""

    @classmethod
    def current(
        cls, *, sync_batchnorm: bool = False, shard_optimizer: bool = False, shard_weights: bool = False
    ) -> "DataParallel":
        joined = dist.is_available() and dist.is_initialized()
        rank, size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        return cls(rank, size, sync_batchnorm, shard_optimizer, shard_weights)

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the one process that writes."""
        return self.rank == 0

    @property
    def sharded(self) -> bool:
        """Whether the moments and the averages are sharded, as they are with either switch."""
        return (self.shard_optimizer or self.shard_weights) and self.size > 1

    @property
    def weights_sharded(self) -> bool:
        return self.shard_weights and self.size > 1


def meet(reason: str) -> None:
    """Call this before waiting for the other processes, which may still need this one's share of a weight."""
    if lender := modes.lender():
        lender.meet(reason)


def sum_one(tensor: Tensor) -> Tensor:
    if lender := modes.lender():
        return lender.combine([tensor], "all_reduce")[0]
    return COLLECTIVES.wait_tensor(COLLECTIVES.all_reduce(tensor.contiguous(), "sum", group_name()))


def sum_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor summed over the processes, sent in a few large buckets."""
    return _combine(tensors, "all_reduce")


def from_first(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Rank 0's value of each tensor."""
    return _combine(tensors, "broadcast")


def _combine(tensors: Sequence[Tensor], collective: str) -> list[Tensor]:
    lender = modes.lender()
    return lender.combine(tensors, collective) if lender and tensors else start(tensors, collective)()


def start(tensors: Sequence[Tensor], collective: str) -> Pending:
    """Starts "all_reduce", a sum, or "broadcast", from rank 0. The tensors are copied, and not kept."""
    # A bucket is a fresh copy, so it may be overwritten. In a graph, that is for the compiler to find.
    run = getattr(COLLECTIVES, collective if modes.is_tracing() else f"{collective}_")
    argument = "sum" if collective == "all_reduce" else 0
    shapes, groups = [tensor.shape for tensor in tensors], buckets(tensors)
    flats = [
        run(torch.cat([tensors[n].reshape(-1) for n in group]), argument, group_name()) for group in groups
    ]

    def wait() -> list[Tensor]:
        parts: dict[int, Tensor] = {}
        for group, flat in zip(groups, flats, strict=True):
            sizes = [shapes[n].numel() for n in group]
            parts.update(zip(group, COLLECTIVES.wait_tensor(flat).split(sizes), strict=True))
        return [parts[n].view(shape) for n, shape in enumerate(shapes)]

    return wait


def buckets(tensors: Sequence[Tensor], limit: int = BUCKET_BYTES) -> list[list[int]]:
    """The places of the tensors, in groups of one dtype. A group is closed once it has `limit` bytes."""
    groups: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        group, used = filling.get(tensor.dtype, ([], limit))
        if used >= limit:
            group, used = [], 0
            groups.append(group)
        group.append(index)
        filling[tensor.dtype] = group, used + tensor.numel() * tensor.itemsize
    return groups


def group_name() -> str:
    assert dist.group.WORLD is not None, "torch.distributed is not initialised"
    return dist.group.WORLD.group_name
