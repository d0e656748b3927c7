"""What every shipped task must do. A new task is tested here by being in `pipeline.tasks`."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from pipeline import cli, tasks
from pipeline.compiler import tracing
from pipeline.run.config import config_files
from tests.float64 import train_in_float64
from tests.helpers import assert_close, assert_same
from tests.runs import ROOT, flags, last_tensors, rows, run_ranks, train_shipped

MODULES = "task settings loading examples batches model loss metrics inference drawing demo"
LEARNT = {
    "grounding": lambda test, baselines: test["AP50"] > 0.7,
    "kie": lambda test, baselines: test["string_f1"] > 0.9,
    "planning": lambda test, baselines: all(
        test[error] < baselines["mean trajectory"][error] / 2 for error in ("ade", "lateral_error")
    ),
    "sgg": lambda test, baselines: test["R@50"] > 0.9 > 2 * baselines["frequency"]["R@50"],
    "speech": lambda test, baselines: test["exact"] > 0.8,
}
SHORT = {
    "device": "cpu",
    "data.val": "none",
    "monitor.metric": "none",
    "monitor.patience": 0,
    "optim.schedule": "constant",
    "optim.decay_drop": 0.0,
    "train.log_every": 1,
    "log.tensorboard": False,
}
COMPARABLE = SHORT | {
    "train.steps": 4,
    "train.accum_steps": 2,
    "data.batch_size": 8,
    "model.dropout": 0.0,
    "optim.name": "sgd",
    "optim.warmup_steps": 0,
}
SMALLEST_GRAPH = "planning"  # The cheapest for Inductor, and so the one that every run of the suite compiles.


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in tasks.names()]
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def cache(name, tmp_path_factory):
    """The demo's data and frozen features are made once for all of a task's tests."""
    return {"data.cache_dir": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture(scope="module")
def demo(name, cache, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("demo")
    run(f"--config={name}", f"--workdir={workdir}", f"--config.data.cache_dir={cache['data.cache_dir']}")
    return workdir


@pytest.fixture(scope="module")
def eager(name, cache, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("eager")
    train_in_float64(name, workdir, COMPARABLE | cache | {"compile": "off"})
    return workdir


def run(*arguments):
    assert cli.run(arguments) == 0


def read(path):
    return json.loads(path.read_text())


def assert_same_training(actual, expected):
    """Both ran in float64, so the weights, the momentum and every logged number agree closely."""
    tensors = last_tensors(expected)
    assert {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()} == {torch.float64}
    assert_close(last_tensors(actual), tensors, atol=1e-9, rtol=0)
    assert rows(actual, "train") == [pytest.approx(row, abs=1e-8) for row in rows(expected, "train")]


def assert_compiled(workdir):
    log = (workdir / "log.txt").read_text()
    assert "Compiled in" in log
    assert "runs uncompiled" not in log


def test_the_files_and_presets_are_those_of_every_task(name):
    folder = Path(tasks.__file__).parent / name
    assert [module for module in MODULES.split() if not (folder / f"{module}.py").exists()] == []
    assert (ROOT / "docs" / f"{name}.md").exists()
    demo, small, full = (config_files.load_config(f"{name}:{preset}") for preset in ("demo", "small", "full"))
    assert demo.task == small.task == full.task == name
    keys = [
        {key for key in config_files.flatten(preset) if "spaces" not in key} for preset in (demo, small, full)
    ]
    assert keys[0] == keys[1] == keys[2]
    assert demo.data.demo_size > small.data.demo_size == 0


def test_the_demo_learns(name, demo):
    assert LEARNT[name](read(demo / "results.json")["test"], read(demo / "report.json")["baselines"]["test"])


def test_the_run_directory_follows_the_conventions(demo):
    results, config = read(demo / "results.json"), read(demo / "config.json")["config"]
    assert {"step", "val", "test"} <= results.keys()
    assert config["monitor"]["metric"] in results["val"]
    assert {row["split"] for row in rows(demo)} >= {"train", "val", "test"}
    assert (demo / f"checkpoints/{results['step']}/state").is_dir()
    for pattern in ("log.txt", "tensorboard/events.*", "pictures/val_0.png"):
        assert list(demo.glob(pattern)), pattern


def test_eval_predict_and_export_need_only_the_run_directory(name, demo, tmp_path):
    config = config_files.load_config(name)
    data = importlib.import_module(f"pipeline.tasks.{name}.demo").write_demo(config, tmp_path / "données [1]")
    moved = shutil.copytree(demo, tmp_path / "moved")
    opened = f"--workdir={moved}", f"--config.data.cache_dir={tmp_path / 'empty'}"

    run("--mode=eval", "--split=all", f"--data={data}", *opened)
    scores = read(moved / "eval/results.json")["all"]
    assert LEARNT[name](scores, read(moved / "eval/report.json")["baselines"]["all"])
    run("--mode=predict", f"--data={data}", "--config.predict.pictures=2", *opened)
    assert read(moved / "predictions/predictions.json")
    assert len(list(moved.glob("predictions/pictures/*.png"))) == 2
    run("--mode=export", f"--output={tmp_path / 'weights.safetensors'}", *opened)
    assert safetensors.torch.load_file(tmp_path / "weights.safetensors")
    assert not (tmp_path / "empty/demo").exists()  # The training data was not made again.


def test_resuming_is_exact(name, cache, tmp_path):
    settings = SHORT | cache | {"model.dropout": 0.2, "train.steps": 3}
    train_shipped(name, tmp_path / "whole", settings)
    train_shipped(name, tmp_path / "resumed", settings | {"train.steps": 1})
    train_shipped(name, tmp_path / "resumed", settings)
    assert_same(last_tensors(tmp_path / "resumed"), last_tensors(tmp_path / "whole"))
    assert rows(tmp_path / "resumed", "train") == rows(tmp_path / "whole", "train")


def test_two_processes_match_one(name, cache, eager, tmp_path):
    together = {"parallel.sync_batchnorm": True, "parallel.shard_weights": True}
    run_ranks(tmp_path, 2, train_in_float64, name, tmp_path / "two", COMPARABLE | cache | together)
    assert_same_training(tmp_path / "two", eager)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_demo_learns_compiled_on_a_gpu(name, cache, tmp_path, precision):
    run(
        f"--config={name}",
        f"--workdir={tmp_path}",
        *flags(cache | {"device": "cuda", "precision": precision}),
    )
    assert "runs uncompiled" not in (tmp_path / "log.txt").read_text()
    baselines = read(tmp_path / "report.json")["baselines"]["test"]
    assert LEARNT[name](read(tmp_path / "results.json")["test"], baselines)


def test_the_traced_step_matches_the_eager_one(name, cache, eager, tmp_path, monkeypatch):
    monkeypatch.setattr(tracing, "inductor", tracing.BACKENDS["fx"])
    train_in_float64(name, tmp_path, COMPARABLE | cache | {"compile": "on"})
    assert_compiled(tmp_path)
    assert_same_training(tmp_path, eager)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=pytest.mark.xdist_group(name) if name == SMALLEST_GRAPH else pytest.mark.slow
        )
        for name in tasks.names()
    ],
    indirect=True,
)
def test_inductors_step_matches_the_eager_one(name, cache, tmp_path):
    settings = COMPARABLE | cache | {"train.accum_steps": 1}  # Each micro-batch would be compiled anew.
    train_in_float64(name, tmp_path / "eager", settings | {"compile": "off"})
    train_in_float64(name, tmp_path / "compiled", settings | {"compile": "on"})
    assert_compiled(tmp_path / "compiled")
    assert_same_training(tmp_path / "compiled", tmp_path / "eager")
