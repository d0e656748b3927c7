import pytest
import torch
import torch._inductor.config

from pipeline import cli
from pipeline.run import compiling
from tests.helpers import assert_same
from tests.runs import EVERY_STEP, TOY, Job, flags, last_tensors, train, with_task


def test_auto_compiles_only_long_runs_and_keeps_its_first_decision(tmp_path, monkeypatch):
    asked, donating_step = [], compiling.donating_step
    monkeypatch.setattr(compiling, "STEPS_TO_REPAY_A_GRAPH", 10)
    monkeypatch.setattr(compiling, "donating_step", lambda on: asked.append(on) or donating_step(False))
    train(tmp_path / "short", {"train.steps": 9})
    train(tmp_path / "short", {"train.steps": 20})
    train(tmp_path / "short", {"train.steps": 21, "compile": "on"})
    train(tmp_path / "long", {"train.steps": 10})
    train(tmp_path / "long", {"train.steps": 11, "compile": "off"})
    assert asked == [False, False, True, True, False]


@pytest.mark.parametrize(("compile", "expected"), [("off", []), ("on", ["bucket", "bucket", "align"] * 6)])
def test_only_a_compiled_step_gets_padded_batches(tmp_path, monkeypatch, compile, expected):
    calls = []
    monkeypatch.setattr("pipeline.core.tracing.inductor", lambda graph, inputs: graph)
    config = with_task(
        bucket_fn=lambda task: (
            lambda examples: calls.append("bucket") or torch.utils.data.default_collate(examples)
        ),
        align_fn=lambda task: lambda parts: calls.append("align") or parts,
    )
    train(tmp_path, EVERY_STEP | {"compile": compile, "train.accum_steps": 2}, config)
    assert calls == expected


def test_auto_leaves_large_operations_uncompiled_and_deciding_changes_no_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "STEPS_TO_REPAY_A_GRAPH", 10)
    monkeypatch.setattr(compiling, "LARGEST_MEAN_RESULT", 10)
    train(tmp_path / "auto", {"train.steps": 10})
    train(tmp_path / "off", {"train.steps": 10, "compile": "off"})
    assert ", uncompiled, " in (tmp_path / "auto" / "log.txt").read_text()
    assert_same(last_tensors(tmp_path / "auto"), last_tensors(tmp_path / "off"))


def run_as_if_long_with_no_compiler(arguments):
    compiling.STEPS_TO_REPAY_A_GRAPH = 1
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        return cli.run(arguments)


@pytest.mark.parametrize("compile", ["auto", "on"])
def test_without_a_compiler_it_says_so_once_and_trains(tmp_path, compile):
    arguments = [TOY, f"--workdir={tmp_path / 'run'}", *flags({"compile": compile})]
    job = Job(tmp_path / "output.txt", run_as_if_long_with_no_compiler, arguments)
    assert job.status() == 0, job.output
    assert job.output.count("no C++ compiler was found") == 1
    assert "Traceback" not in job.output
