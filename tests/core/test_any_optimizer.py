"""Optimizers of torch, of third parties and of Optax match their plain loops, and keep all their state."""

import copy
import functools

import jax
import optax
import pytest
import torch
from torch import nn

import pipeline
from pipeline import schedules
from pipeline.core import state_tree
from pipeline.optim import Group, adam, adamw, from_optax, from_torch, muon, partition, sgd
from tests.core.test_optim import plain_loop
from tests.helpers import assert_close, assert_same, classify, make_batch, mlp, mlp_task, run_steps

BATCHES = [make_batch(seed) for seed in range(8)]
TORCH_CLASSES = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type)
    and issubclass(kind, torch.optim.Optimizer)
    and kind is not torch.optim.Optimizer
}


class Homemade(torch.optim.Optimizer):
    """It keeps Python numbers everywhere, creates state late, swaps tensors and assigns to `.data`."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "largest": 0.0})
        self.calls = 0

    def step(self, closure=None):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0.0) + 0.25
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            group["largest"] = 2.0 if group["step"] > 4 else group["largest"]
            for param in group["params"]:
                state = self.state[param]
                state["count"] = state.get("count", 0) + 1
                state["past"] = [param.grad.mul_(0.5), state.get("past", [torch.zeros_like(param)])[0]]
                if state["count"] == 2:
                    state["late"] = param.grad.sum()
                numbers = self.calls + state["count"] + group["step"] + group["largest"] + self.state["total"]
                param.data = (
                    param.data - group["lr"] * (sum(state["past"]) + state.get("late", 0) / 9) / numbers
                )


def matrices():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))


def trained(model, optimizer, step=None, **options):
    return run_steps(
        pipeline.init_state(pipeline.Task(model, classify), optimizer, **options), BATCHES, step
    )[0]


@pytest.mark.parametrize("name", [*sorted(TORCH_CLASSES.keys() - {"LBFGS", "SparseAdam"}), "Homemade"])
def test_a_torch_class_gives_the_bits_of_its_plain_loop(name):
    kind, model = TORCH_CLASSES.get(name, Homemade), matrices() if name == "Muon" else mlp()
    options = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
    state = trained(model, from_torch(kind, lr=0.02, **options))
    assert_same(state.params, plain_loop(model, kind(model.parameters(), lr=0.02, **options), BATCHES))


def test_groups_mask_clipping_schedule_and_scale_reach_a_torch_class():
    model, halving = mlp(), schedules.step_decay(every=3, gamma=0.5)
    optimizer = from_torch(
        torch.optim.Adamax, 0.1, weight_decay=0.2, clip_norm=0.1, schedule=halving,
        groups=[Group("0", lr_scale=0.5)], mask=lambda name, param: param.ndim > 1,
    )  # fmt: skip
    state = pipeline.init_state(pipeline.Task(model, classify), optimizer, accum_steps=2)
    state, _ = run_steps(state.with_hyperparams(lr_scale=0.2), BATCHES)
    reference = torch.optim.Adamax([
        {"params": [param], "lr": 0.01 if name[0] == "0" else 0.02, "weight_decay": 0.2 * (param.ndim > 1)}
        for name, param in model.named_parameters()
    ])  # fmt: skip
    scheduler = torch.optim.lr_scheduler.StepLR(reference, 3, 0.5)
    assert_close(state.params, plain_loop(model, reference, BATCHES, 0.1, scheduler))


class Both:
    def __init__(self, *optimizers):
        self.step = lambda: [optimizer.step() for optimizer in optimizers]
        self.zero_grad = lambda: [optimizer.zero_grad() for optimizer in optimizers]


def test_muon_takes_the_matrices_and_adamw_the_rest():
    model = mlp()
    state = pipeline.init_state(
        pipeline.Task(model, classify), muon(0.04, exclude=["4"], adamw_lr=0.02, clip_norm=0.3)
    )
    state, metrics = run_steps(state.with_hyperparams(lr_scale=0.5), BATCHES[:3])
    matrix, *others = model.parameters()
    reference = Both(torch.optim.Muon([matrix], 0.02), torch.optim.AdamW(others, 0.01, weight_decay=0.1))
    assert_close(state.params, plain_loop(model, reference, BATCHES[:3], 0.3))
    assert metrics["lr"] == pytest.approx(0.02)


def chain():
    decay = optax.add_decayed_weights(0.1, mask=lambda tree: jax.tree.map(lambda leaf: leaf.ndim > 1, tree))
    rate = optax.scale_by_learning_rate(optax.cosine_decay_schedule(0.05, 10))
    return optax.chain(
        optax.clip_by_global_norm(0.3),
        optax.scale_by_belief(),
        decay,
        rate,
    )


def test_an_optax_chain_matches_its_plain_loop():
    model, transformation = mlp(), chain()
    state = trained(model, from_optax(transformation))
    params = pipeline.to_jax(state_tree.nest(dict(model.named_parameters())))
    opt_state, update = transformation.init(params), jax.jit(transformation.update)
    for batch in BATCHES:
        named = dict(model.named_parameters())
        grads = dict(zip(named, torch.autograd.grad(classify(model, batch), [*named.values()]), strict=True))
        updates, opt_state = update(pipeline.to_jax(state_tree.nest(grads)), opt_state, params)
        params = optax.apply_updates(params, updates)
        model.load_state_dict(state_tree.unnest(pipeline.from_jax(params)))
    assert_close(state.params, dict(model.state_dict()))


def test_groups_clipping_schedule_and_scale_reach_an_optax_transformation():
    options = {"clip_norm": 0.1, "schedule": schedules.linear(total_steps=9), "groups": [Group("0", 0.5)]}
    theirs, ours = (
        run_steps(pipeline.init_state(mlp_task(), optimizer).with_hyperparams(lr_scale=0.5), BATCHES)[
            0
        ].params
        for optimizer in (from_optax(optax.sgd(0.1, 0.9), **options), sgd(0.1, 0.9, **options))
    )
    assert_close(theirs, ours)


OPTIMIZERS = {
    "adafactor": lambda: from_torch(torch.optim.Adafactor, clip_norm=1.0),
    "homemade": lambda: from_torch(Homemade),
    "muon": lambda: muon(0.02, clip_norm=1.0),
    "optax": lambda: partition(
        {
            "0.bias": from_optax(
                optax.chain(optax.add_noise(1e-4, 0.5, jax.random.key(3)), optax.lion(0.01))
            ),
            "*": sgd(optax.linear_schedule(0.1, 0, 9), 0.9),
        }
    ),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("backend", ["fx", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_compiles_skips_and_resumes(name, backend, device, tmp_path):
    start = pipeline.init_state(
        mlp_task(), OPTIMIZERS[name](), ema_decay=0.9, precision="fp16", device=device
    )
    batches = [{key: value.to(device) for key, value in batch.items()} for batch in BATCHES[:6]]
    step = pipeline.jit(pipeline.train_step, donate=True, backend=backend)
    assert_close(
        step(start.clone(), batches[0]),
        pipeline.train_step(start, batches[0]),
        atol=1e-6 if backend == "fx" else 2e-3,
    )
    first, _ = step(start.clone(), batches[0])
    skipped, _ = step(first.clone(), batches[1] | {"x": batches[1]["x"] * torch.nan})
    assert_same((skipped.params, skipped.opt_state, skipped.ema), (first.params, first.opt_state, first.ema))

    pipeline.save(tmp_path, first)
    like = pipeline.init_state(start.task, OPTIMIZERS[name](), ema_decay=0.9, precision="fp16", device=device)
    resumed = run_steps(pipeline.restore(tmp_path, like), batches[1:])
    assert_same(resumed, run_steps(first.clone(), batches[1:]))
    assert_close(run_steps(first, batches[1:], step), resumed, atol=1e-6 if backend == "fx" else 2e-3)
    assert (step.num_graphs, step.fallback, resumed[0].opt_state["count"]) == (1, None, 6)


def test_an_optax_schedule_is_a_rate():
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.1, 2, 6)
    state, rates = pipeline.init_state(mlp_task(), adamw(schedule)), []
    for batch in BATCHES[:4]:
        state, metrics = pipeline.train_step(state, batch)
        rates.append(float(metrics["lr"]))
    assert rates == pytest.approx([float(schedule(count)) for count in range(4)])


class Wrapping(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        self.inner = torch.optim.Adam(copy.copy(self.param_groups[0]["params"]), lr)

    def step(self, closure=None):
        self.inner.step()


class Growing(torch.optim.SGD):
    def step(self, closure=None):
        self.state["seen"] = [*self.state.get("seen", []), 1.0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda start: from_torch(torch.optim.LBFGS), "evaluates the loss again"),
        (lambda start: start(from_torch(torch.optim.SparseAdam)), "does not support dense gradients"),
        (lambda start: start(from_torch(torch.optim.Muon)), "optim.muon gives it only the matrices"),
        (lambda start: start(from_torch(torch.optim.SGD, momentun=0.9)), "momentun"),
        (lambda start: from_torch(torch.optim.Rprop, weight_decay=0.1), "has no weight_decay"),
        (lambda start: from_torch(torch.optim.SGD(mlp().parameters())), "takes a class"),
        (lambda start: start(from_torch(Wrapping)), "keeps state outside"),
        (lambda start: start(from_torch(Growing)), "changed the form of its state 'seen'"),
        (lambda start: start(from_optax(optax.lbfgs())), "needs more than gradients"),
        (lambda start: from_optax(optax.adam), "takes a transformation"),
        (lambda start: start(from_optax(optax.adam(0.1)), unfreeze_at={"0": 3}), "optim.partition"),
        (lambda start: start(partition({"0": adam(0.1)})), r"takes 4\.weight, 4\.bias"),
        (lambda start: start(partition({"haed": adam(0.1), "*": sgd(0.1)})), "'haed' matches none"),
        (lambda start: muon(0.1).require_elementwise(), "Muon is not known to treat each element"),
        (lambda start: from_optax(optax.adam(0.1)).require_elementwise(), "not known to treat each element"),
        (lambda start: pipeline.to_optax(start(muon(0.1)), optax.sgd(0.1).init({})), "Only the moments of"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(call, message):
    with pytest.raises(pipeline.InputError, match=message):
        call(functools.partial(pipeline.init_state, mlp_task()))
