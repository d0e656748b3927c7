"""`as_jax` under JAX's transforms, and what it does with code that is more than a chain of operators."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import pipeline
from pipeline import InputError, as_jax, from_jax, to_jax
from pipeline.core.state_tree import nest
from tests.helpers import assert_close, classify, make_batch, mlp
from tests.interop.lowered import assert_agree, loss_and_gradient_errors, primitives, state_of


def as_function(fn):
    """A function of tensors alone as one of arrays."""
    state = state_of()
    apply, params = as_jax(state, lambda model, *args: fn(*args)), to_jax(state)["params"]
    return lambda *args, **kwargs: apply(params, *args, **kwargs)


def test_weights_are_arguments_and_each_shape_is_traced_once():
    traces = []

    def forward(model, x):
        traces.append(len(x))
        return model(x)

    state = state_of(mlp(batchnorm=True), freeze=["0"])
    other = state_of(mlp(batchnorm=True, seed=1), freeze=["0"])
    other.buffers["1.running_mean"] += 1
    apply, x = as_jax(state, forward), make_batch()["x"]
    assert_close(from_jax(apply(to_jax(state)["params"], to_jax(x))), pipeline.apply_model(state, forward, x))
    tree, seen = to_jax(other), len(traces)
    outputs = jax.jit(apply)(tree["params"], to_jax(x), buffers=tree["buffers"], frozen=tree["frozen"])
    assert len(traces) == seen
    assert_close(from_jax(outputs), pipeline.apply_model(other, forward, x))
    assert not jax.make_jaxpr(apply)(
        tree["params"], to_jax(x), buffers=tree["buffers"], frozen=tree["frozen"]
    ).consts
    with pytest.raises(InputError, match=r"lacks params\.1\.weight"):
        apply({"4": tree["params"]["4"]}, to_jax(x))


def test_training_mode_returns_batchnorms_new_statistics():
    model, x = mlp(batchnorm=True), make_batch()["x"]
    state = state_of(model)
    tree = to_jax(state)
    outputs, buffers = as_jax(state, train=True)(tree["params"], to_jax(x), buffers=tree["buffers"])
    assert_close(from_jax(outputs), model(x).detach())
    expected = nest(dict(model.named_buffers()))
    assert_close(from_jax(buffers, like=expected), expected)


def test_dropout_follows_the_key():
    state = state_of(nn.Sequential(nn.PReLU(), nn.Dropout(0.25), nn.Dropout(0.25)))
    apply, params, ones = as_jax(state, train=True), to_jax(state)["params"], jnp.ones(20_000)
    first, again, other = (apply(params, ones, key=jax.random.key(seed))[0] for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).any()
    assert (first != 0).mean() == pytest.approx(0.75**2, abs=0.02)  # The two layers draw apart.
    assert first.max() == pytest.approx(0.75**-2)
    assert (as_jax(state)(params, ones) == 1).all()
    with pytest.raises(InputError, match="Pass key="):
        apply(params, ones)


@pytest.mark.slow
def test_random_operators_have_torchs_distributions():
    def draw(x):
        chances = torch.tensor([0.1, 0.0, 0.9])
        draws = [
            x.clone().normal_(2, 3),
            x.clone().uniform_(-1, 5),
            x.clone().exponential_(2),
            torch.bernoulli(x),
        ]
        draws += [
            torch.randint(2, 9, x.shape),
            torch.multinomial(chances, len(x), True),
            torch.randperm(len(x)),
        ]
        return torch.stack([torch.stack(torch.std_mean(values.float())) for values in draws])

    torch.manual_seed(0)
    x = torch.full((20_000,), 0.3)
    assert_close(from_jax(as_function(draw)(x, key=jax.random.key(0))), draw(x), atol=0.02, rtol=0.04)


def test_vmap_and_second_derivatives_match_torch_func():
    state, batch = state_of(mlp()), make_batch()
    apply, params = as_jax(state, classify), to_jax(state)["params"]
    rows = {name: tensor[:, None] for name, tensor in batch.items()}

    def loss(params, batch):
        return pipeline.apply_model(state, classify, batch, params=params)

    expected = torch.func.vmap(torch.func.grad(loss), (None, 0))(state.params, rows)
    found = jax.jit(jax.vmap(jax.grad(apply), (None, 0)))(params, to_jax(rows))
    assert_close(from_jax(found, like=nest(expected)), nest(expected))
    hessian = jax.jit(jax.hessian(lambda x: apply(params, {"x": x, "y": to_jax(batch["y"])})))(
        to_jax(batch["x"])
    )
    assert_close(from_jax(hessian), torch.func.hessian(lambda x: loss(None, {**batch, "x": x}))(batch["x"]))


def test_bf16_and_float64_are_kept():
    x = make_batch()["x"]
    state = state_of(mlp(), precision="bf16")
    with torch.autocast("cpu", torch.bfloat16):
        expected = mlp()(x).detach()
    assert_close(from_jax(as_jax(state)(to_jax(state)["params"], x)), expected, atol=1e-2)
    halved = jax.tree.map(lambda array: array.astype(jnp.bfloat16), to_jax(state)["params"])
    assert_close(from_jax(as_jax(state_of(mlp()))(halved, x.bfloat16())), expected, atol=1e-2)
    with jax.enable_x64(True):
        batch = {**make_batch(), "x": x.double()}
        assert max(loss_and_gradient_errors(state_of(mlp(batchnorm=True).double(), classify), batch)) < 1e-12


def test_int64_arithmetic_does_not_wrap():
    def hashed(ids, table):
        mixed = torch.zeros(2, len(ids), dtype=torch.long)
        mixed[0] = ids * 2_654_435_761
        mixed[1] = (ids << 20) + torch.tensor(2**40)
        mixed *= 3
        rows = mixed.cumsum(1)[:, ids % 4] % 7
        return (
            table[rows],
            rows,
            (ids + ids) > 2**31,
            ids.sum() // 4,
            (table * 1e12).long() % 5,
            ids * ids * 1.0,
        )

    assert_agree(hashed, torch.tensor([5, 2**30, 2**29 + 1, 7, 2**30 + 3]) // 2, torch.arange(7.0) * 2**-20)


def test_an_integer_that_may_not_fit_is_refused():
    ids = np.array([2**20])
    with pytest.raises(InputError, match="beyond 32 bits"):
        as_function(lambda ids: ids)(ids * 2**20)
    with pytest.raises(InputError, match="may not fit in 32 bits"):
        as_function(lambda ids: ids * ids)(ids)
    assert as_function(lambda ids: ids + ids)(ids * 2**10) == 2**31 - 1
    with jax.enable_x64(True):
        assert as_function(lambda ids: ids * ids)(ids) == 2**40


def test_an_index_out_of_range_gives_nan():
    look_up = as_function(lambda ids, table: F.embedding(ids, table)[:, 0])
    assert jnp.isnan(look_up(jnp.array([2, 3, -1]), jnp.ones((3, 2)))).tolist() == [False, True, True]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


def hooked(x):
    y = x * 2
    if y.requires_grad:
        y.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return y.sin()


def penalised(x):
    x = x if x.requires_grad else x.requires_grad_()
    (slope,) = torch.autograd.grad(x.tanh().sum(), x, create_graph=True)
    return slope.square()


def written_through_views(x):
    y = x * 1
    row, flipped = y[1], y.T
    y[:, ::2] += 1
    flipped[0].sub_(row[:3].clone(), alpha=2)
    y.diagonal().zero_()
    y.view(-1)[5:7] = x[0, :2]
    y[y > 1] = 0.5
    y[2].copy_(x[0] + x[1])
    return row, flipped, y, y.exp2().clone().unsqueeze_(0)


def hidden_from_autograd(x):
    y, z = x * 2, (x * 3).detach()
    with torch.no_grad():
        y.clamp_(-1, 1)
        scale = x.exp()
    y.data[0] += 1
    z += x
    return y * scale, z * x.detach(), x * x.max().item()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: Reverse.apply(x).sin(),
        hooked,
        penalised,
        lambda x: checkpoint(torch.sin, x, use_reentrant=False),
        written_through_views,
        hidden_from_autograd,
    ],
    ids=["Function", "hook", "penalty", "checkpoint", "views", "no_grad"],
)
def test_gradients_are_autograds(fn):
    assert_agree(fn, torch.randn(3, 4, generator=torch.Generator().manual_seed(0)))


def test_a_custom_backward_sees_the_forward_passs_dropout():
    fn = as_function(lambda x: F.dropout(Reverse.apply(x), 0.5))
    outputs, pull_back = jax.vjp(lambda x: fn(x, key=jax.random.key(3)), jnp.ones(64))
    assert (pull_back(jnp.ones(64))[0] == -2 * outputs).all()
    with pytest.raises(InputError, match="cannot differentiate through torch's own backward"):
        jax.grad(lambda x: jax.grad(lambda x: fn(x, key=jax.random.key(3)) ** 2)(x))(1.0)


def test_a_wrapped_jax_function_becomes_itself():
    focal = pipeline.wrap_jax(optax.sigmoid_focal_loss)

    def loss_fn(model, batch):
        with torch.no_grad():
            weight = focal(model[4].bias, torch.ones(3)).sum()
        return weight * focal(model(batch["x"]), F.one_hot(batch["y"], 3).float(), gamma=2.0).mean()

    assert max(loss_and_gradient_errors(state_of(mlp(), loss_fn), make_batch())) < 1e-5


@torch.library.custom_op("jax_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def test_all_missing_operators_are_named_and_rules_can_be_added(monkeypatch):
    monkeypatch.setattr("pipeline.interop.jax.lowering.registry._REGISTERED", {})
    state = state_of(nn.Sequential(nn.Linear(4, 4), Apply(cube), Apply(torch.matrix_exp)))
    apply, params, x = as_jax(state), to_jax(state)["params"], make_batch(size=4)["x"] / 4
    with pytest.raises(InputError, match="register_jax_rule") as error:
        apply(params, x)
    assert "jax_tests::cube.default, used by 1 (Apply)" in str(error.value)
    assert "aten::linalg_matrix_exp.default, used by 2 (Apply)" in str(error.value)

    pipeline.register_jax_rule(cube, lambda x: x**3)
    pipeline.register_jax_rule("aten::linalg_matrix_exp")(lambda x: jax.scipy.linalg.expm(x))
    assert_close(from_jax(apply(params, x)), state.task.model(x).detach(), atol=1e-5)
    assert jax.grad(as_function(cube))(2.0 * jnp.ones(())) == 12
    pipeline.register_jax_rule(torch.ops.jax_tests.cube.default, lambda x: x[0])
    with pytest.raises(InputError, match=r"gave the shape \(4,\), not \(4, 4\)"):
        as_function(cube)(x)


def branching(x):
    if x.sum() > 0:
        return x
    return -x


@pytest.mark.parametrize(
    ("fn", "line"),
    [(branching, "if x.sum() > 0:"), (lambda x: x[x > 0], "x[x > 0]"), (lambda x: x.numpy(), "x.numpy()")],
)
def test_what_depends_on_values_is_refused_with_its_line(fn, line):
    with pytest.raises(InputError, match=r"depends on a tensor's values.*\n.*test_as_jax\.py:\d+") as error:
        as_function(fn)(jnp.ones(3))
    assert line in str(error.value)


def test_recurrent_layers_are_scans():
    state = state_of(nn.GRU(3, 4))
    jaxpr = jax.make_jaxpr(as_jax(state))(to_jax(state)["params"], jnp.ones((500, 2, 3))).jaxpr
    assert "scan" in primitives(jaxpr)
    assert len(str(jaxpr)) < 10_000
