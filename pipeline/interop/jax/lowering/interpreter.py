"""Runs a recorded graph on JAX arrays, one rule for each node."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from pipeline.core.errors import InputError
from pipeline.interop.jax import arrays
from pipeline.interop.jax.lowering import integers, registry, sizes
from pipeline.interop.jax.lowering.integers import Bound
from pipeline.interop.jax.lowering.recording import Recording, written_arguments
from pipeline.interop.jax.lowering.rules import shapes
from pipeline.interop.jax.lowering.slots import Slot, View, unseen_by_autograd

# A rule gets these only if it asks for them by name. The result is cast to `dtype` in any case.
_PLACEMENT = frozenset(
    {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
)
_INDICES = ("index", "indices")
_ON_NUMBERS: dict[str, Any] = {
    "sym_max": jnp.maximum,
    "sym_min": jnp.minimum,
    "sym_not": jnp.logical_not,
    "sym_ite": jnp.where,
}


def run(
    recording: Recording, inputs: Sequence[Array], key: Array | None, differentiable: bool
) -> list[Array]:
    """The graph's results. With `differentiable`, JAX's gradients stop where autograd's would."""
    interpreter = _Interpreter(recording, inputs, key, differentiable)
    for node in recording.nodes:
        try:
            interpreter.values[node] = interpreter.compute(node)
        except NotImplementedError as error:
            raise InputError(f"JAX cannot run this use of {node.target}: {error}.") from error
    results = map_arg(recording.graph.graph.output_node().args[0], interpreter.values.__getitem__)
    return [_narrowed(slot, "A result") for slot in results]  # type: ignore[union-attr, arg-type]


@functools.cache
def _dtype(dtype: torch.dtype, x64: bool) -> Any:
    """Without 64-bit mode, a float64 inside the function, such as a schedule's, is computed in float32."""
    narrower = {} if x64 else {torch.float64: torch.float32, torch.complex128: torch.complex64}
    return arrays.jax_dtype(narrower.get(dtype, dtype), "A tensor")


def _narrowed(slot: Slot, what: str | None) -> Array:
    if not integers.is_wide(value := slot.read()):
        return jnp.asarray(value)
    if what:
        integers.require_fit(slot.base.bound, what)
    return integers.saturated(value)


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _leaves(tree: Any) -> list[Any]:
    return [leaf for part in tree for leaf in _leaves(part)] if isinstance(tree, list | tuple) else [tree]


class _Interpreter:
    def __init__(self, recording: Recording, inputs: Sequence[Array], key: Any, differentiable: bool) -> None:
        self.graph, self.key, self.differentiable = recording.graph, key, differentiable
        self.x64 = jax.config.jax_enable_x64
        self.values: dict[Node, Any] = {}
        self.symbols: dict[Any, Any] = {}
        for node, array in zip(self.graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
            example = node.meta["val"]
            self.values[node] = Slot(array, example, integers.GIVEN)
            pairs = zip(example.shape, array.shape, strict=True)
            self.symbols |= {ours.node.expr: size for ours, size in pairs if isinstance(ours, torch.SymInt)}

    def compute(self, node: Node) -> Any:
        example = node.meta.get("val")
        if node.op == "get_attr":
            return self._constant(operator.attrgetter(str(node.target))(self.graph))
        if isinstance(example, torch.SymInt) and not free_unbacked_symbols(example):
            return sizes.evaluate(example, self.symbols)
        args, kwargs = map_arg((node.args, node.kwargs), self.values.__getitem__)
        target: Any = node.target
        if not isinstance(target, torch._ops.OpOverload):
            return self._python_call(target, args)
        named = _with_defaults(target, args, kwargs)
        if (target.is_view or torch.Tag.inplace_view in target.tags) and target._opname != "resize_":
            return self._view(node, named)
        return self._call(node, named)

    def _constant(self, tensor: Tensor) -> Slot:
        tensor, bound = tensor.detach().cpu(), integers.GIVEN
        if tensor.dtype == torch.int64 and tensor.numel():
            bound = integers.exactly(float(tensor.double().abs().max()))
        with integers.room(bound.certain > integers.LIMIT):
            dtype = arrays.torch_dtype(_dtype(tensor.dtype, jax.config.jax_enable_x64), "A constant")
            return Slot(jnp.asarray(arrays.to_numpy(tensor.to(dtype), "A constant")), tensor, bound)

    def _python_call(self, target: Any, args: Sequence[Any]) -> Any:
        """Picks one of an operator's results, or computes with numbers that `item` gave or with sizes."""
        name = target.__name__
        if hasattr(operator, name):
            return target(*args)
        if name in ("sym_float", "sym_sum"):
            return jnp.asarray(args[0], float) if name == "sym_float" else sum(_leaves(args))
        fn = _ON_NUMBERS.get(name) or getattr(jnp, name.removeprefix("_").removeprefix("sym_"), None)
        if fn is None:
            raise NotImplementedError("it has no counterpart for a number that is read from a tensor")
        return fn(*args)

    def _outline(self, example: Any) -> Any:
        if not isinstance(example, Tensor):
            return example
        shape = tuple(sizes.evaluate(size, self.symbols) for size in example.shape)
        return jax.ShapeDtypeStruct(shape, _dtype(example.dtype, self.x64))

    def _apply(self, node: Node, named: dict[str, Any], out: Any) -> Any:
        target: Any = node.target
        rule = registry.find(target)
        assert rule is not None
        by_name = {argument.name for argument in target._schema.arguments if argument.kwarg_only}
        kwargs = {name: named[name] for name in by_name if name in rule.keywords or name not in _PLACEMENT}
        if "out" in rule.keywords:
            kwargs["out"] = out
        if "index_strides" in rule.keywords:
            strides = _example(node.args[2]).stride()  # type: ignore[arg-type]
            kwargs["index_strides"] = [stride if isinstance(stride, int) else None for stride in strides]
        if "key" in rule.keywords:
            kwargs["key"] = jax.random.fold_in(self.key, node.meta["draw"])
        return rule.fn(*(value for name, value in named.items() if name not in by_name), **kwargs)

    def _view(self, node: Node, named: dict[str, Any]) -> Slot:
        target: Any = node.target
        (first, parent), *_ = named.items()
        name, example = registry.base_name(target).removeprefix("aten::"), node.meta["val"]
        out, memory = self._outline(example), lambda whole: whole
        detached = self.differentiable and node.meta["no_grad"]
        if name == "as_strided":
            parent, offset = parent.base, sizes.evaluate(example.storage_offset(), self.symbols)
            named, memory = {**named, "storage_offset": offset}, _memory_of(parent.example)

        def take(whole: Array) -> Array:
            part = self._apply(node, {**named, first: memory(whole)}, out)
            return lax.stop_gradient(part) if detached else part

        return View(parent, take, _inverse(name, target._overloadname, [*named.values()][1:]), detached)

    def _call(self, node: Node, named: dict[str, Any]) -> Any:
        """An operator that makes new tensors, or overwrites some of its arguments."""
        places, examples = written_arguments(node.target), _example(node)
        written = [[*named.values()][place] for place in places]
        if places:
            examples = map_arg([node.args[place] for place in places], _example)
            examples, written = (examples[0], written[0]) if len(places) == 1 else (examples, written)
        if not any(isinstance(leaf, Tensor) for leaf in _leaves(examples)):
            return self._apply(node, self._arrays(node.target, named), None)
        bound, wide = (integers.GIVEN, False) if self.x64 else _width(node, named)
        results = self._results(node, named, examples, wide)
        unseen = self.differentiable and node.meta["no_grad"]
        results = lax.stop_gradient(results) if unseen else results
        if not places:
            return _map(lambda example, value: Slot(value, example, bound), examples, results)
        for slot, value in zip(_leaves(written), _leaves(results), strict=True):
            slot.write(unseen_by_autograd(slot.read(), value) if unseen else value)
            slot.base.bound = bound if slot is slot.base else integers.widest([slot.base.bound, bound])
        return written

    def _results(self, node: Node, named: dict[str, Any], examples: Any, wide: bool) -> Any:
        """With `wide`, integers are kept in 64 bits for as long as they are integers."""
        out, values = _map(self._outline, examples), self._arrays(node.target, named)
        if wide and examples.dtype == torch.int64:
            out = jax.ShapeDtypeStruct(out.shape, np.dtype("int64"))
        with integers.room(wide):
            values = self._promoted(node, values, out)
        with integers.room(wide and not jnp.issubdtype(out.dtype, jnp.inexact)):
            return _map(functools.partial(_conformed, node.target), out, self._apply(node, values, out))

    def _arrays(self, target: Any, named: dict[str, Any]) -> dict[str, Any]:
        def read(name: str, arg: Any) -> Any:
            if not isinstance(arg, Slot):
                return arg
            if name in _INDICES:  # One that does not fit in 32 bits is out of range anyway.
                return _narrowed(arg, None)
            return arg.read() if integers.can_widen(target) else _narrowed(arg, f"An argument of {target}")

        return {name: _map(functools.partial(read, name), arg) for name, arg in named.items()}

    def _promoted(self, node: Node, values: dict[str, Any], out: Any) -> dict[str, Any]:
        rule = registry.find(node.target)
        if rule is None or rule.promote is None:
            return values
        if rule.promote == "common":
            common = torch.result_type(*map_arg(node.args[:2], _plain_example))  # type: ignore[arg-type, misc]
            dtype = _dtype(common, jax.config.jax_enable_x64 and (self.x64 or common == torch.int64))
        else:
            dtype = _leaves(out)[0].dtype
            dtype = jnp.float32 if dtype in (jnp.bfloat16, jnp.float16) else dtype
        schema = node.target._schema.arguments  # type: ignore[union-attr]
        sized = {argument.name for argument in schema if "int" in str(argument.type)}
        return {
            name: jnp.asarray(value).astype(dtype)
            if _is_array(value) or (name not in sized and jax.export.is_symbolic_dim(value))
            else value
            for name, value in values.items()
        }


def _width(node: Node, named: dict[str, Any]) -> tuple[Bound, bool]:
    """A bound on the operator's int64 results, and whether it must run in 64 bits."""
    target: Any = node.target
    given = [leaf for name, arg in named.items() if name not in _INDICES for leaf in _leaves(arg)]
    given = given[1:] if target._opname in ("copy", "copy_", "full_like", "new_full") else given
    large = [integers.exactly(leaf) for leaf in given if type(leaf) is int and abs(leaf) > integers.LIMIT]
    wide = bool(large) or any(isinstance(leaf, Slot) and integers.is_wide(leaf.read()) for leaf in given)
    if not any(getattr(leaf, "dtype", None) == torch.int64 for leaf in _leaves(_example(node))):
        return integers.GIVEN, wide and integers.can_widen(target)
    examples = _with_defaults(target, *map_arg((node.args, node.kwargs), _example))
    bound = integers.of_result(target, [*filter(None, map(_bound_of, given))], [*examples.values()])
    if integers.can_widen(target):
        return bound, wide or bound.certain > integers.LIMIT
    integers.require_fit(integers.widest([bound, *large]), f"The result of {target}")
    return Bound(min(bound.certain, integers.LIMIT), bound.likely), False


def _example(node: Node) -> Any:
    return node.meta.get("val")


def _plain_example(node: Node) -> Any:
    """A tensor or a number that promotes as the node's value does."""
    example = _example(node)
    if isinstance(example, Tensor):
        return torch.empty((1,) * min(example.ndim, 1), dtype=example.dtype)
    return 0.0 if isinstance(example, torch.SymFloat) else 0


def _bound_of(value: Any) -> Bound | None:
    if isinstance(value, Slot):
        dtype = value.base.example.dtype
        return value.base.bound if dtype == torch.int64 else integers.of_dtype(dtype)
    if isinstance(value, int | float):
        return integers.exactly(value)
    if jax.export.is_symbolic_dim(value):
        return integers.Bound(integers.LIMIT, 1)
    return integers.GIVEN if _is_array(value) else None


def _map(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`fn` over the leaves of nested lists and tuples, None included."""
    if isinstance(tree, list | tuple):
        return [_map(fn, *parts) for parts in zip(tree, *others, strict=True)]
    return fn(tree, *others)


def _with_defaults(target: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument by name, in the schema's order."""
    return {
        argument.name: args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        for place, argument in enumerate(target._schema.arguments)
    }


def _conformed(target: Any, out: Any, value: Any) -> Any:
    """A rule's result with torch's dtype and with its axes of length 1."""
    if out is None or value is None:
        return None
    value = value if _is_array(value) else jnp.asarray(value)
    if value.shape != out.shape:
        if [size for size in value.shape if size != 1] != [size for size in out.shape if size != 1]:
            raise InputError(f"The JAX rule of {target} gave the shape {value.shape}, not {out.shape}.")
        value = value.reshape(out.shape)
    if jnp.iscomplexobj(value) and not jnp.issubdtype(out.dtype, jnp.complexfloating):
        value = value.real
    exact = value.dtype == out.dtype and not getattr(value, "weak_type", True)
    return value if exact else lax.convert_element_type(value, out.dtype)


def _memory_of(example: Tensor) -> Callable[[Array], Array]:
    """Array -> its elements in the order in which torch would have stored them."""
    order = sorted(range(example.ndim), key=example.stride, reverse=True)
    if not example.permute(order).is_contiguous() or example.storage_offset():
        raise NotImplementedError("the tensor's memory has gaps")
    return lambda whole: whole.transpose(order).ravel()


def _inverse(name: str, overload: str, options: Sequence[Any]) -> Callable[[Array, Array], Array] | None:
    """How to write through a view. None stands for the general way, which scatters element by element."""

    def refuse(*_: Array) -> Array:
        raise NotImplementedError(f"it writes through {name}")

    if overload == "dtype" or name in ("_conj", "view_as_complex"):
        return refuse
    if name in (*shapes.RESHAPES, "detach"):
        return lambda whole, part: part.reshape(whole.shape)
    if name in ("select", "slice"):
        scatter: Any = shapes.select_scatter if name == "select" else shapes.slice_scatter
        return lambda whole, part: scatter(whole, part, *options)
    if name == "view_as_real":
        return lambda whole, part: lax.complex(part[..., 0], part[..., 1])
    return None
