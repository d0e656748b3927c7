"""Gathers blocks of sharded weights and sums their gradients, whenever any process asks.

Processes need not run the same layers: one takes another branch, generates more tokens, or has a batch more
to score. So they go in rounds. In each, every process says what it needs next, in a few bytes sent between
the hosts, and then all start all that was asked for. A process that needs nothing more keeps serving the
others until they meet it.

The functions at the end are operators, so a compiled step holds them as nodes. Each takes a token and
returns the next, which keeps them in order.
"""

import contextlib
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pipeline.core import parallel, shards
from pipeline.core.errors import RunError, listed
from pipeline.core.kernels import operator
from pipeline.core.parallel import COLLECTIVES, Pending

_NOTHING, _FAILED = -1, -2
_BLOCKS_IN_TABLE = 2**20


class _Request(NamedTuple):
    """What a process says in a round. A block's key is its table's place and its number, in one integer."""

    mark: int
    """A checksum of the tables that the process serves."""
    waits_for: int = _NOTHING
    """A checksum of its reason to meet the others."""
    gather: int = _NOTHING
    gather_ahead: int = _NOTHING
    sum: int = _NOTHING


@dataclass
class _Table:
    """One set of sharded weights, such as a state's parameters or their averages."""

    shares: list[Tensor]
    lengths: list[int]
    blocks: dict[int, list[int]]
    """The places of each block's weights."""
    trained: set[int]
    mark: int
    sums: dict[int, Tensor] = field(default_factory=dict)

    def part(self, places: Sequence[int]) -> tuple[list[Tensor], list[int]]:
        return [self.shares[n] for n in places], [self.lengths[n] for n in places]


class _Exchange:
    def __init__(self) -> None:
        self.tables: list[_Table] = []
        self._gathering: dict[int, Pending] = {}
        self._summing: tuple[_Table, list[int], Pending] | None = None
        self._last_two = (_NOTHING, _NOTHING)
        self._next_block: dict[tuple[int, ...], int] = {}
        """What followed two blocks the last time. It decides only what is fetched ahead."""

    def key(self, table: int, block: int) -> int:
        return table % len(self.tables) * _BLOCKS_IN_TABLE + block

    def gather(self, key: int) -> list[Tensor]:
        mark = self.tables[-1].mark
        self._next_block[mark, *self._last_two] = key
        self._last_two = (self._last_two[1], key)
        ahead = self._next_block.get((mark, *self._last_two), _NOTHING)
        self._drop_gathered(but=key)
        wanted = _NOTHING if key in self._gathering else key
        self._round(_Request(mark, gather=wanted, gather_ahead=_NOTHING if ahead == key else ahead))
        return self._gathering.pop(key)()

    def sum(self, key: int, grads: dict[int, Tensor]) -> None:
        self._round(_Request(self.tables[-1].mark, sum=key), grads)

    def meet(self, reason: str) -> None:
        if not self.tables:
            return
        own = _Request(self.tables[-1].mark, waits_for=zlib.crc32(reason.encode()))
        requests = self._round(own)
        while any(request.waits_for == _NOTHING for request in requests):
            requests = self._round(own)
        if any(request != own for request in requests):
            raise self._out_of_step(f"This one has come to {reason}, and another to something else.")

    def settle(self) -> None:
        """Waits for all that is under way. What was fetched ahead may be about to go stale."""
        self._drop_gathered()
        self._finish_sum()
        self._last_two = (_NOTHING, _NOTHING)

    def fail(self) -> None:
        """Tells the others that this process has given up, so that none waits for it."""
        if self.tables:
            with contextlib.suppress(RuntimeError):  # The cause may be that another process is gone.
                self._round(_Request(_FAILED))
            self.reset()

    def reset(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.settle()
        self.tables, self._gathering, self._summing = [], {}, None

    def _round(self, own: _Request, grads: dict[int, Tensor] | None = None) -> list[_Request]:
        size = dist.get_world_size()
        said = torch.tensor([own], dtype=torch.int64, device="cpu")
        heard = COLLECTIVES.wait_tensor(COLLECTIVES.all_gather_into_tensor(said, size, host_group_name()))
        requests = [_Request(*row) for row in heard.tolist()]
        if failed := [rank for rank, request in enumerate(requests) if request.mark == _FAILED]:
            self.reset()
            raise RunError(f"Rank {listed(failed)} failed while using the sharded weights; see its output.")
        if any(request.mark != own.mark for request in requests):
            raise self._out_of_step("They are in different calls, such as a training step and an evaluation.")
        for key in _asked([r.gather for r in requests] + [r.gather_ahead for r in requests]):
            table, places = self._block(key)
            pending = shards.start_gather(*table.part(places), size)
            if key in (own.gather, own.gather_ahead):
                self._gathering[key] = pending
            else:
                pending()
        for key in _asked([request.sum for request in requests]):
            self._finish_sum()
            table, places = self._block(key)
            places = [n for n in places if n in table.trained]
            wholes = [grads.get(n) if grads and key == own.sum else None for n in places]
            self._summing = table, places, shards.start_sum(wholes, *table.part(places), size)
        return requests

    def _block(self, key: int) -> tuple[_Table, list[int]]:
        table = self.tables[key // _BLOCKS_IN_TABLE]
        return table, table.blocks[key % _BLOCKS_IN_TABLE]

    def _drop_gathered(self, but: int = _NOTHING) -> None:
        for key in self._gathering.keys() - {but}:
            self._gathering.pop(key)()

    def _finish_sum(self) -> None:
        if self._summing:
            (table, places, pending), self._summing = self._summing, None
            for n, share in zip(places, pending(), strict=True):
                table.sums[n] = table.sums[n].add_(share) if n in table.sums else share

    def _out_of_step(self, how: str) -> RunError:
        self.reset()
        return RunError(
            f"The processes do not make the same calls on their sharded weights. {how} To run the model more "
            "often on some processes than on others, put all of it inside `with pipeline.evaluating(state)`."
        )


def _asked(keys: list[int]) -> list[int]:
    return [key for key in dict.fromkeys(keys) if key != _NOTHING]


_HOST_GROUPS: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


def host_group_name() -> str:
    """A Gloo group for the rounds alone, so that they wait neither for a GPU nor for weights under way."""
    world: Any = dist.group.WORLD
    if world not in _HOST_GROUPS:
        timeout = world._get_backend(world._device_types[0]).options._timeout
        group: Any = dist.new_group(backend="gloo", timeout=timeout)
        _HOST_GROUPS[world] = group.group_name
    return _HOST_GROUPS[world]


_EXCHANGE = _Exchange()
fail = _EXCHANGE.fail
reset = _EXCHANGE.reset


def _only_token(token: Tensor, *_: Any) -> list[Tensor]:
    return [torch.empty_like(token)]


def _like(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


@operator(fake=_only_token, on_host=True)
def open_table(
    token: Tensor, shares: list[Tensor], lengths: list[int], blocks: list[int], trained: list[int], use: str
) -> list[Tensor]:
    """Starts to serve `shares`. `blocks` has the block of each, and `trained` the places with gradients."""
    _EXCHANGE.meet(f"the start of {use}")
    tables, places = _EXCHANGE.tables, dict[int, list[int]]()
    for place, block in enumerate(blocks):
        places.setdefault(block, []).append(place)
    mark = zlib.crc32(repr((use, lengths, blocks, trained)).encode(), tables[-1].mark if tables else 0)
    tables.append(_Table(shares, lengths, places, set(trained), mark))
    return [token.clone()]


@operator(
    fake=lambda token, shares, lengths, *_: [*_like([token]), *shards.empty_wholes(shares, lengths)],
    on_host=True,
)
def gather_block(
    token: Tensor, shares: list[Tensor], lengths: list[int], table: int, block: int
) -> list[Tensor]:
    """The whole weights of a block. `table` counts from the end. A tracer takes the shapes from `shares`."""
    return [token.clone(), *_EXCHANGE.gather(_EXCHANGE.key(table, block))]


@operator(fake=_only_token, on_host=True)
def sum_block(token: Tensor, grads: list[Tensor], places: list[int], table: int, block: int) -> list[Tensor]:
    """Adds this process's whole gradients of some weights of a block to every process's share."""
    _EXCHANGE.sum(_EXCHANGE.key(table, block), dict(zip(places, grads, strict=True)))
    return [token.clone()]


@operator(fake=lambda token, tensors, _: _like([token, *tensors]), on_host=True)
def combine(token: Tensor, tensors: list[Tensor], collective: str) -> list[Tensor]:
    """Meets the other processes, and runs a collective of `parallel.start`."""
    _EXCHANGE.meet(f"a collective, {collective}")
    return _copies([token, *parallel.start(tensors, collective)()])


@operator(fake=lambda token, served, trained, results, *_: _like([token, *trained, *results]), on_host=True)
def close_tables(
    token: Tensor, served: list[Tensor], trained: list[Tensor], results: list[Tensor], count: int, reason: str
) -> list[Tensor]:
    """Meets the other processes, and stops serving the last `count` tables.

    It returns the gradients of `trained`, the shares that have one, and copies of `results`. A compiler that
    needs one of these must keep the call, and with it the memory of the shares in `served`.
    """
    _EXCHANGE.meet(reason)
    _EXCHANGE.settle()
    closed = [_EXCHANGE.tables.pop() for _ in range(count)][::-1]
    grads = [
        table.sums[n] if n in table.sums else table.shares[n].new_zeros(table.shares[n].shape)
        for table in closed
        for n in sorted(table.trained)
    ]
    return [token.clone(), *grads, *_copies(results)]
