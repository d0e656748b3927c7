"""Which examples each batch holds: a function of the seed, the batch's number and the data."""

import contextlib
import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pipeline.core.rng import derive_seed

POOL_BATCHES = 32


class Order:
    """Shuffled passes over the examples, laid end to end and cut into full batches.

    With `sizes`, each run of up to `POOL_BATCHES` batches is regrouped by size and shuffled again.
    With `weights`, a pass is as many draws in proportion to them as there are examples.
    """

    def __init__(
        self, count: int, batch_size: int, seed: int, sizes: Sequence[int] | None = None, weights: Any = None
    ) -> None:
        self._count, self._batch_size, self._seed = count, batch_size, seed
        self._sizes = None if sizes is None else np.asarray(sizes)
        self._pool_batches = 1 if sizes is None else max(1, min(POOL_BATCHES, count // batch_size))
        self._weights = None if weights is None else np.asarray(weights, np.float64)
        self._pass = functools.lru_cache(maxsize=2)(self._pass_order)

    def batch(self, number: int) -> list[int]:
        pool, place = divmod(number, self._pool_batches)
        length = self._pool_batches * self._batch_size
        indices = self._stream(pool * length, (pool + 1) * length)
        if self._sizes is not None:
            indices = indices[np.argsort(self._sizes[indices], kind="stable")]
            place = _shuffled(self._pool_batches, derive_seed("pool", self._seed, pool))[place]
        return indices[place * self._batch_size : (place + 1) * self._batch_size].tolist()

    def _stream(self, start: int, stop: int) -> np.ndarray:
        pieces = []
        for number in range(start // self._count, (stop - 1) // self._count + 1):
            offset = number * self._count
            pieces.append(self._pass(number)[max(start - offset, 0) : stop - offset])
        return np.concatenate(pieces)

    def _pass_order(self, number: int) -> np.ndarray:
        seed = derive_seed("pass", self._seed, number)
        if self._weights is None:
            return _shuffled(self._count, seed)
        shares = self._weights / self._weights.sum()
        return np.random.RandomState(seed % 2**32).choice(self._count, self._count, p=shares)


def _shuffled(count: int, seed: int) -> np.ndarray:
    # NumPy promises that RandomState's streams never change, so a run resumes alike on later versions.
    return np.random.RandomState(seed % 2**32).permutation(count)


def seed_generators(*parts: int | str) -> None:
    """Seeds the global CPU generators of torch, NumPy and `random`."""
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Puts those generators back afterwards."""
    saved = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(saved[0])
        np.random.set_state(saved[1])
        random.setstate(saved[2])


@contextlib.contextmanager
def generators_seeded(*parts: int | str) -> Iterator[None]:
    """Seeds those generators for the block only."""
    with generators_kept():
        seed_generators(*parts)
        yield
