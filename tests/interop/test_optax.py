import functools

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from flax.training import train_state

import pipeline
from pipeline import InputError, from_flax, from_jax, from_optax, optim, to_flax, to_jax, to_optax
from tests.helpers import assert_close, assert_same, make_batch, mlp_task, run_steps
from tests.interop.models import NNX_RENAMES, RENAMES, LinenNet, NnxNet, images, net_state
from tests.runs import run_ranks


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class LinenState(train_state.TrainState):
    batch_stats: dict


@jax.jit
def linen_step(state, batch):
    def loss_fn(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, changed = LinenNet().apply(variables, batch["x"], True, mutable="batch_stats")
        return cross_entropy(logits, batch["y"]), changed["batch_stats"]["bn"]

    grads, new = jax.grad(loss_fn, has_aux=True)(state.params)
    # Flax averages the biased variance of the 6 x 12 positions, and torch the unbiased one.
    kept = 0.9 * state.batch_stats["bn"]["var"]
    statistics = {"bn": {**new, "var": kept + (new["var"] - kept) * 72 / 71}}
    return state.apply_gradients(grads=grads, batch_stats=statistics)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.adamw(0.01, eps=1e-4, weight_decay=0.1), optax.adamw(0.01, eps=1e-4, weight_decay=0.1)),
        (optim.sgd(0.05, momentum=0.9), optax.sgd(0.05, momentum=0.9)),
    ],
    ids=["adamw", "sgd"],
)
def test_ten_steps_here_ten_in_flax_and_ten_here_equal_thirty_here(ours, theirs, tmp_path, record_property):
    pipeline.save(tmp_path / "ours", net_state(ours, steps=10))

    state = pipeline.restore(tmp_path / "ours", like=net_state(ours, seed=1))
    flax_state = LinenState.create(apply_fn=None, tx=theirs, **to_flax(state, renames=RENAMES))
    moments = to_optax(state, flax_state.opt_state, renames=RENAMES)
    flax_state = flax_state.replace(step=jnp.int32(10), opt_state=moments)
    for step in range(10, 20):
        flax_state = linen_step(flax_state, to_jax(images(step)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "flax", flax_state)
        checkpointer.wait_until_finished()
        saved = checkpointer.restore(tmp_path / "flax")

    variables = {name: saved[name] for name in ("params", "batch_stats")}
    state = from_flax(variables, net_state(ours, seed=2), renames=RENAMES)
    state = from_optax(saved["opt_state"], state, count=saved["step"], renames=RENAMES)
    state, _ = run_steps(state, map(images, range(20, 30)))

    expected = net_state(ours, steps=30)
    pair = [
        [s.params, s.opt_state, s.step, s.buffers["bn.running_mean"], s.buffers["bn.running_var"]]
        for s in (state, expected)
    ]
    differences = jax.tree.leaves(jax.tree.map(lambda a, b: float((a - b).abs().max()), *pair))
    record_property("largest_difference", max(differences))
    assert_close(*pair, atol=1e-4, rtol=0)


def test_an_nnx_optimizer_continues_a_run():
    ours, model = optim.adam(0.01, eps=1e-4), NnxNet(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01, eps=1e-4), wrt=nnx.Param)
    state = net_state(ours, steps=3)
    nnx.update(model, to_flax(state, nnx.state(model), renames=NNX_RENAMES))
    optimizer.opt_state = to_optax(state, optimizer.opt_state, renames=NNX_RENAMES)

    @nnx.jit
    def step(model, optimizer, batch):
        optimizer.update(model, nnx.grad(lambda model: cross_entropy(model(batch["x"]), batch["y"]))(model))

    step(model, optimizer, to_jax(images(3)))
    state = from_flax(nnx.state(model), net_state(ours, seed=1), renames=NNX_RENAMES)
    state, expected = from_optax(optimizer.opt_state, state, renames=NNX_RENAMES), net_state(ours, steps=4)
    assert_close([state.params, state.opt_state], [expected.params, expected.opt_state], atol=1e-5)


def torch_amsgrad(lr, b2=0.999, eps=1e-8):
    """As in docs/jax.md."""

    def correction(count):
        return jnp.sqrt(1 - b2 ** (count + 1))

    inject = optax.inject_hyperparams(optax.amsgrad)
    return inject(
        lambda n: lr * correction(n), b2=b2, eps=lambda n: eps * correction(n), bias_correction_nu=False
    )


def halves(transform):
    return optax.partition({"0": transform, "4": transform}, lambda params: {key: key for key in params})


PAIRS = {
    "sgd": (optim.sgd(0.1), optax.sgd(0.1)),
    "nesterov with decay": (
        optim.sgd(0.1, 0.9, 0.1, nesterov=True),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.9, nesterov=True)),
    ),
    "adam with decay": (
        optim.adam(0.05, weight_decay=0.1),
        optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.05)),
    ),
    "amsgrad": (optim.adam(0.05, (0.9, 0.5), 1e-2, amsgrad=True), torch_amsgrad(0.05, 0.5, 1e-2)),
    "clipped and scheduled adamw": (
        optim.adamw(lambda count: 0.1 / (1 + count), clip_norm=0.1),
        optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(lambda n: 0.1 / (1 + n), weight_decay=0.01)),
    ),
    "guarded and partitioned": (optim.adam(0.05), optax.apply_if_finite(halves(optax.adam(0.05)), 3)),
    "multi-step": (optim.adam(0.05), optax.MultiSteps(optax.adam(0.05), 1)),
}


@functools.partial(jax.jit, static_argnums=0)
def mlp_step(transform, params, opt_state, batch):
    def loss_fn(params):
        hidden = jnp.tanh(batch["x"] @ params["0"]["weight"].T + params["0"]["bias"])
        return cross_entropy(hidden @ params["4"]["weight"].T + params["4"]["bias"], batch["y"])

    updates, opt_state = transform.update(jax.grad(loss_fn)(params), opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def mlp_state(optimizer, steps=3, **options):
    state = pipeline.init_state(mlp_task(), optimizer, **options)
    return run_steps(state, map(make_batch, range(steps)))[0]


@pytest.mark.parametrize("name", PAIRS)
def test_optax_continues_each_optimizer_in_torchs_own_layout(name):
    ours, theirs = PAIRS[name]
    state = mlp_state(ours)
    tree = to_jax(state)
    params, opt_state = tree["params"], to_optax(state, theirs.init(tree["params"]))
    assert jax.tree.structure(opt_state) == jax.tree.structure(theirs.init(params))
    assert_same(from_optax(opt_state, mlp_state(ours, 1), count=3).opt_state, state.opt_state)
    for step in range(3, 8):
        params, opt_state = mlp_step(theirs, params, opt_state, to_jax(make_batch(step)))
    state = from_optax(opt_state, from_jax({**tree, "params": params}, like=state), count=8)
    assert_close(state, mlp_state(ours, 8), atol=1e-5)


def test_frozen_weights_need_no_moments_and_skipped_steps_still_count():
    state = mlp_state(optim.adam(0.1), freeze=["0"])
    state, _ = pipeline.train_step(state, {**make_batch(), "x": torch.full((12, 4), torch.nan)})
    adam, _ = to_optax(state, optax.adam(0.1).init(to_flax(state)))
    assert adam.count == 3
    assert not adam.mu["params"]["0"]["kernel"].any()
    back = from_optax(adam._replace(count=adam.count + 2), state)
    assert (back.step, back.opt_state["count"]) == (6, 5)
    assert_same(back.opt_state["mu"], state.opt_state["mu"])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (optax.sgd(0.1, 0.9), "has trace, but this adam optimizer has mu, nu"),
        (optax.amsgrad(0.1), "has mu, nu, nu_max, but"),
        (optax.adabelief(0.1), "ScaleByBeliefState is not"),
        (optax.chain(optax.adam(0.1), optax.ema(0.9)), r"has 1\.ema\.0\.bias, for which"),
        (optax.chain(optax.adam(0.1), optax.adam(0.1)), "one moment twice"),
        (optax.adam(0.1, mu_dtype="bfloat16"), r"mu does not fit.*0\.weight is bfloat16"),
        (optax.masked(optax.adam(0.1), {"0": True, "4": False}), r"lacks 4\.weight, 4\.bias"),
    ],
)
def test_another_optimizers_state_is_refused(transform, message):
    state = mlp_state(optim.adam(0.1))
    opt_state = transform.init(to_jax(state)["params"])
    with pytest.raises(InputError, match=message):
        to_optax(state, opt_state)
    with pytest.raises(InputError, match=message):
        from_optax(opt_state, state)


def test_a_layer_may_have_the_name_of_a_moment():
    task = pipeline.Task(torch.nn.ModuleDict({"mu": mlp_task().model}), lambda m, b: m.mu(b["x"]).mean())
    state, _ = pipeline.train_step(pipeline.init_state(task, optim.adam(0.1)), make_batch())
    opt_state = to_optax(state, optax.MultiSteps(optax.adam(0.1), 2).init(to_jax(state)["params"]))
    assert_same(from_optax(opt_state, pipeline.init_state(task, state.optimizer)).opt_state, state.opt_state)


def exchange_sharded_state():
    pipeline.init_distributed("cpu")
    state = mlp_state(optim.adam(0.1), parallel=pipeline.DataParallel.current(shard_optimizer=True))
    tree, blank = to_jax(state), state.replace(opt_state=jax.tree.map(torch.zeros_like, state.opt_state))
    opt_state = to_optax(state, optax.adam(0.1).init(tree["params"]))
    alone = mlp_state(state.optimizer, parallel=pipeline.DataParallel())
    assert_close(from_jax(opt_state[0].mu["4"]["weight"]), alone.opt_state["mu"]["4.weight"])
    assert_same(from_jax(tree, like=blank), state)
    assert_same(from_optax(opt_state, blank).opt_state["nu"], state.opt_state["nu"])


def test_a_sharded_optimizer_crosses_whole_and_comes_back_sharded(tmp_path):
    run_ranks(tmp_path, 2, exchange_sharded_state)


def test_a_count_is_never_guessed():
    state = mlp_state(optim.sgd(0.1, 0.9))
    params = to_jax(state)["params"]
    with pytest.raises(InputError, match="count="):
        from_optax(optax.sgd(0.1, 0.9).init(params), state)
    with pytest.raises(InputError, match=r"differ: 1\.count 0, count= 4"):
        from_optax(optax.sgd(lambda _: 0.1, 0.9).init(params), state, count=4)
    with pytest.raises(InputError, match=r"tx\.init"):
        to_optax(state, optax.sgd(0.1, 0.9))
    halfway = optax.MultiSteps(optax.sgd(0.1, 0.9), 2)
    with pytest.raises(InputError, match="between two updates"):
        from_optax(halfway.init(params)._replace(acc_grads=params), state)
