"""Steps that a user composes: they match plain loops, and one call is one step."""

import copy

import pytest
import torch
from torch import nn

import pipeline
from pipeline import optim, schedules
from tests.helpers import assert_close, assert_same, classify, make_batch, mlp, mlp_task, run_steps

BATCHES = [make_batch(seed) | {"z": make_batch(seed + 50)["x"]} for seed in range(5)]


def jitted(step, traced):
    return pipeline.jit(pipeline.one_step(step), donate=True, compile=traced, backend="fx")


def gan():
    torch.manual_seed(0)
    generator = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 4))
    critic = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1, bias=False))
    return nn.ModuleDict({"generator": generator, "critic": critic})


def critic_loss(model, batch):
    fake = model["generator"](batch["z"]).detach()
    between = ((fake + batch["x"]) / 2).requires_grad_()
    (slope,) = torch.autograd.grad(model["critic"](between).sum(), between, create_graph=True)
    return (
        model["critic"](fake).mean()
        - model["critic"](batch["x"]).mean()
        + (slope.norm(dim=1) - 1).square().mean()
    )


def generator_loss(model, batch):
    return -model["critic"](model["generator"](batch["z"])).mean()


def gan_step(state, batch):
    state, critic = pipeline.apply_update(
        state, *pipeline.compute_grads(state, batch, loss_fn=critic_loss, wrt=["critic"])
    )
    state, generator = pipeline.apply_update(state, *pipeline.compute_grads(state, batch, wrt=["generator"]))
    return state, {"critic": critic["loss"], "generator": generator["loss"]}


def gan_state(optimizer, **options):
    return pipeline.init_state(pipeline.Task(gan(), generator_loss), optimizer, ema_decay=0.5, **options)


HALVING = schedules.step_decay(every=2, gamma=0.5)
GAN_OPTIMIZERS = {
    "partition": lambda: optim.partition(
        {
            "critic": optim.adam(0.03, eps=1e-4, schedule=HALVING, clip_norm=0.5),
            "*": optim.from_torch(torch.optim.Adam, 0.01, eps=1e-4, schedule=HALVING, clip_norm=0.5),
        }
    ),
    "one optimizer": lambda: optim.adam(
        0.01, eps=1e-4, schedule=HALVING, groups=[optim.Group("critic", 3)], clip_norm=0.5
    ),
}


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("optimizer", GAN_OPTIMIZERS)
def test_a_gan_matches_a_plain_loop_with_two_optimizers(optimizer, traced, recwarn):
    step = jitted(gan_step, traced)
    state, metrics = run_steps(gan_state(GAN_OPTIMIZERS[optimizer]()), BATCHES, step)

    model, losses = gan(), {}
    averages = {name: param.detach().clone() for name, param in model.named_parameters()}
    halves = {"critic": (critic_loss, 0.03), "generator": (generator_loss, 0.01)}
    optimizers = {part: torch.optim.Adam(model[part].parameters(), eps=1e-4) for part in halves}
    for number, batch in enumerate(BATCHES):
        for part, (loss_fn, lr) in halves.items():
            model.zero_grad()
            losses[part] = loss_fn(model, batch)
            losses[part].backward()
            nn.utils.clip_grad_norm_(model[part].parameters(), 0.5)
            optimizers[part].param_groups[0]["lr"] = lr * 0.5 ** (number // 2)
            optimizers[part].step()
        for name, param in model.named_parameters():
            averages[name].lerp_(param.detach(), 0.5)
    assert_close(state.params | state.buffers, dict(model.state_dict()), atol=1e-5)
    assert_close({name: state.ema[name] for name in averages}, averages, atol=1e-5)
    assert_close(metrics["loss"], sum(losses.values()).detach(), atol=1e-5)
    assert (state.step, state.opt_state["count"], step.num_graphs, len(recwarn)) == (5, 5, traced, 0)


@pytest.mark.parametrize("traced", [False, True])
def test_a_step_with_one_bad_update_is_undone_and_counts_toward_the_streak(traced):
    step = jitted(gan_step, traced)
    before, _ = step(gan_state(optim.adam(0.01)), BATCHES[0])
    bad = BATCHES[1] | {"x": BATCHES[1]["x"] * torch.nan}  # Only the critic's loss reads x.
    after, metrics = run_steps(before.clone(), [bad] * 3, step)
    for part in ("params", "buffers", "opt_state", "ema"):
        assert_same(getattr(after, part), getattr(before, part))
    assert [int(after.counters[name]) for name in ("skipped", "nonfinite", "streak")] == [3, 3, 3]
    assert (after.step, metrics["skipped"]) == (4, 1)
    assert step(after, BATCHES[1])[0].counters["streak"] == 0


@pytest.mark.parametrize("traced", [False, True])
def test_no_draw_repeats_between_updates_or_steps(traced):
    def loss_fn(model, batch, *, state):
        return pipeline.Loss(classify(model, batch), {"draw": torch.rand(()), "step": state.step.float()})

    def twice(state, batch):
        own = torch.rand(())
        state, first = pipeline.train_step(state, batch)
        state, second = pipeline.train_step(state, batch)
        return state, {"own": own, "first": first["draw"], "second": second["draw"], "step": second["step"]}

    state, draws = pipeline.init_state(pipeline.Task(mlp(), loss_fn), optim.sgd(0.1)), []
    step = jitted(twice, traced)
    for number in range(3):
        again = step(state.clone(), make_batch())[1]
        state, metrics = step(state, make_batch())
        assert_same(metrics, again)
        assert metrics["step"] == number
        draws += [float(metrics[name]) for name in ("own", "first", "second")]
    assert (len(set(draws)), step.num_graphs) == (9, traced)


def test_only_what_is_in_grads_moves():
    start = gan_state(optim.adamw(0.1))
    grads, aux = pipeline.compute_grads(start, BATCHES[0], wrt="generator")
    with pytest.warns(UserWarning, match="optim.partition"):
        state, _ = pipeline.apply_update(start, grads, aux)
    for name in start.params:
        trees = [(each.params, each.opt_state["mu"], each.ema) for each in (start, state)]
        assert {torch.equal(old[name], new[name]) for old, new in zip(*trees, strict=True)} == {
            "critic" in name
        }
    with pytest.raises(pipeline.InputError, match="wrt pattern 'critc' matches none"):
        pipeline.compute_grads(start, BATCHES[0], wrt=["critc"])


def sam_grads(state, batch):
    grads, aux = pipeline.compute_grads(state, batch)
    scale = 0.05 / nn.utils.get_total_norm(grads.values())
    uphill = {name: param + scale * grads[name] for name, param in state.params.items()}
    return pipeline.compute_grads(state.replace(params=uphill), batch)[0], aux


@pytest.mark.parametrize("backend", [None, "fx", pytest.param("inductor", marks=pytest.mark.slow)])
def test_sam_matches_a_plain_loop_and_updates_in_place(backend):
    task = mlp_task()
    step = pipeline.jit(
        pipeline.make_step(sam_grads), donate=True, compile=bool(backend), backend=backend or "fx"
    )
    state = pipeline.init_state(task, optim.sgd(0.1, momentum=0.9), accum_steps=2)
    address = state.params["0.weight"].data_ptr()
    state, _ = run_steps(state, BATCHES, step)

    optimizer = torch.optim.SGD(task.model.parameters(), 0.1, momentum=0.9)
    for batch in BATCHES:
        uphill = copy.deepcopy(task.model)
        grads = torch.autograd.grad(classify(uphill, batch), [*uphill.parameters()])
        for param, grad in zip(uphill.parameters(), grads, strict=True):
            param.data += 0.05 * grad / nn.utils.get_total_norm(grads)
        grads = torch.autograd.grad(classify(uphill, batch), [*uphill.parameters()])
        for param, grad in zip(task.model.parameters(), grads, strict=True):
            param.grad = grad
        optimizer.step()
    assert_close(state.params, dict(task.model.state_dict()))
    assert (state.params["0.weight"].data_ptr(), step.num_graphs) == (address, bool(backend))


@pytest.mark.parametrize("traced", [False, True])
def test_a_loss_reads_the_step_and_the_averages(traced):
    def distance(model, batch, step, teacher_outputs):
        return classify(model, batch) + step * (model(batch["x"]) - teacher_outputs).square().mean()

    def loss_fn(model, batch, *, state):
        return distance(
            model, batch, state.step, pipeline.apply_model(state, lambda m: m(batch["x"]), ema=True)
        )

    student, teacher, step = mlp(), mlp().requires_grad_(False), jitted(pipeline.train_step, traced)
    state = pipeline.init_state(pipeline.Task(student, loss_fn), optim.sgd(0.1), ema_decay=0.8)
    state, _ = run_steps(state, BATCHES, step)
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    for number, batch in enumerate(BATCHES):
        optimizer.zero_grad()
        distance(student, batch, number, teacher(batch["x"])).backward()
        optimizer.step()
        torch._foreach_lerp_([*teacher.parameters()], [p.detach() for p in student.parameters()], 0.2)
    assert_close(state.params, dict(student.state_dict()))
    evaluated = pipeline.jit(pipeline.eval_step, compile=traced, backend="fx")(state, batch)["loss"]
    assert_close(evaluated, distance(student, batch, 5, teacher(batch["x"])).detach())
    assert step.num_graphs == traced


UNFREEZING_OPTIMIZERS = {
    "from_torch": (
        lambda **options: optim.from_torch(torch.optim.NAdam, 0.05, eps=1e-4, weight_decay=0.1, **options),
        torch.optim.NAdam,
    ),
    "adamw": (lambda **options: optim.adamw(0.05, eps=1e-4, weight_decay=0.1, **options), torch.optim.AdamW),
}


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("rule", UNFREEZING_OPTIMIZERS)
def test_a_part_unfrozen_at_a_step_matches_a_plain_loop(rule, traced, recwarn):
    ours, theirs = UNFREEZING_OPTIMIZERS[rule]
    model, step = nn.Sequential(mlp(batchnorm=True), nn.Linear(3, 3)), jitted(pipeline.train_step, traced)
    optimizer = ours(clip_norm=0.2, schedule=HALVING)
    start = pipeline.init_state(
        pipeline.Task(model, classify), optimizer, ema_decay=0.5, unfreeze_at={"0": 2}
    )
    state, _ = run_steps(start.clone(), BATCHES, step)

    optimizer = theirs(model.parameters(), 0.05, eps=1e-4, weight_decay=0.1)
    for number, batch in enumerate(BATCHES):
        model[0].train(number >= 2).requires_grad_(number >= 2)
        optimizer.zero_grad()
        classify(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.param_groups[0]["lr"] = 0.05 * 0.5 ** (number // 2)
        optimizer.step()
    assert_close(state.params | state.buffers, dict(model.state_dict()), atol=1e-5)
    assert torch.utils._pytree.tree_structure(state) == torch.utils._pytree.tree_structure(start)
    assert (step.num_graphs, len(recwarn)) == (2 * traced, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda state: pipeline.one_step(lambda state, batch: state)(state, None),
            r"return \(state, metrics\)",
        ),
        (lambda state: pipeline.make_step(lambda *a: state.params)(state, None), r"returns \(grads, aux\)"),
        (lambda s: pipeline.init_state(s.task, s.optimizer, freeze="0", unfreeze_at={"0": 2}), "never train"),
        (lambda s: pipeline.init_state(s.task, s.optimizer, unfreeze_at={"9": 2}), "'9' matches none"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(pipeline.InputError, match=message):
        call(pipeline.init_state(mlp_task(), optim.sgd(0.1)))
