import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pipeline
from pipeline import optim
from tests.helpers import assert_close, assert_same, classify, make_batch, mlp, mlp_task, run_steps


def test_a_step_is_pure():
    task = mlp_task(dropout=0.5, batchnorm=True)
    state, batch = pipeline.init_state(task, optim.adamw(0.1, clip_norm=0.1), ema_decay=0.9), make_batch()
    before = copy.deepcopy(task.model.state_dict()), state.clone(), make_batch(), torch.get_rng_state()
    first = pipeline.train_step(state, batch)
    pipeline.eval_step(state, batch)
    assert_same((task.model.state_dict(), state, batch, torch.get_rng_state()), before)
    torch.manual_seed(123)
    assert_same(pipeline.train_step(state, batch), first)
    assert not torch.equal(first[0].buffers["1.running_mean"], state.buffers["1.running_mean"])


def test_dropout_follows_the_seed_and_the_step():
    def loss(seed, step):
        state = pipeline.init_state(mlp_task(dropout=0.5), optim.sgd(0.1), seed)
        return float(pipeline.train_step(state.replace(step=torch.tensor(step)), make_batch())[1]["loss"])

    assert len({loss(0, 0), loss(0, 1), loss(1, 0), loss(1, 1)}) == 4


def test_init_state_copies_the_weights():
    task = mlp_task()
    task.model[0].bias.requires_grad_(False)
    state = pipeline.init_state(task, optim.adam(0.1))
    expected = pipeline.eval_step(state, make_batch())
    for param in task.model.parameters():
        param.data.zero_()
    assert_same(pipeline.eval_step(state, make_batch()), expected)
    assert list(state.frozen) == ["0.bias"]
    assert list(state.params) == list(state.opt_state["mu"]) == ["0.weight", "4.weight", "4.bias"]


def test_train_step_is_compute_grads_then_apply_grads():
    state = pipeline.init_state(mlp_task(dropout=0.5, batchnorm=True), optim.adamw(0.1), ema_decay=0.5)
    composed = pipeline.apply_grads(state, *pipeline.compute_grads(state, make_batch()))
    assert_same(composed, pipeline.train_step(state, make_batch())[0])


def test_eval_step_runs_in_eval_mode_without_gradients():
    task = mlp_task(dropout=0.5, batchnorm=True)
    outputs = pipeline.eval_step(pipeline.init_state(task, optim.sgd(0.1)), make_batch())
    assert task.model.training
    assert not outputs["loss"].requires_grad
    assert_close(outputs, {"loss": classify(task.model.eval(), make_batch()).detach()})


def test_per_example_gradients_by_vmap_average_to_the_batch_gradient():
    state, batch = pipeline.init_state(mlp_task(), optim.sgd(0.1)), make_batch()
    singles = {key: value[:, None] for key, value in batch.items()}
    each, _ = torch.func.vmap(pipeline.compute_grads, in_dims=(None, 0))(state, singles)
    assert_close({name: grad.mean(0) for name, grad in each.items()}, pipeline.compute_grads(state, batch)[0])


def token_task():
    def loss_fn(model, batch):
        logits = model(batch["x"])
        each = F.cross_entropy(logits, batch["y"], reduction="none")
        right = ((logits.argmax(1) == batch["y"]) * batch["mask"]).sum()
        terms = {"tokens": (each * batch["mask"]).sum(), "size": logits.square().mean()}
        return pipeline.Loss(terms, metrics={"accuracy": right})

    return pipeline.Task(
        mlp(), loss_fn, count_fn=lambda batch: dict.fromkeys(["tokens", "accuracy"], batch["mask"].sum())
    )


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("accum_steps", [2, 5, 20, "parts"])
def test_accumulation_equals_the_whole_batch_with_unequal_counts(accum_steps, traced):
    batch = {**make_batch(size=7), "mask": torch.tensor([0, 0, 1, 0, 1, 1, 1.0])}
    task, optimizer = token_task(), optim.sgd(0.1, momentum=0.9)
    whole, metrics = pipeline.train_step(pipeline.init_state(task, optimizer), batch)
    logits = task.model(batch["x"])
    by_hand = (
        F.cross_entropy(logits[batch["mask"] > 0], batch["y"][batch["mask"] > 0]) + logits.square().mean()
    )
    assert_close(metrics["loss"], by_hand.detach())

    if accum_steps == "parts":
        cuts = [slice(0, 2), slice(2, 7)]
        accum_steps, batch = 1, pipeline.MicroBatches({key: batch[key][cut] for key in batch} for cut in cuts)
    step = pipeline.jit(pipeline.train_step, compile=traced, backend="fx")
    assert_close(step(pipeline.init_state(task, optimizer, accum_steps=accum_steps), batch), (whole, metrics))
    assert step.num_graphs == traced


def test_a_count_of_zero_gives_a_zero_term():
    batch = {**make_batch(), "mask": torch.zeros(12)}
    _, metrics = pipeline.train_step(pipeline.init_state(token_task(), optim.sgd(0.1)), batch)
    assert (metrics["tokens"], metrics["skipped"]) == (0, 0)


def test_ema_averages_weights_and_buffers():
    task = mlp_task(batchnorm=True)
    task.model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    state = pipeline.init_state(task, optim.sgd(0.5), ema_decay=0.8)
    expected = {**state.params, **state.buffers}
    for seed in range(4):
        state, _ = pipeline.train_step(state, make_batch(seed))
        for name, value in {**state.params, **state.buffers}.items():
            expected[name] = 0.8 * expected[name] + 0.2 * value if value.is_floating_point() else value
    assert_close(state.ema, expected)
    task.model.load_state_dict(expected)
    averaged = pipeline.eval_step(state, make_batch(), ema=True)["loss"]
    assert_close(averaged, classify(task.model.eval(), make_batch()).detach())
    assert averaged != pipeline.eval_step(state, make_batch())["loss"]


def test_frozen_parts_stay_in_eval_mode_and_out_of_the_optimizer():
    model = nn.Sequential(mlp(dropout=0.5, batchnorm=True), nn.Linear(3, 3))
    state = pipeline.init_state(pipeline.Task(model, classify), optim.adamw(0.1), freeze=["0"], ema_decay=0.5)
    trained, metrics = pipeline.train_step(state, make_batch())
    assert_close(metrics["loss"], classify(model.eval(), make_batch()).detach())
    assert set(trained.params) == set(trained.ema) == set(trained.opt_state["nu"]) == {"1.weight", "1.bias"}
    assert trained.frozen["0.1.running_mean"] is state.frozen["0.1.running_mean"]
    assert_same(trained.frozen, {f"0.{name}": value for name, value in model[0].state_dict().items()})


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_computes_narrow_and_stores_wide(precision, dtype):
    task, seen = mlp_task(), []
    exact, _ = pipeline.compute_grads(pipeline.init_state(task, optim.sgd(0.1)), make_batch())
    task.model.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    state = pipeline.init_state(task, optim.sgd(0.1), precision=precision)
    assert_close(pipeline.compute_grads(state, make_batch())[0], exact, atol=5e-3)
    pipeline.eval_step(state, make_batch())
    assert seen == [dtype, dtype]


def test_the_loss_scale_rescues_small_gradients():
    task = pipeline.Task(mlp(), lambda model, batch: 1e-7 * classify(model, batch))
    exact, scaled = (
        pipeline.compute_grads(pipeline.init_state(task, optim.sgd(0.1), precision=precision), make_batch())[
            0
        ]
        for precision in ("fp32", "fp16")
    )
    assert_close(scaled["4.bias"], exact["4.bias"], atol=0, rtol=0.02)


def test_the_loss_scale_backs_off_and_grows(monkeypatch):
    monkeypatch.setattr("pipeline.core.precision.GROWTH_INTERVAL", 2)
    task = pipeline.Task(mlp(), lambda model, batch: batch["gain"] * classify(model, batch))
    start = pipeline.init_state(task, optim.sgd(0.1), precision="fp16")
    state, _ = pipeline.train_step(start, {**make_batch(), "gain": torch.tensor(1e4)})
    assert state.loss_scale["scale"] == start.loss_scale["scale"] / 2
    assert (state.counters["overflow"], state.counters["streak"]) == (1, 0)
    assert_same(state.params, start.params)
    state, _ = run_steps(state, [{**make_batch(), "gain": torch.tensor(0.1)}] * 2)
    assert state.loss_scale["scale"] == start.loss_scale["scale"]


@pytest.mark.parametrize(
    ("loss_fn", "count_fn", "message"),
    [
        (lambda model, batch: model(batch["x"]), None, r"scalar tensor, not shape \(12, 3\)"),
        (lambda *a: classify(*a).detach(), None, "Is it detached"),
        (lambda model, batch: 1.0, None, "not float"),
        (lambda *a: {"loss": classify(*a), "accuracy": classify(*a)}, None, "added up"),
        (lambda *a: {"lr": classify(*a)}, None, "lr, which is taken"),
        (lambda *a: {"tokens": classify(*a)}, lambda batch: {"token": batch["y"].sum()}, "counts token, but"),
    ],
)
def test_a_malformed_loss_is_explained(loss_fn, count_fn, message):
    state = pipeline.init_state(pipeline.Task(mlp(), loss_fn, count_fn=count_fn), optim.sgd(0.1))
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.train_step(state, make_batch())


def test_the_steps_load_no_library_but_torch():
    code = (
        "import sys, pipeline; pipeline.jit(pipeline.train_step, compile=False); pipeline.optim.sgd(0.1);"
        "print({'jax', 'orbax', 'absl', 'ml_collections', 'timm', 'tensorboard'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_evaluation_draws_follow_the_seed_and_the_batch_but_not_the_step():
    task = pipeline.Task(mlp(), lambda model, batch: torch.rand(()))
    state = pipeline.init_state(task, optim.sgd(0.1))

    def draws(state):
        numbered = [pipeline.eval_step(state, make_batch(), index=index) for index in range(3)]
        unnumbered = [pipeline.eval_step(state, make_batch(seed)) for seed in range(3)]
        return [float(outputs["loss"]) for outputs in numbered + unnumbered]

    assert len({*draws(state), *draws(state.replace(rng=torch.tensor(1)))}) == 12
    assert draws(state.replace(step=torch.tensor(7))) == draws(state)


def test_a_given_seed_alone_decides_the_draws_of_apply_model():
    states = [pipeline.init_state(mlp_task(), optim.sgd(0.1), seed) for seed in (0, 1)]
    draws = [[pipeline.apply_model(s, lambda _: torch.rand(()), seed=n) for n in (0, 1)] for s in states]
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]
