"""Records a function of tensors, backward pass included, as one graph, and compiles it."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._dynamo.config
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx

from pipeline.compiler import codegen, hidden_state
from pipeline.compiler.python_state import PythonState
from pipeline.compiler.recurrent_ops import OpaqueRecurrence
from pipeline.compiler.seeds import StreamTracer
from pipeline.core import modes, rng
from pipeline.core.raw import raw_bytes

FlatFn = Callable[..., Sequence[Tensor]]
Backend = Callable[[torch.fx.GraphModule, list[Tensor]], FlatFn]

_ATEN = torch.ops.aten
_TRACING_SEED = rng.derive_seed("tracing")  # No model would set this seed itself.
_SHARED_LIMIT = 64
_shared: OrderedDict[str, FlatFn] = OrderedDict()


@dataclass(frozen=True)
class Surroundings:
    """What `trace` needs to know about a step besides its inputs."""

    roots: Mapping[str, Any] = field(default_factory=dict)
    """The model and the functions from which the step's Python objects are reached, by name."""
    harmless: set[str] = field(default_factory=set)
    """The Python objects already found to be mere caches. `trace` adds to it."""
    frozen: Collection[int] = ()
    """The places of the inputs that are frozen weights."""
    buffers: Collection[int] = ()
    step: int | None = None
    """The value of the first input, if that is `state.step`."""


def trace(fn: FlatFn, inputs: Sequence[Tensor], around: Surroundings | None = None) -> torch.fx.GraphModule:
    """The operators that `fn` runs on tensors like `inputs`. Nothing is computed and nothing changes.

    The graph's `meta["streams"]` names the random streams that drew.
    A step that no graph can stand for is refused.
    """
    around = around or Surroundings(roots={"fn": fn})
    before = PythonState(around.roots)
    with before.restored_afterwards():
        graph = _record(fn, inputs, around)
        changed = before.differences(PythonState(around.roots))
    if suspects := [path for path in changed if path not in around.harmless]:
        calls, steady = hidden_state.TwoCalls(suspects[0]), {*around.frozen, *around.buffers}

        def twice(*tensors: Tensor) -> list[Tensor]:
            for own in (tensors[: len(inputs)], tensors[len(inputs) :]):
                tracer: Any = modes.tracer()
                tracer.set_inputs(own)
                with tracer.draws.apart():
                    fn(*own)
                calls.record(PythonState(around.roots), own, steady)
            return []

        with before.restored_afterwards():
            _record(twice, [*inputs, *inputs], around)
        calls.require_alike()
        around.harmless.update(changed)
    return graph


def _record(fn: FlatFn, inputs: Sequence[Tensor], around: Surroundings) -> torch.fx.GraphModule:
    def run(*tensors: Tensor) -> list[Tensor]:
        tracer.set_inputs(tensors)
        with (
            hidden_state.RefuseHiddenState([tensors[place] for place in around.frozen]),
            hidden_state.FollowDataAssignments(tensors),
            tracer.draws,
            OpaqueRecurrence(),
        ):
            return list(fn(*tensors))

    with hidden_state.refuse_host_randomness(), rng.seeded(_TRACING_SEED, torch.device("cpu")):
        tracer = StreamTracer(around.step, restores_modules="model" in around.roots)
        with (
            modes.tracing(tracer),
            # This swaps BatchNorm's operators for ones that declare the statistics they change.
            enable_python_dispatcher(),
            # A function under torch.compile, such as the deterministic roi_align, is traced as plain code.
            torch._dynamo.config.patch(error_on_nested_fx_trace=False),
        ):
            # Detaching keeps a tensor that is passed twice from being recorded as one input.
            graph = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(
                *(t.detach() for t in inputs)
            )
    graph.meta["streams"] = tracer.draws.streams
    return graph


def fx(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> FlatFn:
    """The graph itself, run operator by operator."""
    # A real kernel may lay its result out otherwise than the tracer assumed. The tracer recorded a `reshape`
    # as a view where its layout allowed one.
    for node in graph.graph.nodes:
        if node.target in (_ATEN.view.default, _ATEN._unsafe_view.default):
            node.target = _ATEN.reshape.default
    graph.recompile()
    return graph


def inductor(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> FlatFn:
    """Inductor's code for the graph. Equal graphs share it, such as those of trials that differ in rate."""
    key = _fingerprint(graph, inputs)
    if key not in _shared:
        _shared[key] = codegen.compile_graph(graph, inputs, key)
        if len(_shared) > _SHARED_LIMIT:
            _shared.popitem(last=False)
    return _shared[key]


def shared_graph_count() -> int:
    return len(_shared)


BACKENDS: dict[str, Backend] = {"inductor": inductor, "fx": fx}


def _fingerprint(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> str:
    layout = [(t.shape, t.stride(), t.dtype, t.device) for t in inputs]
    flags = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    kernels = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    precisions = [kernel.fp32_precision for kernel in kernels]
    digest = hashlib.sha256(repr((graph.code, layout, flags, precisions)).encode())
    for node in graph.graph.find_nodes(op="get_attr"):
        constant = getattr(graph, node.target)
        if isinstance(constant, Tensor):
            digest.update(repr((constant.shape, constant.dtype)).encode())
            digest.update(raw_bytes(constant))
        else:
            digest.update(str(id(constant)).encode())
    return digest.hexdigest()
