"""Gives a lowered function torch's gradient.

For most functions that is the derivative of the rules, and JAX is left to find it. A function with a
custom autograd.Function, a hook or a backward pass inside gets torch's own backward pass, lowered as well.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.custom_derivatives import SymbolicZero
from torch import Tensor

from pipeline.compiler.tracing import Surroundings
from pipeline.core.errors import InputError
from pipeline.interop.jax.lowering import interpreter
from pipeline.interop.jax.lowering.recording import Recording, record

FlatFn = Callable[..., list[Tensor]]
Program = Callable[[list[Array], Any], list[Array]]
"""(inputs, random key or None) -> results."""


@jax.tree_util.register_static
class _Wanted(tuple[bool, ...]):
    """For each input, whether JAX asks for its gradient."""


def final(fn: FlatFn, examples: Sequence[Tensor], around: Surroundings) -> Program:
    """For a function that holds a backward pass. Differentiating the result is refused."""
    program = jax.custom_jvp(_program(record(fn, examples, around), differentiable=False))

    @program.defjvp
    def refuse(*_: Any) -> None:
        raise InputError(
            "JAX cannot differentiate through torch's own backward pass: not through as_jax_step, and not "
            "twice through a function with a custom autograd.Function, a hook or autograd.grad in it."
        )

    return program


def differentiable(
    fn: FlatFn, examples: Sequence[Tensor], roles: Sequence[str], around: Surroundings
) -> Program:
    """`roles` says of each input whether it is among the "params", "buffers", "frozen" or "args"."""

    def record_with(tracked: Callable[[str], bool]) -> Recording:
        flags = [tracked(role) for role in roles]
        return record(lambda *tensors: fn(*_tracked(tensors, flags, roles)[1]), examples, around)

    try:
        recording = record_with(lambda role: role != "buffers")
    except RuntimeError:  # Some operators refuse an argument that requires a gradient, such as class weights.
        recording = record_with(lambda role: role == "params")
        recording.own_backward = True
    if recording.own_backward:
        return _with_torch_backward(_program(recording, differentiable=False), fn, examples, roles, around)
    return _program(recording, differentiable=True)


def _program(recording: Recording, differentiable: bool) -> Program:
    def program(inputs: list[Array], key: Any) -> list[Array]:
        if key is None and any("draw" in node.meta for node in recording.nodes):
            raise InputError(
                "This function draws random numbers, as dropout does. Pass key=jax.random.key(n)."
            )
        return interpreter.run(recording, inputs, key, differentiable)

    return program


def _tracked(
    tensors: Sequence[Tensor], flags: Sequence[bool], roles: Sequence[str]
) -> tuple[list[Tensor], list[Tensor]]:
    """The leaves, which require a gradient where flagged, and what the function gets: an argument is copied,
    because the function may change it in place."""
    with torch._C.DisableTorchFunction():  # This use of `requires_grad_` is not the function's own.
        leaves = [
            tensor.requires_grad_()
            if flag and (tensor.is_floating_point() or tensor.is_complex())
            else tensor
            for tensor, flag in zip(tensors, flags, strict=True)
        ]
    copies = [
        leaf.clone() if leaf.requires_grad and role in ("args", "buffers") else leaf
        for leaf, role in zip(leaves, roles, strict=True)
    ]
    return leaves, copies


def _with_torch_backward(
    forward: Program, fn: FlatFn, examples: Sequence[Tensor], roles: Sequence[str], around: Surroundings
) -> Program:
    """The backward program runs the forward pass again, with the same key. XLA merges most of the two."""

    @functools.cache
    def backward_program(wanted: tuple[bool, ...], seeded: tuple[tuple[int, Any], ...]) -> Program:
        def pull_back(*tensors: Tensor) -> list[Tensor]:
            leaves, inputs = _tracked(tensors[: len(examples)], wanted, roles)
            results = fn(*inputs)
            pairs = zip((results[place] for place, _ in seeded), tensors[len(examples) :], strict=True)
            if live := [(result, grad.to(result.dtype)) for result, grad in pairs if result.requires_grad]:
                roots, seeds = zip(*live, strict=True)
                torch.autograd.backward(roots, seeds)
            chosen = [leaf for leaf, flag in zip(leaves, wanted, strict=True) if flag]
            return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in chosen]

        grads = [torch.empty(shape, dtype=dtype, device=examples[0].device) for _, (shape, dtype) in seeded]
        return final(pull_back, [*examples, *grads], around)

    def forward_rule(inputs: Any, key: Any) -> Any:
        wanted = _Wanted(part.perturbed for part in inputs)
        inputs, key = jax.custom_derivatives.custom_vjp_primal_tree_values((inputs, key))
        return program(inputs, key), (inputs, key, wanted)

    def backward_rule(saved: Any, grads: Any) -> Any:
        inputs, key, wanted = saved
        given = {
            place: grad
            for place, grad in enumerate(grads)
            if not isinstance(grad, SymbolicZero) and jnp.issubdtype(grad.dtype, jnp.inexact)
        }
        seeded = tuple(
            (place, (grad.shape, getattr(torch, grad.dtype.name))) for place, grad in given.items()
        )
        # For complex numbers, torch's gradient is the conjugate of JAX's.
        results = iter(backward_program(wanted, seeded)([*inputs, *(g.conj() for g in given.values())], key))
        return [next(results).conj() if flag else None for flag in wanted], None

    program = jax.custom_vjp(forward)
    program.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    return program
