"""Records a function of tensors, backward pass included, as one graph, and compiles it."""

import hashlib
import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.compiler.cpu_dropout import use_cheap_masks
from pipeline.compiler.cpu_pooling import keep_pooling_kernels
from pipeline.compiler.recurrent_ops import OpaqueRecurrence
from pipeline.compiler.redraws import KeptDraws
from pipeline.core import modes, rng
from pipeline.core.raw import raw_bytes

FlatFn = Callable[..., Sequence[Tensor]]
Backend = Callable[[torch.fx.GraphModule, list[Tensor]], FlatFn]

_TRACING_SEED = rng.derive_seed("tracing")  # None that a model would set itself.
_SHARED_LIMIT = 64
_SMALL_WORK = 2**19  # Elements of the largest tensor, times the threads that could share it.
_shared: OrderedDict[str, FlatFn] = OrderedDict()


class _RefuseHiddenState(TorchDispatchMode):
    """Stops at operators whose result depends on something that a graph does not hold."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # These keep a workspace for their backward pass only when autograd is recording.
        if func.overloadpacket in (torch.ops.aten.mkldnn_rnn_layer, torch.ops.aten._cudnn_rnn):
            raise modes.UntraceableError("packed or checkpointed recurrent layers cannot be traced")
        return func(*args, **kwargs)


def trace(fn: FlatFn, inputs: Sequence[Tensor]) -> torch.fx.GraphModule:
    """The operators that `fn` runs on tensors like `inputs`. Nothing is computed and no input changes."""
    before = _host_random_state()

    def run(*tensors: Tensor) -> list[Tensor]:
        with _RefuseHiddenState(), KeptDraws(), OpaqueRecurrence():
            return list(fn(*tensors))

    # The Python dispatcher swaps BatchNorm's operators for ones that declare the statistics they change.
    with modes.tracing(), enable_python_dispatcher(), rng.seeded(_TRACING_SEED, torch.device("cpu")):
        # Detaching keeps a tensor that is passed twice from being recorded as one input.
        graph = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(*(t.detach() for t in inputs))
    if _host_random_state() != before:
        raise modes.UntraceableError("it draws from `random` or NumPy, and a graph would repeat one draw")
    return graph


def inductor(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> FlatFn:
    """Inductor's code for the graph. Equal graphs share it, such as those of trials that differ in rate."""
    from torch._inductor import compile as compile_graph

    key = _fingerprint(graph, inputs)
    if key not in _shared:
        with torch.no_grad():
            options = {"cpp.threads": 1} if _too_small_to_share(graph) else {}
            rewritten = keep_pooling_kernels(use_cheap_masks(graph))
            _shared[key] = compile_graph(rewritten, [*inputs], options=options)
        if len(_shared) > _SHARED_LIMIT:
            _shared.popitem(last=False)
    return _shared[key]


def _too_small_to_share(graph: torch.fx.GraphModule) -> bool:
    """Whether threads would cost the generated CPU kernels more, in waits and atomic sums, than they save."""
    values = pytree.tree_leaves([node.meta.get("val") for node in graph.graph.nodes if node.users])
    sizes = [value.numel() for value in values if isinstance(value, Tensor)]
    return all(isinstance(size, int) and size * torch.get_num_threads() <= _SMALL_WORK for size in sizes)


def shared_graph_count() -> int:
    return len(_shared)


BACKENDS: dict[str, Backend] = {"inductor": inductor, "fx": lambda graph, inputs: graph}


def stays_on_gpu(graph: torch.fx.GraphModule) -> bool:
    """Whether a CUDA graph can hold all of it: none would replay work done on the host."""
    if any(torch.Tag.cudagraph_unsafe in getattr(node.target, "tags", ()) for node in graph.graph.nodes):
        return False
    values = pytree.tree_leaves([node.meta.get("val") for node in graph.graph.nodes if node.users])
    return not any(
        isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
        # Attention kernels return unused host scalars, which reach only their own backward kernels.
        or (isinstance(value, Tensor) and not value.is_cuda and value.ndim > 0)
        for value in values
    )


def _fingerprint(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> str:
    layout = [(t.shape, t.stride(), t.dtype, t.device) for t in inputs]
    flags = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    digest = hashlib.sha256(repr((graph.code, layout, flags, torch.get_float32_matmul_precision())).encode())
    for node in graph.graph.find_nodes(op="get_attr"):
        constant = getattr(graph, node.target)
        if isinstance(constant, Tensor):
            digest.update(repr((constant.shape, constant.dtype)).encode())
            digest.update(raw_bytes(constant))
        else:
            digest.update(str(id(constant)).encode())
    return digest.hexdigest()


def _host_random_state() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]
