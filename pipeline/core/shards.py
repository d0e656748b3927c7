"""One process's share of each tensor: a range of its rows, cut as by `torch.chunk`. A scalar stays whole."""

import math
import sys
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pipeline.core import parallel
from pipeline.core.kernels import global_norm, operator
from pipeline.core.parallel import COLLECTIVES, DataParallel, Pending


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
    parallel.meet("a gathering of sharded tensors")
    parts, targets = list(shares.values()), [wholes[name] for name in shares]
    for bucket in parallel.buckets(targets):  # One at a time, so that their buffers stay small.
        _start_gather([parts[n] for n in bucket], [targets[n] for n in bucket], group.size)()


def start_gather(shares: Sequence[Tensor], lengths: Sequence[int], size: int) -> Pending:
    """Starts to gather the whole tensors, whose first axes have these `lengths`."""
    return _start_gather(shares, empty_wholes(shares, lengths), size)


def empty_wholes(shares: Sequence[Tensor], lengths: Sequence[int]) -> list[Tensor]:
    return [share.new_empty(rows, *share.shape[1:]) for share, rows in zip(shares, lengths, strict=True)]


def _start_gather(shares: Sequence[Tensor], wholes: Sequence[Tensor], size: int) -> Pending:
    buckets, tables = parallel.buckets(wholes), []
    for bucket in buckets:
        widths = [_width(wholes[n].shape, size) for n in bucket]
        flat = shares[bucket[0]].new_empty(1, sum(widths))
        for n, room in zip(bucket, flat[0].split(widths), strict=True):
            room[: shares[n].numel()].copy_(shares[n].reshape(-1))
        flat = _as_real(flat)
        tables.append(
            _all_to_all(flat.expand(size, -1).contiguous())
            if _prefers_all_to_all(flat)
            else COLLECTIVES.all_gather_into_tensor(flat, size, parallel.group_name())
        )

    def wait() -> list[Tensor]:
        for bucket in buckets:
            widths = [_width(wholes[n].shape, size) for n in bucket]
            for n, rows in zip(bucket, _arrived(tables, wholes[bucket[0]]).split(widths, 1), strict=True):
                whole = wholes[n]
                if whole.ndim and len(whole) % size == 0:
                    by_rank = whole.unflatten(0, (size, len(whole) // size))
                    by_rank.copy_(rows.view(by_rank.shape))
                else:
                    whole.copy_(rows.reshape(-1)[: whole.numel()].view(whole.shape))
        return list(wholes)

    return wait


def start_sum(
    wholes: Sequence[Tensor | None], shares: Sequence[Tensor], lengths: Sequence[int], size: int
) -> Pending:
    """Starts a reduce-scatter, whose results are shaped as `shares`. None among `wholes` counts as zeros."""
    shapes = [(rows, *share.shape[1:]) for share, rows in zip(shares, lengths, strict=True)]
    # Shares differ in size between the processes, so only their dtypes may decide the buckets.
    buckets, tables = parallel.buckets(shares, limit=sys.maxsize), []
    for bucket in buckets:
        widths = [_width(shapes[n], size) for n in bucket]
        table = shares[bucket[0]].new_empty(size, sum(widths))
        for n, rows in zip(bucket, table.split(widths, 1), strict=True):
            whole = wholes[n]
            if whole is None or len(whole) % size:
                rows.zero_()
            if whole is None:
                continue
            for rank in range(size):
                part = own(whole, rank, size)
                rows[rank, : part.numel()].view(part.shape).copy_(part)
        table = _as_real(table)
        tables.append(
            _all_to_all(table)
            if _prefers_all_to_all(table)
            else COLLECTIVES.reduce_scatter_tensor(table, "sum", size, parallel.group_name())
        )

    def wait() -> list[Tensor]:
        sums = {}
        for bucket in buckets:
            widths = [_width(shapes[n], size) for n in bucket]
            for n, rows in zip(bucket, _arrived(tables, shares[bucket[0]]).split(widths, 1), strict=True):
                first, *others = rows[:, : shares[n].numel()]
                sums[n] = (sum(others, first) if others else first.clone()).view(shares[n].shape)
        return [sums[n] for n in range(len(shares))]

    return wait


def _as_real(table: Tensor) -> Tensor:
    return table.view(table.dtype.to_real()) if table.is_complex() else table


def _arrived(tables: list[Tensor], like: Tensor) -> Tensor:
    """Waits for the first of the tables, and takes it off the list so that its memory can go."""
    table = COLLECTIVES.wait_tensor(tables.pop(0))
    return table.view(like.dtype) if like.is_complex() else table


def _width(shape: Sequence[int], size: int) -> int:
    """The elements of rank 0's share, to which the others are padded on their way."""
    return own_rows(shape[0], 0, size).stop * math.prod(shape[1:]) if shape else 1


def _prefers_all_to_all(tensor: Tensor) -> bool:
    """Gloo's all-gather and reduce-scatter take three times as long as its all-to-all of the same rows."""
    return tensor.is_cpu


def _all_to_all(table: Tensor) -> Tensor:
    """Sends row n of `table` [size, width] to rank n."""
    ones = [1] * len(table)
    return COLLECTIVES.all_to_all_single(table, ones, ones, parallel.group_name())
