"""A user's step and optimizer in the loop: against a plain loop, resumed, and on two processes."""

import copy
import dataclasses
import runpy

import pytest
import torch
from torch.nn import functional as F

import pipeline
from pipeline import cli
from pipeline.compiler import tracing
from pipeline.run.config import config_files
from pipeline.run.modes import replay
from tests.helpers import assert_close, assert_same, mlp
from tests.runs import ROOT, TOY, column, configured, flags, last_tensors, rows, run_ranks, train, with_task

EXAMPLES = ROOT / "docs" / "examples" / "tasks"
QUIET = {"log.tensorboard": False, "train.log_every": 1, "data.val": "none", "optim.horizon": 6}

# One example and no dropout, so that a plain loop needs to know nothing of the loop's order and seeds.
FIXED_BATCH = """
import optax
import torch
import pipeline
from pipeline.configs.base import get_config as base_config
from tests.helpers import classify, make_batch, mlp

def chain():
    return optax.chain(optax.clip_by_global_norm(0.5), optax.lion(optax.linear_schedule(0.02, 0.0, 8)))

def build(config):
    return pipeline.Task(
        mlp(),
        classify,
        splits={"train": [0]},
        collate_fn=lambda examples: make_batch(),
        optimizer_fn=(lambda total_steps: pipeline.optim.from_optax(chain())) if config.use.optax else None,
    )

def get_config():
    config = base_config()
    config.task, config.use = build, {"optax": False}
    return config
"""


def run(config, workdir, settings):
    assert cli.run([f"--config={config}", f"--workdir={workdir}", *flags(QUIET | settings)]) == 0


def assert_resumes_to_the_bit(config, folder, settings, start=run):
    for workdir, steps in (("whole", 6), ("parts", 2), ("parts", 6)):
        start(config, folder / workdir, settings | {"train.steps": steps})
    assert_same(last_tensors(folder / "parts"), last_tensors(folder / "whole"))
    assert rows(folder / "parts", "train") == rows(folder / "whole", "train")


def params_of(workdir):
    return {name[7:]: tensor for name, tensor in last_tensors(workdir).items() if name.startswith("params.")}


@pytest.fixture
def fixed(tmp_path):
    (tmp_path / "fixed.py").write_text(FIXED_BATCH)
    return tmp_path / "fixed.py"


def matrices_by_muon(model):
    matrices, others = (
        [p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False)
    )
    return [
        torch.optim.Muon(matrices, 0.02, weight_decay=0, momentum=0.9),
        torch.optim.AdamW(others, 0.02, weight_decay=0),
    ]


PLAIN = {
    "muon": ("", matrices_by_muon),
    "adafactor": ("", lambda model: [torch.optim.Adafactor(model.parameters(), 0.02)]),
    "RMSprop": (
        "[('alpha', 0.9)]",
        lambda model: [torch.optim.RMSprop(model.parameters(), 0.02, alpha=0.9, momentum=0.9)],
    ),
    "nadam": ("", lambda model: [torch.optim.NAdam(model.parameters(), 0.02)]),
    "adagrad": ("", lambda model: [torch.optim.Adagrad(model.parameters(), 0.02, eps=1e-8)]),
    "sgd": (
        "[('nesterov', True)]",
        lambda model: [torch.optim.SGD(model.parameters(), 0.02, 0.9, nesterov=True)],
    ),
}


@pytest.mark.parametrize("name", PLAIN)
def test_a_class_of_torch_optim_matches_a_plain_loop_and_resumes(tmp_path, fixed, name):
    options, build = PLAIN[name]
    assert_resumes_to_the_bit(
        fixed, tmp_path, {"optim.name": name, "optim.lr": 0.02, "optim.options": options}
    )
    task = runpy.run_path(str(fixed))["build"](config_files.load_config(str(fixed)))
    optimizers = build(task.model)
    for _ in range(6):
        task.model.zero_grad()
        task.loss_fn(task.model, task.collate_fn([])).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(params_of(tmp_path / "whole"), dict(task.model.named_parameters()))


def test_so_does_an_optax_chain(tmp_path, fixed):
    assert_resumes_to_the_bit(fixed, tmp_path, {"use.optax": True})
    names = runpy.run_path(str(fixed))
    task, chain = names["build"](config_files.load_config(str(fixed))), names["chain"]()
    params = dict(task.model.named_parameters())
    state = chain.init({name: param.detach().numpy() for name, param in params.items()})
    for _ in range(6):
        grads = torch.autograd.grad(task.loss_fn(task.model, task.collate_fn([])), list(params.values()))
        updates, state = chain.update(
            {name: grad.numpy() for name, grad in zip(params, grads, strict=True)},
            state,
            {name: param.detach().numpy() for name, param in params.items()},
        )
        for name, param in params.items():
            param.data += torch.tensor(updates[name].tolist())
    assert_close(params_of(tmp_path / "whole"), params)


@pytest.mark.parametrize("compile", ["off", "on"])
@pytest.mark.parametrize("example", ["gan", "sam", "teacher"])
def test_an_own_step_resumes_to_the_bit(tmp_path, monkeypatch, example, compile):
    monkeypatch.setattr(tracing, "inductor", tracing.BACKENDS["fx"])
    settings = {"compile": compile, "train.accum_steps": 2, "optim.ema_decay": 0.9}
    assert_resumes_to_the_bit(EXAMPLES / f"{example}.py", tmp_path, settings)
    log = (tmp_path / "whole" / "log.txt").read_text()
    assert (log.count("Compiled in"), log.count("Warning")) == (compile == "on", 0)
    assert column(tmp_path / "whole", "train", "step") == [1, 2, 3, 4, 5, 6]


def noiseless_gan():
    """The example, with its noise made a function of the batch and in float64."""
    config = config_files.load_config(str(EXAMPLES / "gan.py"))
    torch.randn_like = lambda like: like.sin()
    torch.rand_like = lambda like: like.cos().abs()
    build = config.task

    def in_float64(config):
        task = build(config)
        splits = {name: points.double() for name, points in task.splits.items()}
        return dataclasses.replace(task, model=task.model.double(), splits=splits)

    config.task = in_float64
    return config


def gan_on_two_processes(folder):
    assert_resumes_to_the_bit(EXAMPLES / "gan.py", folder, {"parallel.shard_optimizer": True})
    train(folder / "two", QUIET | {"train.steps": 6}, noiseless_gan())


def test_the_gan_matches_a_plain_loop_on_one_process_and_on_two(tmp_path, monkeypatch):
    run_ranks(tmp_path, 2, gan_on_two_processes, tmp_path)
    for name in ("randn_like", "rand_like"):
        monkeypatch.setattr(torch, name, getattr(torch, name))  # So that they are put back.
    config, batches, built = noiseless_gan(), [], []
    build = config.task

    def recording(config):
        built.append(copy.deepcopy((task := build(config)).model))
        return dataclasses.replace(task, encode_fn=lambda model, batch: batches.append(batch) or batch)

    config.task = recording
    train(tmp_path / "one", QUIET | {"train.steps": 6}, config)
    example, [model] = runpy.run_path(str(EXAMPLES / "gan.py")), built
    rates = {"critic": 2e-3, "generator": 5e-4}
    optimizers = {
        part: torch.optim.Adam(model[part].parameters(), rate, (0.5, 0.9)) for part, rate in rates.items()
    }
    for batch in batches:
        for part, optimizer in optimizers.items():
            model.zero_grad()
            sum(example[f"{part}_loss"](model, batch).values()).backward()
            optimizer.step()
    for workdir in ("one", "two"):
        assert_close(params_of(tmp_path / workdir), dict(model.named_parameters()), atol=1e-8, rtol=0)


def test_sam_matches_the_usual_two_passes(tmp_path):
    config, batches, built = config_files.load_config(str(EXAMPLES / "sam.py")), [], []
    build = config.task

    def recording(config):
        built.append(copy.deepcopy((task := build(config)).model))
        return dataclasses.replace(task, encode_fn=lambda model, batch: batches.append(batch) or batch)

    train(tmp_path, QUIET | {"train.steps": 6, "model.dropout": 0.0, "task": recording}, config)
    [model] = built
    params, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for points, labels in batches:
        grads = torch.autograd.grad(F.cross_entropy(model(points), labels), params)
        steps = [0.05 * grad / torch.cat([grad.flatten() for grad in grads]).norm() for grad in grads]
        torch._foreach_add_([param.data for param in params], steps)
        optimizer.zero_grad()
        F.cross_entropy(model(points), labels).backward()
        torch._foreach_sub_([param.data for param in params], steps)
        optimizer.step()
    assert_close(params_of(tmp_path), dict(model.named_parameters()))


def test_an_own_step_that_diverges_stops_and_is_replayed(tmp_path):
    def spoiled_loss(model, batch, *, state):
        return torch.log(model(batch["x"]).abs() * torch.where(state.step < 2, 1, -1)).mean()

    def step_fn(state, batch):
        state, _ = pipeline.train_step(state, batch)
        return pipeline.apply_update(state, *pipeline.compute_grads(state, batch, loss_fn=spoiled_loss))

    config = configured({"guard.max_bad_steps": 3}, with_task(step_fn=lambda task: step_fn))
    with pytest.raises(pipeline.RunError, match="Stopped at step 5: 3 steps in a row"):
        pipeline.train(config, tmp_path)
    assert "aten.log.default first gave NaN" in "\n".join(replay.replay(config, tmp_path))


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        (
            {"optim.schedule": "linear", "optim.warmup_steps": 2},
            [0, 0.5, 1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125],
        ),
        (
            {"optim.schedule": "warmup_stable_decay", "optim.decay_share": 0.4, "optim.floor": 0.2},
            [1] * 7 + [0.8, 0.6, 0.4],
        ),
        (
            {"optim.schedule": "one_cycle"},
            lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, 10, cycle_momentum=False),
        ),
    ],
)
def test_schedules_by_name(tmp_path, settings, make):
    train(tmp_path, QUIET | {"train.steps": 10, "optim.horizon": 10, "optim.lr": 0.01} | settings)
    expected = make
    if callable(make):
        optimizer = torch.optim.SGD(mlp().parameters(), 1.0)
        scheduler, expected = make(optimizer), []
        for _ in range(10):
            expected += scheduler.get_last_lr()
            optimizer.step()
            scheduler.step()
    assert column(tmp_path, "train", "lr") == pytest.approx([0.01 * share for share in expected], rel=1e-5)


def test_a_part_begins_to_train_at_its_step(tmp_path):
    settings = {
        "optim.unfreeze": "[('0', 3)]",
        "checkpoint.every": 1,
        "checkpoint.keep": 0,
        "optim.weight_decay": 0.1,
    }
    assert_resumes_to_the_bit(ROOT / "tests" / "toy.py", tmp_path, settings)
    first = [
        pipeline.load(tmp_path / "whole", configured({}), checkpoint=step)[0].weight for step in (1, 3, 4)
    ]
    assert (torch.equal(first[0], first[1]), torch.equal(first[1], first[2])) == (True, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optim.name": "lbfgs"}, "closure"),
        ({"optim.name": "os.system"}, "config.optim.name must be one of"),
        ({"optim.name": "rmsprop", "optim.options": "[('alfa', 1)]"}, "Did you mean alpha?"),
        ({"optim.options": "[('lr', 1)]"}, "a key of its own"),
        ({"optim.unfreeze": "head"}, "must be like [('backbone', 1000)]"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_with_the_reason(tmp_path, capsys, settings, message):
    assert cli.run([TOY, f"--workdir={tmp_path / 'run'}", *flags(settings)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_flags_that_an_own_optimizer_makes_pointless_are_named(tmp_path, capsys):
    run(EXAMPLES / "gan.py", tmp_path, {"train.steps": 1, "optim.lr": 0.01, "optim.clip_norm": 1.0})
    assert "these keys have no effect: optim.clip_norm." in capsys.readouterr().out
