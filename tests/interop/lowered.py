"""Runs one torch function both ways, and compares values and gradients."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import pipeline
from pipeline.interop.jax.lowering.translation import plain

UNOPTIMISED = {"xla_backend_optimization_level": 0}  # Compiling takes a fraction of the time.


def slow_but(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def state_of(model=None, loss_fn=None, **options):
    model = nn.Linear(1, 1) if model is None else model
    return pipeline.init_state(pipeline.Task(model, loss_fn), pipeline.optim.sgd(0.1), **options)


def primitives(jaxpr):
    """The names of all primitives, those of inner programs included."""
    names = {equation.primitive.name for equation in jaxpr.eqns}
    return names.union(*map(primitives, jax.extend.core.subjaxprs(jaxpr)))


def relative_error(actual, expected):
    """The largest difference between two dicts of tensors, relative to the largest expected value."""
    assert actual.keys() == expected.keys()
    largest = max(float(tensor.abs().max()) for tensor in expected.values())
    return max(float((actual[k] - v).abs().nan_to_num(np.inf).max()) for k, v in expected.items()) / largest


def loss_and_gradient_errors(state, batch, loss_fn=None):
    """`jax.value_and_grad` of `as_jax` in training mode against autograd. Nothing may call back."""
    loss_fn = loss_fn or state.task.loss_fn
    leaves = {name: param.clone().requires_grad_() for name, param in state.params.items()}
    loss = pipeline.apply_model(state, loss_fn, batch, params=leaves, train=True)
    grads = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)

    apply = pipeline.as_jax(state, loss_fn, train=True)
    fn = jax.jit(jax.value_and_grad(lambda *args: apply(*args, key=jax.random.key(0))[0]))
    traced = fn.trace(pipeline.to_jax(state)["params"], arrays := pipeline.to_jax(batch))
    assert not [name for name in primitives(traced.jaxpr.jaxpr) if "callback" in name]
    value, tree = pipeline.from_jax(quickly(traced)(pipeline.to_jax(state)["params"], arrays))
    found = {".".join(key.key for key in path): leaf for path, leaf in pytree.tree_leaves_with_path(tree)}
    return (
        relative_error({"loss": value}, {"loss": loss.detach()}),
        relative_error(found, dict(zip(leaves, grads, strict=True))),
    )


def quickly(traced):
    return traced.lower().compile(UNOPTIMISED)


def assert_agree(fn, *tensors, gradients=True, tolerance=1e-4):
    """`fn(*tensors)` and its gradient in JAX, both as JAX derives it and by torch's lowered backward pass."""
    moving = [place for place, t in enumerate(tensors) if gradients and _takes_gradient(fn, tensors, t)]

    def with_grads(*tensors):
        leaves = [t.detach().requires_grad_(place in moving) for place, t in enumerate(tensors)]
        results = jax.tree.leaves(plain(fn(*(leaf.clone() for leaf in leaves))))
        live = [(r * _weights(torch, r)).sum() for r in results if r.is_floating_point() and r.requires_grad]
        chosen = [leaves[place] for place in moving]
        grads = torch.autograd.grad(sum(live), chosen, materialize_grads=True) if live else []
        return [result.detach() for result in results], list(grads)

    values, grads = with_grads(*tensors)
    state = state_of()
    forward = pipeline.as_jax(state, lambda model, *args: fn(*args))
    backward = pipeline.as_jax(state, lambda model, *args: with_grads(*args)[1])

    def both(params, arrays):
        def objective(chosen):
            replaced = dict(zip(moving, chosen, strict=True))
            results = jax.tree.leaves(forward(params, *(replaced.get(i, a) for i, a in enumerate(arrays))))
            inexact = [result for result in results if jnp.issubdtype(result.dtype, jnp.floating)]
            return sum((result * _weights(jnp, result)).sum() for result in inexact), results

        chosen = [arrays[place] for place in moving]
        if not grads:
            return objective(chosen)[1], [], []
        derived, results = jax.grad(objective, has_aux=True)(chosen)
        return results, derived, backward(params, *arrays)

    arguments = pipeline.to_jax(state)["params"], pipeline.to_jax(list(tensors))
    expected = {"values": values, "derived": grads, "traced": grads}
    found = dict(zip(expected, quickly(jax.jit(both).trace(*arguments))(*arguments), strict=True))
    found = pipeline.from_jax(found, like=expected)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _takes_gradient(fn, tensors, chosen):
    """torch refuses one for some arguments, such as class weights and running statistics."""
    try:
        fn(*(t.detach().requires_grad_(t is chosen).clone() for t in tensors))
    except RuntimeError:
        return False
    return True


def _weights(library, like):
    """A cotangent that differs from element to element."""
    return library.cos(library.arange(int(np.prod(like.shape))) * 1.0).reshape(like.shape)
