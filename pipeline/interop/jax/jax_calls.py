"""`wrap_jax`: a JAX function as one differentiable torch operator."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.compiler.flat_tree import FlatTree, describe
from pipeline.core import modes
from pipeline.core.errors import InputError
from pipeline.interop.jax import arrays
from pipeline.interop.jax.lowering.registry import rule

# An operator takes no Python objects, so it finds its function by name.
_PROGRAMS: "weakref.WeakValueDictionary[str, _Program]" = weakref.WeakValueDictionary()
_IN_GRAPHS: set["_Program"] = set()
_NUMBERS = itertools.count()


def wrap_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as a function of tensors that autograd, `jit` and torch.func's `grad` and `vmap` can go through.

    Arguments and results are trees of tensors. `fn` runs under `jax.jit`, so it must be pure; arguments
    that are Python values are static. The backward pass runs it again. Wrap it once, outside the loss.
    """
    programs: dict[Hashable, tuple[_Program, Any]] = {}

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        inputs = FlatTree((args, kwargs))
        tensors = inputs.tensors
        if not tensors:
            raise InputError(f"{_name(fn)} was called without a tensor. Call the JAX function itself.")
        key = _signature(fn, args, kwargs)
        if key not in programs:
            programs[key] = _flat_program(fn, inputs.without_values(), tensors)
        program, structure = programs[key]
        return jax.tree.unflatten(structure, _Call.apply(program, *tensors))

    return call


def _name(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", "The JAX function")


def _signature(fn: Callable[..., Any], args: Any, kwargs: Any) -> Hashable:
    leaves, structure = pytree.tree_flatten((args, kwargs))
    try:
        return structure, *((x.shape, x.dtype) if isinstance(x, Tensor) else describe(x) for x in leaves)
    except modes.UntraceableError as error:
        raise InputError(
            f"{_name(fn)} takes tensors and plain values, and {error}. Bind it with functools.partial first."
        ) from None


def _flat_program(
    fn: Callable[..., Any], inputs: FlatTree, tensors: Sequence[Tensor]
) -> tuple["_Program", Any]:
    structures = []

    def flat_fn(*values: Any) -> list[Any]:
        args, kwargs = inputs.rebuild(values)
        results, structure = jax.tree.flatten(fn(*args, **kwargs))
        structures.append(structure)
        return results

    return _Program(flat_fn, tensors, _name(fn)), structures[0]


class _Program:
    """A JAX function from a list of arrays of fixed shapes to another."""

    def __init__(self, fn: Callable[..., list[Any]], inputs: Sequence[Tensor], title: str) -> None:
        self.fn, self.title, self.derived = jax.jit(fn), title, dict[Hashable, _Program]()
        shapes = [
            jax.ShapeDtypeStruct(tuple(x.shape), arrays.jax_dtype(x.dtype, f"An argument of {title}"))
            for x in inputs
        ]
        self.outputs = [
            (tuple(result.shape), arrays.torch_dtype(result.dtype, f"A result of {title}"))
            for result in self.fn.eval_shape(*shapes)
        ]
        # Inductor's cache on disk knows a graph by its text, which must then tell the results' shapes.
        self.name = f"{next(_NUMBERS)} {self.outputs}"
        _PROGRAMS[self.name] = self

    def derive(self, key: Hashable, fn: Callable[..., list[Any]], inputs: Sequence[Tensor]) -> "_Program":
        key = key, *((x.shape, x.dtype) for x in inputs)
        if key not in self.derived:
            self.derived[key] = _Program(fn, inputs, self.title)
        return self.derived[key]


@torch.library.custom_op("purestep::call_jax", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _call_jax(name: str, inputs: list[Tensor]) -> list[Tensor]:
    program, device = _PROGRAMS[name], _device_of(inputs)
    # The inputs can be shared: taking the results waits until JAX has finished with them.
    values = [arrays.to_array(x.to(device), f"An argument of {program.title}", copy=False) for x in inputs]
    return [arrays.to_tensor(result, program.title).to(device) for result in program.fn(*values)]


@_call_jax.register_fake
def _trace_jax(name: str, inputs: list[Tensor]) -> list[Tensor]:
    _IN_GRAPHS.add(_PROGRAMS[name])  # The graph may outlive the wrapper.
    device = _device_of(inputs)
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in _PROGRAMS[name].outputs]


@rule("purestep::call_jax")
def _call_natively(name: str, inputs: list[Any]) -> list[Any]:
    return _PROGRAMS[name].fn(*inputs)


def _device_of(inputs: Sequence[Tensor]) -> torch.device:
    return next((x.device for x in inputs if not x.is_cpu), inputs[0].device)


class _Call(torch.autograd.Function):
    """Its backward pass and its batched form are calls too, so transforms nest to any depth."""

    @staticmethod
    def forward(program: _Program, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(_call_jax(program.name, list(inputs)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.program = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.mark_non_differentiable(*(x for x in output if not _is_inexact(x.dtype)))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        program, inputs = ctx.program, ctx.saved_tensors
        fn, size = program.fn, len(inputs)
        wanted = tuple(index for index in range(size) if ctx.needs_input_grad[1 + index])
        inexact = [index for index, (_, dtype) in enumerate(program.outputs) if _is_inexact(dtype)]

        def pull_back(*values: Any) -> list[Any]:
            def of_wanted(*chosen: Any) -> list[Any]:
                replaced = dict(zip(wanted, chosen, strict=True))
                results = fn(*(replaced.get(index, values[index]) for index in range(size)))
                return [results[index] for index in inexact]

            vjp = jax.vjp(of_wanted, *(values[index] for index in wanted))[1]
            # For complex numbers, torch's gradient is the conjugate of JAX's.
            return [grad.conj() for grad in vjp([cotangent.conj() for cotangent in values[size:]])]

        arguments = [*inputs, *(cotangents[index] for index in inexact)]
        results = _Call.apply(program.derive(("vjp", wanted), pull_back, arguments), *arguments)
        grads = {index: grad.to(inputs[index].device) for index, grad in zip(wanted, results, strict=True)}
        return None, *(grads.get(index) for index in range(size))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], program: _Program, *inputs: Tensor) -> Any:
        axes = tuple(in_dims[1:])
        results = _Call.apply(program.derive(("vmap", axes), jax.vmap(program.fn, axes), inputs), *inputs)
        return results, (0,) * len(results)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
