import gc

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from torch.nn import functional as F

import pipeline
from pipeline import InputError, optim, wrap_jax
from pipeline.compiler import cuda_graph, tracing
from tests.helpers import assert_close, assert_same, classify, make_batch, mlp, run_steps

cross_entropy = wrap_jax(optax.softmax_cross_entropy_with_integer_labels)


def optax_loss(model, batch):
    return cross_entropy(model(batch["x"]), batch["y"]).mean()


def start(loss_fn, **options):
    return pipeline.init_state(pipeline.Task(mlp(), loss_fn), optim.sgd(0.3, 0.9), **options)


@pytest.mark.parametrize("backend", [None, "fx", "inductor"])
def test_an_optax_loss_trains_as_torchs_own_does(backend):
    step = pipeline.jit(pipeline.train_step, donate=True, compile=bool(backend), backend=backend or "fx")
    batches = [make_batch(seed) for seed in range(4)]
    actual = run_steps(start(optax_loss, accum_steps=2), batches, step)
    assert_close(actual, run_steps(start(classify), batches), atol=1e-5)
    assert (step.fallback, step.num_graphs) == (None, int(bool(backend)))


def test_a_graph_outlives_a_wrapper_made_inside_the_loss():
    def loss_fn(model, batch):
        return wrap_jax(lambda x: jnp.sum(x**2))(model(batch["x"]))

    step, state = pipeline.jit(pipeline.train_step, backend="fx"), start(loss_fn)
    first = step(state, make_batch())
    gc.collect()
    assert_same(step(state, make_batch()), first)
    assert step.fallback is None


def test_per_example_gradients_go_through_it():
    rows = {name: tensor[:, None] for name, tensor in make_batch().items()}
    actual, expected = (
        torch.func.vmap(lambda row, state=state: pipeline.compute_grads(state, row)[0])(rows)
        for state in (start(optax_loss), start(classify))
    )
    assert_close(actual, expected)


def test_trees_static_values_integer_results_and_second_derivatives():
    def fn(pair, *, power):
        return {
            "value": jnp.sin(pair["a"]) * pair["b"] ** power,
            "best": pair["a"].argmax(),
            "unused": pair["b"],
        }

    wrapped = wrap_jax(fn)
    a, b = (torch.rand(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    with jax.enable_x64(True):
        for power in (2, 3):
            result = wrapped({"a": a, "b": b}, power=power)
            assert_close([result["value"], result["best"]], [a.sin() * b**power, a.argmax()])
        assert torch.autograd.gradgradcheck(lambda a, b: wrapped({"a": a, "b": b}, power=3)["value"], (a, b))


def test_complex_gradients_follow_torchs_convention():
    z = torch.randn(4, dtype=torch.complex64, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(fn(z).imag.sum(), z) for fn in (wrap_jax(lambda z: z * z), torch.square)
    )
    assert_close(actual, expected)


def test_a_result_never_shares_memory_with_an_argument():
    x = torch.ones(64)
    wrap_jax(lambda x: x)(x).add_(1)
    assert_same(x, torch.ones(64))


def test_bf16_autocast_reaches_jax_as_bf16():
    seen = []

    def squares(x):
        seen.append(x.dtype)
        return jnp.square(x.astype("float32")).mean()

    actual, expected = (
        pipeline.compute_grads(start(lambda m, b, fn=fn: fn(m(b["x"])), precision="bf16"), make_batch())[0]
        for fn in (wrap_jax(squares), lambda x: F.mse_loss(x.float(), torch.zeros(12, 3)))
    )
    assert_close(actual, expected, atol=1e-3)
    assert set(seen) == {jnp.dtype("bfloat16")}


def test_it_is_never_captured_in_a_cuda_graph():
    negative = wrap_jax(jnp.negative)
    assert cuda_graph.can_capture(tracing.trace(lambda x: [-x], [torch.ones(())]))
    assert not cuda_graph.can_capture(tracing.trace(lambda x: [negative(x)], [torch.ones(())]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(1), torch.tensor([2**40])), "argument of add holds integers beyond 32 bits"),
        ((torch.ones(1), torch.ones(1, dtype=torch.float64)), "argument of add is torch.float64"),
        ((torch.ones(1), object()), "functools.partial"),
        ((1, 2), "without a tensor"),
    ],
)
def test_arguments_that_cannot_cross_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        wrap_jax(jnp.add)(*arguments)
