import math

import pytest
import torch
import torch._inductor.config

import pipeline
from pipeline import cli
from pipeline.run.feed.loading import Feed
from pipeline.run.loop import compile_costs, compiling
from tests import toy
from tests.helpers import assert_same
from tests.runs import EVERY_STEP, TOY, Job, flags, last_tensors, train, with_task


def test_auto_compiles_only_long_runs_and_keeps_its_first_decision(tmp_path, monkeypatch):
    asked, donating_step = [], compiling.donating_step
    monkeypatch.setattr(compile_costs, "FEWEST_STEPS", 1)
    monkeypatch.setattr(compile_costs, "steps_to_repay", lambda *_: 10)
    monkeypatch.setattr(compiling, "donating_step", lambda on, *_: asked.append(on) or donating_step(False))
    train(tmp_path / "short", {"train.steps": 9})
    train(tmp_path / "short", {"train.steps": 20})
    train(tmp_path / "short", {"train.steps": 21, "compile": "on"})
    train(tmp_path / "long", {"train.steps": 10})
    train(tmp_path / "long", {"train.steps": 11, "compile": "off"})
    assert asked == [False, False, True, True, False]


@pytest.mark.parametrize(("compile", "expected"), [("off", []), ("on", ["bucket", "bucket", "align"] * 6)])
def test_only_a_compiled_step_gets_padded_batches(tmp_path, monkeypatch, compile, expected):
    calls = []
    monkeypatch.setattr("pipeline.compiler.tracing.inductor", lambda graph, inputs: graph)
    config = with_task(
        bucket_fn=lambda task: (
            lambda examples: calls.append("bucket") or torch.utils.data.default_collate(examples)
        ),
        align_fn=lambda task: lambda parts: calls.append("align") or parts,
    )
    train(tmp_path, EVERY_STEP | {"compile": compile, "train.accum_steps": 2}, config)
    assert calls == expected


def test_deciding_changes_no_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_costs, "FEWEST_STEPS", 1)
    train(tmp_path / "auto")
    train(tmp_path / "off", {"compile": "off"})
    assert_same(last_tensors(tmp_path / "auto"), last_tensors(tmp_path / "off"))


def steps_to_repay(model, shape, **fields):
    splits = {"train": torch.zeros(8, *shape)}
    task = pipeline.Task(model, lambda model, batch: model(batch).mean(), splits=splits, **fields)
    state = pipeline.init_state(task, pipeline.optim.sgd(0.1))
    return compile_costs.steps_to_repay(state, Feed.of(toy.get_config()))


def test_many_small_operations_repay_compiling_but_padding_and_convolutions_do_not():
    def layers(count):
        return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(count)))

    assert compile_costs.FEWEST_STEPS < steps_to_repay(layers(20), [4]) < steps_to_repay(layers(2), [4]) < 1e6
    assert steps_to_repay(layers(2), [4], bucket_fn=lambda _: torch.zeros(100_000, 4)) == math.inf
    assert steps_to_repay(torch.nn.Conv2d(32, 32, 3), [32, 32, 32]) == math.inf


def run_as_if_long_with_no_compiler(arguments):
    compile_costs.FEWEST_STEPS, compile_costs.steps_to_repay = 1, lambda *_: 1
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        return cli.run(arguments)


@pytest.mark.parametrize("compile", ["auto", "on"])
def test_without_a_compiler_it_says_so_once_and_trains(tmp_path, compile):
    arguments = [TOY, f"--workdir={tmp_path / 'run'}", *flags({"compile": compile})]
    job = Job(tmp_path / "output.txt", run_as_if_long_with_no_compiler, arguments)
    assert job.status() == 0, job.output
    assert job.output.count("no C++ compiler was found") == 1
    assert "Traceback" not in job.output


def test_deciding_leaves_the_models_python_state_alone():
    class Counting(torch.nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model = Counting(4, 4)
    steps_to_repay(model, [4])
    assert model.calls == 0
