"""Traces a function of tensors into a graph in which every operator has a rule, or says why it cannot."""

import itertools
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline import compiler
from pipeline.compiler import tracing
from pipeline.core.errors import InputError, listed
from pipeline.core.modes import UntraceableError
from pipeline.interop.jax.lowering import decompositions, registry, rules  # noqa: F401

aten = torch.ops.aten

_MAX_NESTING = 8  # Some decompositions lead back to their own operator.
_OURS = ("pipeline.compiler.", "pipeline.interop.")
_MACHINERY = tuple(str(Path(file).parent) for file in (torch.__file__, compiler.__file__, __file__))
_READS_VALUES = re.compile(r"DataDependent|data-dependent|DynamicOutputShape|numpy\(\)|data pointer")
_CHANGES_BACKWARD = (
    *(Tensor.register_hook, Tensor.requires_grad_, Tensor.detach_),
    *(getattr(Tensor, name).__set__ for name in ("requires_grad", "data")),
)


@dataclass
class Recording:
    graph: GraphModule
    nodes: list[Node]
    """The operators that the results need, in order. `meta["no_grad"]` says that autograd passed one by,
    and `meta["draw"]` numbers the random ones."""
    own_backward: bool
    """Whether torch's gradient may be other than the derivative of the operators."""


def record(
    fn: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], around: tracing.Surroundings
) -> Recording:
    """`fn` traced on tensors like `inputs`. The roots of `around` include the "model"."""
    model = around.roots["model"]
    recorder, watcher = _Recorder(model), _AutogradWatcher()

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        with sdpa_kernel(SDPBackend.MATH), watcher, recorder:
            results = fn(*tensors)
        recorder.finish(results)
        return results

    try:
        graph = tracing.trace(run, inputs, around)
    except Exception as error:
        reads_values = _READS_VALUES.search(f"{type(error).__name__} {error}")
        if isinstance(error, InputError) or not (reads_values or isinstance(error, UntraceableError)):
            raise
        reason = "Python's control flow or a shape depends on a tensor's values" if reads_values else error
        line = _line(reversed(list(traceback.walk_tb(error.__traceback__))))
        raise InputError(f"JAX cannot run this function: {reason}.{line}") from error
    nodes = _needed(graph)
    _require_rules(nodes)
    hooked = any(module._backward_hooks for module in model.modules())
    return Recording(graph, nodes, recorder.own_backward or watcher.own_backward or hooked)


class _AutogradWatcher(TorchFunctionMode):
    """Sees what a function does to tensors without calling an operator."""

    own_backward = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.own_backward |= func in _CHANGES_BACKWARD
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    """Decomposes operators until they have rules, and notes on each node what the graph does not hold."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.own_backward = False
        self._names = {id(module): name for name, module in model.named_modules()}
        self._nesting: Counter[Any] = Counter()
        self._draws = itertools.count()
        self._coin: Tensor | None = None
        self._library_calls: list[tuple[Any, list[Node], Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if func is aten.lt.Scalar and args[0] is self._coin and args[1] <= 0:
            return torch.tensor(False)  # Transformers' LayerDrop branches on a draw even at a rate of 0.
        result = self._decomposed(func, args, kwargs)
        if result is not NotImplemented:
            return result
        result = func(*args, **kwargs)
        tensors = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
        if any(isinstance(n, torch.SymInt) and free_unbacked_symbols(n) for t in tensors for n in t.shape):
            raise UntraceableError("a shape depends on a tensor's values")
        if func is aten.rand.default and not result.ndim:
            self._coin = result
        self._annotate(func, tensors)
        return result

    def _decomposed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.detach.default or any(isinstance(arg, torch.Generator) for arg in kwargs.values()):
            return NotImplemented  # The first would lose its meaning, and the tracer refuses the second.
        composite = decompositions.is_composite(func)
        if (registry.find(func) and not composite) or self._nesting[func] >= _MAX_NESTING:
            return NotImplemented
        self._nesting[func] += 1
        try:
            with self:
                if composite:
                    return func.decompose(*args, **kwargs)
                return decompositions.decompose(func, args, kwargs)
        finally:
            self._nesting[func] -= 1

    def _annotate(self, func: Any, results: list[Tensor]) -> None:
        latest = reversed(get_proxy_mode().tracer.graph.nodes)  # type: ignore[union-attr]
        nodes = list(itertools.takewhile(lambda node: "no_grad" not in node.meta, latest))
        rule = registry.find(func)
        for node in nodes:
            # The tracer may record `detach` as a plain alias.
            node.meta["no_grad"] = not torch.is_grad_enabled() or func is aten.detach.default
            if node.target is func and rule is None:
                node.meta["used_by"] = self._user()
            elif node.target is func and rule and "key" in rule.keywords:
                node.meta["draw"] = next(self._draws)
        if func.namespace != "aten":
            self._library_calls.append((func, nodes, results))
        elif not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            self.own_backward = True  # Only the forward of an autograd.Function runs like this.
        self.own_backward |= torch._C._current_autograd_node() is not None

    def _user(self) -> str:
        if (node := torch._C._current_autograd_node()) is not None:
            return f"the backward pass ({node.name()})"
        for frame, _ in traceback.walk_stack(sys._getframe()):
            module = frame.f_locals.get("self")
            if isinstance(module, nn.Module) and id(module) in self._names:
                return f"{self._names[id(module)] or 'the model'} ({type(module).__name__})"
        return "the function itself"

    def finish(self, results: Sequence[Tensor]) -> None:
        """A library's operator runs inside an autograd.Function, so only its results tell the grad mode."""
        derivable = set()
        for func, nodes, tensors in self._library_calls:
            for node in nodes:
                node.meta["no_grad"] = not any(tensor.requires_grad for tensor in tensors)
            definition = torch._library.custom_ops._maybe_get_opdef(func)
            if func.namespace == "torchvision" or (definition and definition._backward_fn is None):
                derivable.add(f"GeneratedBackwardFor_{func.namespace}_{func._opname}_{func._overloadname}")
        pending, seen = [result.grad_fn for result in results], set()
        while pending:
            step: Any = pending.pop()
            if step is None or step in seen:
                continue
            seen.add(step)
            pending += [child for child, _ in step.next_functions]
            if isinstance(step, BackwardCFunction):
                function = step._forward_cls  # type: ignore[attr-defined]
                known = function.__name__ in derivable or function.__module__.startswith(_OURS)
                self.own_backward |= not known
            self.own_backward |= "CppNode" in step.name()


def written_arguments(operator: Any) -> list[int]:
    """The positions of the arguments whose elements the operator overwrites."""
    if not isinstance(operator, torch._ops.OpOverload) or torch.Tag.inplace_view in operator.tags:
        return []
    arguments = enumerate(operator._schema.arguments)
    return [place for place, argument in arguments if argument.alias_info and argument.alias_info.is_write]


def _needed(graph: GraphModule) -> list[Node]:
    needed: dict[Node, None] = {}
    for node in reversed(graph.graph.nodes):
        if (
            node.op == "output"
            or written_arguments(node.target)
            or any(user in needed for user in node.users)
        ):
            needed[node] = None
    return [node for node in reversed(needed) if node.op not in ("placeholder", "output")]


def _require_rules(nodes: Iterable[Node]) -> None:
    users: dict[str, dict[str, None]] = {}
    for node in nodes:
        if "used_by" in node.meta and not isinstance(node.meta.get("val"), torch.SymInt):
            users.setdefault(registry.full_name(node.target), {})[node.meta["used_by"]] = None
    if users:
        lines = "".join(f"\n  {name}, used by {listed(places, 3)}" for name, places in users.items())
        raise InputError(
            f"These operators have no JAX rule:{lines}\nAdd each with pipeline.register_jax_rule(name, fn)."
        )


def _line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost line that is the model's own, as a traceback shows it."""
    for summary in traceback.StackSummary.extract(frames):
        if not summary.filename.startswith(_MACHINERY) and not summary.filename.endswith("contextlib.py"):
            return f"\n  {summary.filename}:{summary.lineno}, in {summary.name}\n    {summary.line}"
    return ""
