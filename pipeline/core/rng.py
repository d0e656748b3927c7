"""Random streams that are functions of a few integers, so that no generator has to be saved."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.core import modes
from pipeline.core.batches import digest


@dataclass(frozen=True, eq=False)
class Content:
    """A part of a stream's name that stands for the content of a batch."""

    batch: Any


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed; different parts give unrelated seeds."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def stream(
    device: torch.device, *parts: int | str | Tensor | Content
) -> contextlib.AbstractContextManager[None]:
    """Makes torch's draws a function of `parts`. Equal parts give equal draws, also in a compiled step."""
    if tracer := modes.tracer():
        return tracer.stream(parts)
    return seeded(derive_seed(*map(_plain, parts)), device)


def _plain(part: int | str | Tensor | Content) -> int | str:
    if isinstance(part, Tensor):
        return int(torch.func.debug_unwrap(part).sum() if modes.is_transformed() else part)
    return digest(part.batch) if isinstance(part, Content) else part


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's generators for the CPU and for `device`, and puts them back afterwards."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    saved = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, saved, strict=True):
            generator.set_state(state)
