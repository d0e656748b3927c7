import dataclasses

import pytest
import safetensors.torch
import torch
from torch import nn

import pipeline
from pipeline import InputError, cli
from pipeline.run.config import building
from pipeline.run.modes import export
from pipeline.run.store import checkpoints
from pipeline.run.store.rundir import RunDir
from tests import runs, toy
from tests.helpers import assert_same


def build_task(config, request):
    """Frozen, pretrained, tied and unsaved weights beside ordinary ones."""
    task = toy.build_task(config, request)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), task.model)
    model[3].weight = model[2].weight
    model.register_buffer("table", torch.ones(3), persistent=False)
    if request.assets is not None:  # Only the checkpoint knows this frozen layer.
        nn.init.zeros_(model[1].weight)
    return dataclasses.replace(task, model=model, freeze=["0", "1"], pretrained=["0"])


def config_with(**settings):
    return runs.configured({"task": build_task, "optim.ema_decay": 0.5, "checkpoint.every": 4, **settings})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    pipeline.train(config_with(**{"checkpoint.keep": 0}), workdir)
    return workdir


@pytest.mark.parametrize(
    ("weights", "which", "fields"),
    [("auto", "best", ["ema"]), ("ema", "last", ["ema"]), ("raw", "4", ["params", "buffers"])],
)
def test_a_strict_load_takes_every_key(run, weights, which, fields, tmp_path):
    path = tmp_path / "new folder" / "model.safetensors"
    export.export(config_with(**{"monitor.weights": weights, "device": "cuda"}), run, path, checkpoint=which)
    model = building.build_task(config_with(), pipeline.Request()).model
    expected = {name: weight.clone() for name, weight in model.state_dict().items()}
    for name, tensor in checkpoints.find(RunDir(run), which).tensors.items():
        field, _, rest = name.partition(".")
        if field in fields and rest != "table":
            expected[rest] = tensor
    exported = safetensors.torch.load_file(path)
    model.load_state_dict(exported, strict=True)
    assert_same(exported, {**expected, "3.weight": expected["2.weight"]})
    assert list(path.parent.iterdir()) == [path]


def test_the_exported_model_scores_what_the_run_reported(tmp_path):
    results, path = runs.train(tmp_path / "run"), tmp_path / "model.safetensors"
    assert cli.run(["--mode=export", runs.TOY, f"--workdir={tmp_path / 'run'}", f"--output={path}"]) == 0
    task = toy.build_task(toy.get_config(), pipeline.Request())
    task.model.load_state_dict(safetensors.torch.load_file(path))
    batch = torch.utils.data.default_collate(list(task.splits["test"]))
    accuracy = (task.model.eval()(batch["x"]).argmax(1) == batch["y"]).double().mean()
    assert accuracy == pytest.approx(results["test"]["accuracy"])
    assert path.stat().st_mode == (tmp_path / "run" / "config.json").stat().st_mode


def test_what_cannot_be_exported_is_refused_and_leaves_no_file(run, tmp_path):
    with pytest.raises(InputError, match=r"ends in \.safetensors"):
        export.export(config_with(), run, tmp_path / "model.pth")
    with pytest.raises(InputError, match="--checkpoint=5 is not in"):
        export.export(config_with(), run, tmp_path / "model.safetensors", checkpoint="5")
    without_averages = config_with(**{"monitor.weights": "ema", "optim.ema_decay": 0.0})
    with pytest.raises(InputError, match="ema_decay"):
        export.export(without_averages, run, tmp_path / "model.safetensors")
    assert not list(tmp_path.glob("*model*"))
