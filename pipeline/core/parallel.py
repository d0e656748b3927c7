"""Data parallelism: collectives that work in eager and traced steps alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from pipeline.core import modes

BUCKET_BYTES = 64 * 2**20


@dataclass(frozen=True)
class DataParallel:
    """This process's place in torch.distributed's default group. The default is a lone process."""

    rank: int = 0
    size: int = 1
    sync_batchnorm: bool = False
    """BatchNorm uses the statistics of all processes. Otherwise, all keep rank 0's running statistics."""
    shard_optimizer: bool = False
    """Each process keeps 1/size of the optimizer's moments and of the parameters' averages."""

    @classmethod
    def current(cls, *, sync_batchnorm: bool = False, shard_optimizer: bool = False) -> "DataParallel":
        joined = dist.is_available() and dist.is_initialized()
        rank, size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        return cls(rank, size, sync_batchnorm, shard_optimizer)

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the one process that writes."""
        return self.rank == 0

    @property
    def sharded(self) -> bool:
        return self.shard_optimizer and self.size > 1


def sum_one(tensor: Tensor) -> Tensor:
    return _wait(torch.ops._c10d_functional.all_reduce(tensor.contiguous(), "sum", _group_name()))


def sum_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor summed over the processes, sent in a few large buckets."""
    return _same_shapes(tensors, "all_reduce", "sum")


def from_first(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Rank 0's value of each tensor."""
    return _same_shapes(tensors, "broadcast", 0)


def gather_all(tensors: Sequence[Tensor], size: int) -> list[Tensor]:
    """For each tensor, every process's elements as [size, numel]."""
    gather = torch.ops._c10d_functional.all_gather_into_tensor
    return _exchange(tensors, lambda bucket: gather(bucket[None], size, _group_name()))


def _same_shapes(tensors: Sequence[Tensor], name: str, argument: str | int) -> list[Tensor]:
    # A bucket is a fresh copy, so it may be overwritten. In a graph, that is for the compiler to find.
    collective = getattr(torch.ops._c10d_functional, name if modes.is_tracing() else f"{name}_")
    flat = _exchange(tensors, lambda bucket: collective(bucket, argument, _group_name()))
    return [part.view(tensor.shape) for part, tensor in zip(flat, tensors, strict=True)]


def _exchange(tensors: Sequence[Tensor], start: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Starts a collective on each flat bucket, then waits and cuts the results along their last axis."""
    buckets = _buckets(tensors)
    pending = [start(torch.cat([tensors[index].reshape(-1) for index in bucket])) for bucket in buckets]
    parts: dict[int, Tensor] = {}
    for bucket, result in zip(buckets, pending, strict=True):
        sizes = [tensors[index].numel() for index in bucket]
        parts.update(zip(bucket, _wait(result).split(sizes, dim=-1), strict=True))
    return [parts[index] for index in range(len(tensors))]


def _buckets(tensors: Sequence[Tensor]) -> list[list[int]]:
    buckets: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        bucket, used = filling.get(tensor.dtype, ([], BUCKET_BYTES))
        if used >= BUCKET_BYTES:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(index)
        filling[tensor.dtype] = bucket, used + tensor.numel() * tensor.itemsize
    return buckets


def _wait(tensor: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(tensor)


def _group_name() -> str:
    assert dist.group.WORLD is not None, "torch.distributed is not initialised"
    return dist.group.WORLD.group_name
