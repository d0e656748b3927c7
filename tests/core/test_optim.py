import copy
import json

import pytest
import torch
from torch import nn

import pipeline
from pipeline import optim, schedules
from tests.helpers import assert_close, assert_same, classify, make_batch, mlp, mlp_task, run_steps

RULES = {
    "sgd": (optim.sgd, torch.optim.SGD, {}),
    "momentum": (optim.sgd, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.01}),
    "nesterov": (optim.sgd, torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
    "adam": (optim.adam, torch.optim.Adam, {"weight_decay": 0.01}),
    "amsgrad": (optim.adam, torch.optim.Adam, {"amsgrad": True, "betas": (0.8, 0.9)}),
    "adamw": (optim.adamw, torch.optim.AdamW, {"weight_decay": 0.1, "eps": 1e-6}),
    "adamw defaults": (optim.adamw, torch.optim.AdamW, {}),
}


def plain_loop(model, optimizer, batches, clip_norm=None, scheduler=None):
    for batch in batches:
        optimizer.zero_grad()
        classify(model, batch).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return {name: param.detach() for name, param in model.named_parameters()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("clip_norm", [None, 0.3])
@pytest.mark.parametrize("rule", RULES)
def test_fifty_steps_match_torch_optim(rule, clip_norm, device):
    ours, theirs, options = RULES[rule]
    model = mlp().to(device)
    batches = [{key: value.to(device) for key, value in make_batch(seed).items()} for seed in range(50)]
    state = pipeline.init_state(pipeline.Task(model, classify), ours(0.02, clip_norm=clip_norm, **options))
    state, _ = run_steps(state, batches)
    expected = plain_loop(model, theirs(model.parameters(), lr=0.02, **options), batches, clip_norm)
    assert_close(state.params, expected, atol=1e-5)
    assert state.opt_state["count"] == state.step == 50


@pytest.mark.parametrize("rule", RULES)
def test_updating_a_few_tensors_at_a_time_changes_no_bit(rule, monkeypatch):
    ours, _, options = RULES[rule]
    start = pipeline.init_state(mlp_task(), ours(0.02, clip_norm=0.3, **options))
    batches = [make_batch(seed) for seed in range(3)]
    at_once = run_steps(start, batches)
    monkeypatch.setattr("pipeline.core.kernels._PART_ELEMENTS", 20)
    assert_same(run_steps(start, batches), at_once)


@pytest.mark.parametrize("rule", RULES)
def test_a_vmapped_ensemble_matches_its_members(rule):
    ours, _, options = RULES[rule]
    task, optimizer = mlp_task(batchnorm=False), ours(0.02, clip_norm=0.3, **options)
    first = pipeline.init_state(task, optimizer, ema_decay=0.9)
    members = [first, first.replace(params={name: 2 * param for name, param in first.params.items()})]
    stacked = torch.utils._pytree.tree_map(lambda *leaves: torch.stack(leaves), *members)
    batches = [make_batch(seed) for seed in range(5)]
    stacked, _ = run_steps(stacked, batches, torch.func.vmap(pipeline.train_step, in_dims=(0, None)))
    for index, member in enumerate(members):
        expected, _ = run_steps(member, batches)
        assert_close(torch.utils._pytree.tree_map(lambda leaf: leaf[index], stacked), expected, atol=1e-5)  # noqa: B023


def test_float64_matches_to_double_precision():
    model = mlp().double()
    batches = [{**batch, "x": batch["x"].double()} for batch in map(make_batch, range(20))]
    state, _ = run_steps(pipeline.init_state(pipeline.Task(model, classify), optim.adamw(0.01)), batches)
    expected = plain_loop(model, torch.optim.AdamW(model.parameters(), lr=0.01), batches)
    assert_close(state.params, expected, atol=1e-12, rtol=0)


def test_groups_mask_and_schedule_match_torch_param_groups():
    model, batches = mlp(), [make_batch(seed) for seed in range(20)]
    optimizer = optim.adamw(
        schedules.step_decay(0.01, every=5, gamma=0.5),
        weight_decay=0.5,
        groups=[optim.Group("0", lr_scale=0.1, decay_scale=2), optim.Group("*.bias", lr_scale=2)],
        mask=lambda name, param: param.ndim > 1,
    )
    state, _ = run_steps(pipeline.init_state(pipeline.Task(model, classify), optimizer), batches)
    reference = torch.optim.AdamW(
        [
            {"params": [model[0].weight], "lr": 0.001, "weight_decay": 1.0},
            {"params": [model[0].bias], "lr": 0.002, "weight_decay": 0},
            {"params": [model[4].weight], "lr": 0.01, "weight_decay": 0.5},
            {"params": [model[4].bias], "lr": 0.02, "weight_decay": 0},
        ]
    )
    scheduler = torch.optim.lr_scheduler.StepLR(reference, 5, 0.5)
    assert_close(state.params, plain_loop(model, reference, batches, scheduler=scheduler))


def test_a_group_may_name_a_frozen_part_but_not_a_missing_one():
    def start(pattern):
        return pipeline.init_state(mlp_task(), optim.sgd(0.1, groups=[optim.Group(pattern, 2)]), freeze=["0"])

    assert [group.lr_scale for group in start("0").settings.param_groups] == [1]
    with pytest.raises(pipeline.InputError, match="'7' matches none"):
        start("7")


def test_a_rate_in_plain_python_works():
    state = pipeline.init_state(mlp_task(), optim.sgd(lambda count: 0.1 if count < 2 else 0.01))
    rates = []
    for seed in range(3):
        state, metrics = pipeline.train_step(state, make_batch(seed))
        rates.append(float(metrics["lr"]))
    assert rates == pytest.approx([0.1, 0.1, 0.01])


def test_gradients_of_any_layout_are_read_correctly_and_left_alone():
    state = pipeline.init_state(mlp_task(), optim.adamw(0.1, clip_norm=0.01))
    grads, aux = pipeline.compute_grads(state, make_batch())
    transposed = {name: grad.t().contiguous().t() for name, grad in grads.items()}
    before = copy.deepcopy(transposed)
    assert_close(pipeline.apply_grads(state, transposed, aux), pipeline.apply_grads(state, grads, aux))
    assert_same(transposed, before)


def test_schedule_values():
    def values(schedule, counts):
        return [float(schedule(torch.tensor(count))) for count in counts]

    steps = schedules.milestones(2.0, at=[10, 20], gamma=0.1)
    assert values(steps, [9, 10, 19, 20]) == pytest.approx([2, 0.2, 0.2, 0.02])
    assert values(schedules.warmup(steps, steps=4, start=0.5), [0, 2, 4, 10]) == pytest.approx(
        [1, 1.5, 2, 0.2]
    )
    assert values(schedules.warmup_cosine(total_steps=10, floor=0.2), [0, 5, 10, 99]) == pytest.approx(
        [1, 0.6, 0.2, 0.2]
    )


@pytest.mark.reference
def test_warmup_cosine_matches_the_reference(shared):
    cases = json.loads((shared / "expected" / "speech.json").read_text())["lr_schedule"]
    assert cases
    for case in cases:
        settings = case["settings"]
        peak, start = settings["init_lr"], settings["warmup_start_lr"]
        schedule = schedules.warmup_cosine(
            peak,
            total_steps=settings["max_epoch"] * settings["iters_per_epoch"],
            warmup_steps=settings["warmup_steps"],
            start=peak if start < 0 else start,
            floor=settings["min_lr"],
        )
        expected = case.get("lr_with_global_warmup", case["lr"])
        assert schedule(torch.tensor(case["steps"])).tolist() == pytest.approx(expected, rel=1e-9, abs=1e-18)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: optim.sgd(-1.0), "lr must be"),
        (lambda: optim.adam(float("nan")), "lr must be"),
        (lambda: optim.adamw(0.1, betas=(0.9, 1.0)), "betas"),
        (lambda: optim.sgd(0.1, clip_norm=0), "clip_norm"),
        (
            lambda: pipeline.init_state(mlp_task(), optim.sgd(0.1, groups=[optim.Group("haed")])),
            "'haed' matches",
        ),
        (lambda: pipeline.init_state(mlp_task(), torch.optim.SGD(mlp().parameters())), "pipeline.optim"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(pipeline.InputError, match=message):
        build()


def test_linear_and_warmup_stable_decay_values():
    counts = torch.tensor([0, 1, 2, 6, 8, 10, 99])
    linear = schedules.linear(2.0, total_steps=10, warmup_steps=2, floor=0.4)
    assert linear(counts).tolist() == pytest.approx([0, 1, 2, 1.2, 0.8, 0.4, 0.4])
    plateau = schedules.warmup_stable_decay(total_steps=10, warmup_steps=2, decay_steps=4, start=0.5)
    assert plateau(counts).tolist() == pytest.approx([0.5, 0.75, 1, 1, 0.5, 0, 0])


@pytest.mark.parametrize(("total_steps", "pct_start"), [(20, 0.3), (7, 0.5), (3, 0.3)])
def test_one_cycle_matches_torch(total_steps, pct_start):
    optimizer, expected = torch.optim.SGD(mlp().parameters()), []
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps, pct_start=pct_start)
    for _ in range(total_steps):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    schedule = schedules.one_cycle(0.1, total_steps=total_steps, pct_start=pct_start)
    assert schedule(torch.arange(total_steps)).tolist() == pytest.approx(expected, rel=1e-9)
