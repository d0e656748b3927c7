"""Replays a compiled, in-place step as one CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Replayer:
    """Calls `fn(*state, *batch)`. Once the same state tensors come twice running, it captures and replays.

    A CUDA graph fixes addresses. The batch is copied into the captured tensors, but the state is not:
    they belong to the state that was captured, which may still be in use.
    """

    def __init__(self, fn: Callable[..., Sequence[Tensor]], pool: Any) -> None:
        self._fn, self._pool = fn, pool
        self._addresses: list[int] = []
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stale: torch.cuda.CUDAGraph | None = None  # A memory pool dies with its last graph.
        self._batch: list[Tensor] = []
        self._outputs: Sequence[Tensor] = ()

    def __call__(self, state: Sequence[Tensor], batch: Sequence[Tensor]) -> Sequence[Tensor]:
        addresses = [tensor.data_ptr() for tensor in state]
        if addresses != self._addresses:
            self._addresses, self._stale, self._graph = addresses, self._graph or self._stale, None
            return self._fn(*state, *batch)
        if self._graph is None:
            self._batch = [tensor.new_empty_strided(tensor.shape, tensor.stride()) for tensor in batch]
            graph = torch.cuda.CUDAGraph()
            # Loader and checkpoint threads may use CUDA meanwhile.
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                self._outputs = self._fn(*state, *self._batch)
            self._graph, self._stale = graph, None
        for captured, tensor in zip(self._batch, batch, strict=True):
            captured.copy_(tensor)
        self._graph.replay()
        return torch._foreach_mul(list(self._outputs), 1)  # Copies: the next replay overwrites the originals.
