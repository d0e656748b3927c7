"""Replays a compiled, in-place step as one CUDA graph."""

import contextlib
import importlib.metadata
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion
from torch.utils import _pytree as pytree

_LINALG_WITHOUT_WAITS = ("linalg_vector_norm", "linalg_cross")


def can_capture(graph: torch.fx.GraphModule) -> bool:
    """Whether a CUDA graph would hold all of the traced step's work."""
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    if get_first_incompatible_cudagraph_node(graph) or any(map(_escapes_capture, graph.graph.nodes)):
        return False
    values = pytree.tree_leaves([node.meta.get("val") for node in graph.graph.nodes if node.users])
    return not any(
        isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
        # Attention kernels return unused host scalars, which reach only their own backward kernels.
        or (isinstance(value, Tensor) and not value.is_cuda and value.ndim > 0)
        for value in values
    )


def _escapes_capture(node: torch.fx.Node) -> bool:
    name = str(node.target) if node.op == "call_function" else ""
    if name.startswith("torchvision.") and "deform_conv2d" in name:
        # Older releases launch these kernels on the default stream, where a capture does not see them.
        return TorchVersion(importlib.metadata.version("torchvision")) < "0.29"
    # Solvers and factorisations wait for the device, to read their error codes.
    return "linalg_" in name and not any(harmless in name for harmless in _LINALG_WITHOUT_WAITS)


class Replayer:
    """Calls `fn(*state, *batch)`, as a CUDA graph from the second call in a row with the same state tensors.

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
        self._failed = False

    def __call__(self, state: Sequence[Tensor], batch: Sequence[Tensor]) -> Sequence[Tensor]:
        addresses = [tensor.data_ptr() for tensor in state]
        if addresses != self._addresses:
            self._addresses, self._stale, self._graph = addresses, self._graph or self._stale, None
            return self._fn(*state, *batch)
        if self._graph is None and not self._failed:
            self._capture(state, batch)
        if self._graph is None:
            return self._fn(*state, *batch)
        for captured, tensor in zip(self._batch, batch, strict=True):
            captured.copy_(tensor)
        self._graph.replay()
        return torch._foreach_mul(list(self._outputs), 1)  # Copies: the next replay overwrites the originals.

    def _capture(self, state: Sequence[Tensor], batch: Sequence[Tensor]) -> None:
        """Capturing runs no kernel, so after a failure the state is as it was."""
        self._batch = [tensor.new_empty_strided(tensor.shape, tensor.stride()) for tensor in batch]
        graph = torch.cuda.CUDAGraph()
        try:
            # Loader and checkpoint threads may use CUDA meanwhile.
            with (
                _undone_on_failure(state[0].device, self._pool),
                torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"),
            ):
                self._outputs = self._fn(*state, *self._batch)
        except RuntimeError as error:
            self._failed, self._batch, self._outputs = True, [], ()
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            warnings.warn(
                f"The step stays compiled, but is not replayed as a CUDA graph: {cause}", stacklevel=2
            )
        else:
            self._graph, self._stale = graph, None


@contextlib.contextmanager
def _undone_on_failure(device: torch.device, pool: Any) -> Iterator[None]:
    """A failed capture leaves its stream current, and the generator and the allocator in capture mode."""
    generator = torch.cuda.default_generators[device.index or 0]
    spare, stream = generator.clone_state(), torch.cuda.current_stream(device)
    try:
        yield
    except RuntimeError:
        torch.cuda.set_stream(stream)
        generator.graphsafe_set_state(spare)
        with contextlib.suppress(RuntimeError, AttributeError):  # The capture may have got this far itself.
            torch._C._cuda_endAllocateToPool(device.index, pool)
        raise
