"""Stops a trace that depends on, or changes, anything that its graph would not hold."""

import contextlib
import random
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.compiler.python_state import PythonState
from pipeline.core.deferred import written
from pipeline.core.modes import UntraceableError

_ATEN = torch.ops.aten
_SET_DATA = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]


def node_of(tensor: Tensor) -> Node | None:
    """The node that computes a tensor in the graph that is being traced."""
    mode = proxy_tensor.get_proxy_mode()
    slot = proxy_tensor.get_proxy_slot(tensor, mode.tracer, None) if mode else None
    return slot.proxy.node if slot else None


def _memory(tensor: Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None


class RefuseHiddenState(TorchDispatchMode):
    """Stops at an operator that has state of its own, or overwrites a frozen weight or an outside tensor."""

    def __init__(self, read_only: Sequence[Tensor]) -> None:
        super().__init__()
        self._read_only = {_memory(tensor): tensor for tensor in read_only}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # These keep a workspace for their backward pass only when autograd is recording.
        if func.overloadpacket in (_ATEN.mkldnn_rnn_layer, _ATEN._cudnn_rnn):
            raise UntraceableError("packed or checkpointed recurrent layers cannot be traced")
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            raise UntraceableError("it draws from a torch.Generator of its own")
        if func._schema.is_mutable and any(map(self._is_outside, written(func, args, kwargs))):
            raise UntraceableError("it overwrites a frozen weight, or a tensor that is not in the state")
        result = func(*args, **kwargs)
        if func.is_view and func is not _ATEN.lift_fresh.default and not isinstance(args[0], FakeTensor):
            self._read_only |= {_memory(view): view for view in pytree.tree_leaves(result)}
        return result

    def _is_outside(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) or (_memory(tensor) or -1) in self._read_only


class FollowDataAssignments(TorchFunctionMode):
    """`tensor.data = value` reaches no operator, so the tracer would go on using the old value."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._inputs = set(map(_memory, inputs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func != _SET_DATA:
            return func(*args, **(kwargs or {}))
        target, value = args[0], args[1].detach()
        if not isinstance(target, FakeTensor) or _memory(target) in self._inputs:
            raise UntraceableError("it assigns to the `.data` of a weight")
        func(target, value)
        tracer = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
        proxy_tensor.set_proxy_slot(target, tracer, proxy_tensor.get_proxy_slot(value, tracer))
        return None


@contextlib.contextmanager
def refuse_host_randomness() -> Iterator[None]:
    """Stops a trace that used the global generators of `random` or NumPy, or started a new, unseeded one."""
    fresh: list[bool] = []
    thread, imports = threading.get_ident(), _imports_in_progress()

    def noting(original: Callable[..., Any], unseeded: Callable[..., bool]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            # A library that the tracer imports on the way may start a generator of its own.
            if threading.get_ident() == thread and unseeded(*args, **kwargs):
                fresh.append(_imports_in_progress() == imports)
            return original(*args, **kwargs)

        return call

    # NumPy gets its entropy through `random._urandom`.
    space, seed = vars(random), random.Random.seed
    urandom, python_state, numpy_state = space["_urandom"], random.getstate(), np.random.get_state()
    before = _global_generators()
    space["_urandom"] = noting(urandom, lambda size: True)
    random.Random.seed = noting(seed, lambda self, a=None, version=2: a is None)  # type: ignore[method-assign]
    try:
        yield
        drew = any(fresh) or _global_generators() != before
    finally:
        space["_urandom"], random.Random.seed = urandom, seed  # type: ignore[method-assign]
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    if drew:
        raise UntraceableError("it draws from `random` or NumPy, and a graph would repeat one draw")


def _imports_in_progress() -> int:
    return sum("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))


def _global_generators() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), *numpy_state[2:]


class TwoCalls:
    """Tells a cache, or a value left for the loss to read, from state that one step hands to the next.

    It looks at a graph of two calls of the step, the second of which starts from the Python objects as the
    first left them. A graph may stand for every call if both calls did the same with their inputs.
    """

    def __init__(self, changed: str) -> None:
        self._changed = changed
        self._calls: list[tuple[PythonState, dict[str, Node | None], list[Node]]] = []
        self._varying: set[Node] = set()

    def record(self, after: PythonState, inputs: Sequence[Tensor], steady: Collection[int]) -> None:
        """Notes the call that was just traced. `steady` are the places of inputs that a cache may use."""
        nodes: list[Any] = [node_of(tensor) for tensor in inputs]
        self._varying.update(node for place, node in enumerate(nodes) if place not in steady)
        earlier = {node for *_, own in self._calls for node in own}
        own = [node for node in nodes[0].graph.nodes if node.op == "call_function" and node not in earlier]
        kept = {path: node_of(value) for path, value in after.values.items() if isinstance(value, FakeTensor)}
        self._calls.append((after, kept, own))

    def require_alike(self) -> None:
        (first, first_kept, first_nodes), (second, second_kept, second_nodes) = self._calls
        replaced = first.differences(second)
        if moving := [path for path in replaced if path not in first_kept or path not in second_kept]:
            raise _refusal(moving[0])
        varying, earlier = self._varying, set(first_nodes)
        for node in first_nodes + second_nodes:
            drawn = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if drawn or varying.intersection(node.all_input_nodes):
                varying.add(node)
        names = {node: path for path, node in first_kept.items()}
        inherited = set(earlier)
        for node in second_nodes:
            overwrites = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
            for source in earlier.intersection(node.all_input_nodes):
                if source in varying or (overwrites and source in pytree.tree_leaves(node.args[0])):
                    raise _refusal(names.get(source, self._changed))
            if inherited.intersection(node.all_input_nodes):
                inherited.add(node)
        for path in replaced:
            kept = second_kept[path]
            # A result that the step itself never uses is kept for somebody else to read.
            if kept and (not kept.users if kept in varying else kept in inherited):
                raise _refusal(path)
        if _work(first_nodes, varying) != _work(second_nodes, varying):
            raise _refusal(self._changed)


def _work(nodes: list[Node], varying: set[Node]) -> list[tuple[Any, str]]:
    """The operators that depend on a call's inputs, each with its Python arguments."""
    return [
        (node.target, repr(torch.fx.map_arg((node.args, node.kwargs), lambda _: None)))
        for node in nodes
        if node in varying and node.target is not _ATEN.detach.default
    ]


def _refusal(path: str) -> UntraceableError:
    return UntraceableError(f"it changes {path}, which is Python state that a graph would leave as it is")
