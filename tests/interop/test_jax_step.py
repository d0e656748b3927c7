"""`as_jax_step` against the same steps in torch."""

import dataclasses

import jax
import optax
import pytest
import torch
from torch import nn

import pipeline
from pipeline import InputError, as_jax_step, from_jax, optim, schedules, to_jax
from tests.helpers import assert_close, classify, make_batch, mlp, mlp_task
from tests.interop.lowered import UNOPTIMISED, primitives

BATCHES = [make_batch(seed) for seed in range(4)]


def assert_same_steps(state, batches=BATCHES, step_fn=pipeline.train_step, atol=1e-5):
    """Returns the last state."""
    step, tree, start = jax.jit(as_jax_step(state), compiler_options=UNOPTIMISED), to_jax(state), state
    assert not [
        name for name in primitives(step.trace(tree, to_jax(batches[0])).jaxpr.jaxpr) if "callback" in name
    ]
    for batch in batches:
        (tree, found), (state, expected) = step(tree, to_jax(batch)), step_fn(state, batch)
        torch.testing.assert_close(from_jax(found), expected, atol=atol, rtol=1e-4, equal_nan=True)
    assert jax.eval_shape(lambda: tree) == jax.eval_shape(lambda tree: tree, to_jax(start))
    assert_close(from_jax(tree, like=start), state, atol=atol)
    return state


def test_counts_accumulation_clipping_schedule_guards_and_averages():
    def loss_fn(model, batch):
        losses = nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
        return pipeline.Loss(
            {"some": (losses * (batch["y"] > 0)).sum(), "all": losses.mean()}, {"top": losses.max()}
        )

    task = pipeline.Task(
        mlp(batchnorm=True), loss_fn, count_fn=lambda batch: {"some": (batch["y"] > 0).sum()}
    )
    optimizer = optim.adamw(
        schedules.warmup_cosine(0.05, total_steps=6, warmup_steps=2, start=0.01),
        eps=1e-4,
        weight_decay=0.1,
        clip_norm=0.5,
        groups=[optim.Group("4", lr_scale=2, decay_scale=0)],
    )
    state = pipeline.init_state(task, optimizer, accum_steps=2, ema_decay=0.8, freeze=["0"])
    spoilt = {**BATCHES[0], "x": BATCHES[0]["x"] * torch.nan}
    state = assert_same_steps(state, [*BATCHES[:2], spoilt, *BATCHES[2:]])
    assert (int(state.step), int(state.counters["nonfinite"])) == (5, 1)


@pytest.mark.parametrize(
    "optimizer",
    [optim.sgd(0.1, 0.9, 0.01, nesterov=True), optim.adam(0.05, (0.5, 0.6), 1e-4, 0.01, amsgrad=True)],
    ids=["SGD", "AMSGrad"],
)
def test_the_fused_optimizers(optimizer):
    assert_same_steps(pipeline.init_state(mlp_task(), optimizer))


def test_an_optax_optimizer_runs_natively_and_a_torch_one_is_refused():
    lion = optim.from_optax(optax.chain(optax.clip(0.1), optax.lion(optax.cosine_decay_schedule(0.01, 9))))
    assert_same_steps(pipeline.init_state(mlp_task(), optim.partition({"0": lion, "*": optim.sgd(0.1, 0.9)})))
    state = pipeline.init_state(mlp_task(), optim.from_torch(torch.optim.RMSprop, lr=0.01))
    with pytest.raises(InputError, match="from_torch runs in torch"):
        as_jax_step(state)(to_jax(state), BATCHES[0])


def test_a_step_of_several_updates_with_a_gradient_penalty():
    def critic_loss(model, batch):
        x = batch["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return classify(model, batch) + slope.square().mean()

    def step_fn(state, batch):
        state = pipeline.apply_grads(
            state, *pipeline.compute_grads(state, batch, loss_fn=critic_loss, wrt="0")
        )
        return pipeline.apply_update(state, *pipeline.compute_grads(state, batch, wrt="4"))

    state = pipeline.init_state(
        pipeline.Task(mlp(), classify, step_fn=step_fn), optim.sgd(0.1, 0.9), ema_decay=0.5
    )
    assert_same_steps(state, step_fn=pipeline.one_step(step_fn))


@pytest.mark.slow
def test_two_gradients_of_one_step_share_their_dropout():
    def grads_fn(state, batch):
        (grads, aux), (_, again) = (pipeline.compute_grads(state, batch) for _ in range(2))
        return grads, {**aux, "metrics": {**aux["metrics"], "again": again["metrics"]["loss"]}}

    task = pipeline.Task(mlp(dropout=0.5), classify, step_fn=pipeline.make_step(grads_fn))
    state = pipeline.init_state(task, optim.sgd(0.1))
    _, metrics = as_jax_step(state)(to_jax(state), BATCHES[0])
    assert metrics["loss"] == pytest.approx(metrics["again"])


@pytest.mark.slow
def test_unfreezing_and_an_optax_schedule():
    optimizer = optim.sgd(optax.linear_schedule(0.2, 0.1, 3))
    assert_same_steps(pipeline.init_state(mlp_task(batchnorm=True), optimizer, unfreeze_at={"1": 2}))


def test_the_carry_and_micro_batches():
    def loss_fn(model, batch, carry):
        outputs, hidden = model(batch["x"][:, None].expand(-1, 3, -1), carry[0][None])
        return pipeline.Loss(outputs.square().mean(), carry=(hidden[0],))

    torch.manual_seed(0)
    recurrence = pipeline.Recurrence(lambda rows: (torch.zeros(rows, 5),), lambda batch: batch["y"] == 0)
    task = pipeline.Task(nn.GRU(4, 5, batch_first=True), loss_fn, recurrence=recurrence)
    batches = [pipeline.MicroBatches([make_batch(seed, 5), make_batch(seed + 9, 7)]) for seed in range(3)]
    assert assert_same_steps(pipeline.init_state(task, optim.sgd(0.5), batch_size=12), batches).carry[0].any()


@pytest.mark.slow
def test_the_loss_scale_of_fp16():
    state = pipeline.init_state(mlp_task(), optim.sgd(0.1), precision="fp16")
    state.loss_scale["scale"].fill_(2.0**22)
    assert assert_same_steps(state, atol=2e-3).counters["overflow"] > 0


def test_dropout_is_a_function_of_the_seed_and_the_step():
    state = pipeline.init_state(mlp_task(dropout=0.5), optim.sgd(0.0))
    step, batch = jax.jit(as_jax_step(state), compiler_options=UNOPTIMISED), to_jax(BATCHES[0])
    trees = [
        to_jax(state),
        to_jax(state),
        step(to_jax(state), batch)[0],
        to_jax(state.replace(rng=state.rng + 1)),
    ]
    first, again, later, reseeded = (float(step(tree, batch)[1]["loss"]) for tree in trees)
    assert first == again
    assert len({first, later, reseeded}) == 3


def test_what_a_step_cannot_do_is_refused():
    state = pipeline.init_state(mlp_task(), optim.sgd(0.1))
    step, tree, batch = as_jax_step(state), to_jax(state), to_jax(BATCHES[0])
    with pytest.raises(InputError, match="whole tree"):
        step(tree["params"], batch)
    with pytest.raises(InputError, match="cannot differentiate"):
        jax.grad(lambda x: step(tree, {**batch, "x": x})[1]["loss"])(batch["x"])
    with pytest.raises(InputError, match="number of examples is unclear"):
        step(tree, pipeline.MicroBatches([{**batch, "extra": batch["x"][:2]}] * 2))
    settings = dataclasses.replace(state.settings, parallel=pipeline.DataParallel(0, 2))
    with pytest.raises(InputError, match="single process"):
        as_jax_step(state.replace(settings=settings))
