"""Patterns of research code that compute here what they compute in a plain loop, or are refused by name."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import pipeline
from pipeline import optim
from pipeline.core import kernels, state_tree
from tests.helpers import assert_close, assert_same, classify, make_batch, mlp, mlp_task, run_steps

BATCHES = [make_batch(seed) for seed in range(3)]


def donating_step(traced):
    return pipeline.jit(pipeline.train_step, donate=True, compile=traced, backend="fx")


def assign_data(teachers, students):
    for teacher, student in zip(teachers, students, strict=True):
        teacher.data = 0.5 * teacher.data + 0.5 * student.data


FOLLOWERS = {
    "in place": lambda ts, ss: [t.lerp_(s.detach(), 0.5) for t, s in zip(ts, ss, strict=True)],
    "through data": lambda ts, ss: [t.data.mul_(0.5).add_(0.5 * s.data) for t, s in zip(ts, ss, strict=True)],
    "assigned data": assign_data,
    "foreach": lambda ts, ss: torch._foreach_lerp_(ts, [s.detach() for s in ss], 0.5),
}


def byol(follow, **options):
    def loss_fn(model, batch):
        follow(list(model["teacher"].parameters()), list(model["student"].parameters()))
        return (model["student"](batch["x"]) - model["teacher"](batch["x"] + 1)).square().mean()

    model = nn.ModuleDict({"student": mlp(), "teacher": mlp(seed=1).requires_grad_(False)})
    return pipeline.Task(model, loss_fn, **options)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("how", FOLLOWERS)
def test_a_teacher_that_the_loss_updates_is_refused_until_it_is_named_mutable(how, traced):
    with pytest.raises(pipeline.InputError, match=r"overwrites teacher\.0\.weight.*mutable=\['teacher'\]"):
        donating_step(traced)(pipeline.init_state(byol(FOLLOWERS[how]), optim.sgd(0.1)), make_batch())

    task, step = byol(FOLLOWERS[how], mutable=["teacher"]), donating_step(traced)
    state, _ = run_steps(pipeline.init_state(task, optim.sgd(0.1)), BATCHES, step)
    optimizer = torch.optim.SGD(task.model["student"].parameters(), 0.1)
    for batch in BATCHES:
        optimizer.zero_grad()
        task.loss_fn(task.model, batch).backward()
        optimizer.step()
    assert_close(state.params | state.buffers, dict(task.model.state_dict()))
    assert (state.frozen, step.num_graphs) == ({}, traced)


@pytest.mark.parametrize("traced", [False, True])
def test_replacing_a_trained_parameter_in_the_loss_is_refused(traced):
    def loss_fn(model, batch):
        model[0].weight.data = model[0].weight.data.clamp(-0.1, 0.1)
        return classify(model, batch)

    with pytest.raises(pipeline.InputError, match=r"replaces the trained parameter 0\.weight"):
        donating_step(traced)(
            pipeline.init_state(pipeline.Task(mlp(), loss_fn), optim.sgd(0.1)), make_batch()
        )


def test_a_part_in_eval_mode_stays_so_unless_the_root_is_too():
    model = nn.Sequential(mlp(dropout=0.5, batchnorm=True).eval().requires_grad_(False), nn.Linear(3, 3))
    start = pipeline.init_state(pipeline.Task(model, classify), optim.sgd(0.1))
    state, metrics = pipeline.train_step(start, make_batch())
    assert_same(state.buffers, start.buffers)
    assert_close(metrics["loss"], classify(model, make_batch()).detach())

    start = pipeline.init_state(pipeline.Task(model.eval(), classify), optim.sgd(0.1))
    assert pipeline.train_step(start, make_batch())[0].buffers["0.1.num_batches_tracked"] == 1


def test_a_pretrained_part_that_trains_in_eval_mode_is_pointed_out(recwarn):
    class Pretrained(nn.Linear):
        from_pretrained = classmethod(lambda cls: cls(4, 3).eval())

    task = pipeline.Task(nn.Sequential(Pretrained.from_pretrained(), nn.Linear(3, 3)), classify)
    pipeline.init_state(task, optim.sgd(0.1), freeze=["0"])
    assert not recwarn
    with pytest.warns(UserWarning, match="0 is in eval mode, as from_pretrained leaves it"):
        pipeline.init_state(task, optim.sgd(0.1))


def test_accumulation_cuts_lists_and_arrays_as_it_cuts_tensors():
    seen = []

    def loss_fn(model, batch):
        seen.append((batch["names"], batch["ids"].tolist(), batch["words"], batch["size"]))
        return classify(model, batch)

    state = pipeline.init_state(pipeline.Task(mlp(), loss_fn), optim.sgd(0.1), accum_steps=2)
    columns = {"names": ["a", "b"], "ids": np.arange(2), "words": [["c"], ["d", "e"]], "size": (8, 9)}
    pipeline.train_step(state, make_batch(size=2) | columns)
    assert seen == [(["a"], [0], [["c"]], (8, 9)), (["b"], [1], [["d", "e"]], (8, 9))]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_callers_autocast_changes_no_bit(precision, traced):
    def results():
        state = pipeline.init_state(mlp_task(), optim.adamw(0.1), precision=precision, accum_steps=2)
        state, metrics = run_steps(state, BATCHES, donating_step(traced))
        return state, metrics, pipeline.eval_step(state, make_batch())

    with torch.autocast("cpu", torch.bfloat16):
        inside = results()
        assert torch.is_autocast_enabled("cpu")
    assert_same(inside, results())


@pytest.mark.parametrize("of", ["inputs", "weights"])
def test_a_gradient_penalty_is_evaluated(of):
    def loss_fn(model, batch):
        x = batch["x"].detach().requires_grad_()
        (slope,) = torch.autograd.grad(
            model(x).sum(), x if of == "inputs" else model[0].weight, create_graph=True
        )
        return slope.square().mean()

    task = pipeline.Task(mlp(), loss_fn)
    state, step = pipeline.init_state(task, optim.sgd(0.1)), pipeline.jit(pipeline.eval_step, backend="fx")
    for evaluate in (pipeline.eval_step, step):
        loss = evaluate(state, make_batch())["loss"]
        assert not loss.requires_grad
        assert_close(loss, loss_fn(task.model, make_batch()).detach())
    assert step.num_graphs == 1


def bf16_batch(seed=0):
    return make_batch(seed) | {"x": make_batch(seed)["x"].bfloat16()}


def test_the_averages_of_bf16_weights_are_kept_in_fp32():
    task = pipeline.Task(mlp(batchnorm=True).bfloat16(), classify)
    state = pipeline.init_state(task, optim.sgd(0.5), ema_decay=0.999)
    expected = {name: weight.double() for name, weight in (state.params | state.buffers).items()}
    del expected["1.num_batches_tracked"]
    for seed in range(5):
        state, _ = pipeline.train_step(state, bf16_batch(seed))
        for name, average in expected.items():
            average.lerp_((state.params | state.buffers)[name].double(), 0.001)
    assert_close({name: state.ema[name].double() for name in expected}, expected, rtol=1e-6, atol=1e-8)
    assert pipeline.eval_step(state, bf16_batch(), ema=True)["loss"].isfinite()

    narrow = {
        name: tensor.bfloat16() if name[4:] in expected else tensor
        for name, tensor in state_tree.named_tensors(state).items()
    }
    reopened = state_tree.with_tensors(state, narrow, "A checkpoint with 16-bit averages")
    assert_same(reopened.ema["0.weight"], state.ema["0.weight"].bfloat16().float())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_device_decays_bf16_weights_as_torchs_fused_kernel_does(device, monkeypatch):
    monkeypatch.setattr(kernels, "_reads_are_free", lambda scalar: False)
    torch.manual_seed(0)
    model = nn.Linear(4, 256, bias=False).to(device, torch.bfloat16)
    task = pipeline.Task(model, lambda model, batch: (model.weight * batch).sum())
    state = pipeline.init_state(task, optim.adamw(0.01, weight_decay=0.1))
    reference = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(reference.parameters(), 0.01, weight_decay=0.1, fused=True)
    for _ in range(100):
        reference.weight.grad = torch.randn_like(reference.weight)
        state, _ = pipeline.train_step(state, reference.weight.grad)
        optimizer.step()
    # Without the decay the norm is 8% larger.
    assert_close(state.params["weight"].float().norm(), reference.weight.detach().float().norm(), rtol=2e-3)
