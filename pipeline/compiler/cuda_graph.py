"""Replays a compiled, in-place step as one CUDA graph."""

import contextlib
import importlib.metadata
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion
from torch.utils import _pytree as pytree

_LINALG_WITHOUT_WAITS = ("linalg_vector_norm", "linalg_cross")

_replayers: "weakref.WeakSet[Replayer]" = weakref.WeakSet()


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


def release_memory(pool: Hashable | None = None) -> None:
    """Frees the memory of one pool's CUDA graphs, or of all. Each is captured again when it is next called.

    Nothing but a replay can use that memory, so work outside the graphs would otherwise come on top of it.
    """
    captured = [one for one in _replayers if one._graph and pool in (None, one._pool)]
    for replayer in captured:
        replayer._graph, replayer._batch, replayer._outputs = None, [], ()
    if captured:
        torch.cuda.empty_cache()


class Replayer:
    """Calls `fn(*state, *batch)`, as a CUDA graph from the second call in a row with the same state tensors.

    A CUDA graph fixes addresses. The batch is copied into the captured tensors, but the state is not:
    they belong to the state that was captured, which may still be in use.

    Replayers with an equal `pool` share their graphs' memory, and give it up while one runs without a graph.
    """

    def __init__(self, fn: Callable[..., Sequence[Tensor]], pool: Hashable) -> None:
        self._fn, self._pool = fn, pool
        self._addresses: list[int] = []
        self._graph: torch.cuda.CUDAGraph | None = None
        self._batch: list[Tensor] = []
        self._outputs: Sequence[Tensor] = ()
        self._failed = False
        _replayers.add(self)

    def __call__(self, state: Sequence[Tensor], batch: Sequence[Tensor]) -> Sequence[Tensor]:
        addresses = [tensor.data_ptr() for tensor in state]
        is_warm, self._addresses = addresses == self._addresses, addresses
        # After a failure none is captured, or they would be released and captured again at every turn.
        if is_warm and self._graph is None and not any(one._failed for one in self._sharing()):
            self._capture(state, batch)
        if not is_warm or self._graph is None:
            release_memory(self._pool)
            return self._fn(*state, *batch)
        for captured, tensor in zip(self._batch, batch, strict=True):
            captured.copy_(tensor)
        self._graph.replay()
        return torch._foreach_mul(list(self._outputs), 1)  # Copies: the next replay overwrites the originals.

    def _sharing(self) -> list["Replayer"]:
        return [one for one in _replayers if one._pool == self._pool]

    def _capture(self, state: Sequence[Tensor], batch: Sequence[Tensor]) -> None:
        """Capturing runs no kernel, so after a failure the state is as it was."""
        self._batch = [tensor.new_empty_strided(tensor.shape, tensor.stride()) for tensor in batch]
        graph = torch.cuda.CUDAGraph()
        # CUDA's pool dies with its last graph, and its handle must not be used again.
        handles = [one._graph.pool() for one in self._sharing() if one._graph]
        handle = handles[0] if handles else torch.cuda.graph_pool_handle()
        try:
            # Loader and checkpoint threads may use CUDA meanwhile.
            with (
                _undone_on_failure(state[0].device, handle),
                torch.cuda.graph(graph, pool=handle, capture_error_mode="thread_local"),
            ):
                self._outputs = self._fn(*state, *self._batch)
        except RuntimeError as error:
            self._failed, self._batch, self._outputs = True, [], ()
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            warnings.warn(
                f"The step stays compiled, but is not replayed as a CUDA graph: {cause}", stacklevel=2
            )
        else:
            self._graph = graph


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
