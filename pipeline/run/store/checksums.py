"""The shape, dtype and CRC-32 of an array, which are the same however many processes hold its rows."""

import functools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pipeline.core.raw import raw_bytes
from pipeline.core.sharding import Part
from pipeline.run.store.peers import Peers

Span = tuple[int, int]
"""The CRC-32 of some bytes, and their number."""

# Polynomials over GF(2) are held as zlib holds them, with the constant term in the highest bit.
_ONE, _CRC_POLYNOMIAL = 1 << 31, 0xEDB88320


def describe(tensor: Tensor) -> dict[str, Any]:
    return _entry(whole(tensor), zlib.crc32(raw_bytes(tensor)))


def describe_parts(parts: Mapping[str, Part], peers: Peers) -> dict[str, dict[str, Any]]:
    """What `describe` gives for each whole array. If any is split, every process must call this."""
    spans = {name: (zlib.crc32(raw_bytes(part.values)), part.values.nbytes) for name, part in parts.items()}
    split = {name: spans[name] for name, part in parts.items() if part.rows is not None}
    by_rank = peers.each(lambda: split) if split else []
    return {
        name: _entry(part, joined(by_rank if name in split else [spans], name))
        for name, part in parts.items()
    }


def describe_written(parts: Mapping[str, Part], by_rank: Sequence[Mapping[str, Span]]) -> dict[str, Any]:
    """What `describe` gives for each whole array, from the spans that each process wrote of it."""
    return {name: _entry(part, joined(by_rank, name)) for name, part in parts.items()}


def whole(tensor: Tensor) -> Part:
    return Part(tuple(tensor.shape), None, tensor)


def layout(part: Part) -> Tensor:
    """The whole array's shape and dtype, as a tensor on the meta device."""
    return torch.empty(part.shape, dtype=part.values.dtype, device="meta")


def joined(by_rank: Iterable[Mapping[str, Span]], name: str) -> int:
    """The CRC-32 of the processes' spans of one array, one after the other. This is zlib's crc32_combine."""
    total = 0
    for crc, length in (spans[name] for spans in by_rank if name in spans):
        total = (_multiply(total, _shift(length)) if total else 0) ^ crc
    return total


def _entry(part: Part, crc: int) -> dict[str, Any]:
    return {"shape": list(part.shape), "dtype": str(part.values.dtype).removeprefix("torch."), "crc32": crc}


@functools.cache
def _shift(length: int) -> int:
    """x ** (8 * length), which moves a CRC past that many bytes."""
    if length <= 1:
        return _ONE >> 8 * length
    return _multiply(_shift(length // 2), _shift(length - length // 2))


def _multiply(left: int, right: int) -> int:
    product = 0
    for power in range(32):
        if left & (_ONE >> power):
            product ^= right
        right = (right >> 1) ^ (_CRC_POLYNOMIAL if right & 1 else 0)
    return product
