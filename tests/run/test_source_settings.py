"""A user's task with a converter of its own, and the settings that go with weights."""

import json
import re
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

import pipeline
from pipeline import cli
from pipeline.interop import converting, weight_files
from pipeline.run.config import building, config_files
from pipeline.run.store import source_settings
from tests import toy
from tests.helpers import assert_same
from tests.runs import ROOT, configured, last_tensors


def build(config, request):
    task = toy.build_task(config, request)
    task.model[2] = getattr(nn, config.toy.activation)()
    return task


def convert(tensors, saved, config):
    if "kernel" not in tensors:
        return None
    if saved["version"] > 1:
        raise pipeline.InputError("Only version 1 is supported.")
    weights = {"0.weight": tensors["kernel"].T, "0.bias": tensors["bias"]}
    return pipeline.Converted(weights, settings={"toy.activation": saved["activation"]}, optional=["4"])


def config_of(source, **settings):
    config = toy.get_config()
    config.toy.update(activation="Tanh", batchnorm=False)
    config.task, config.init_converter = build, convert
    return configured({"init_from": str(source), "train.steps": 2, "optim.lr": 0.0, **settings}, config)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save(tmp_path / "theirs.pth")


def save(path, **changes):
    weights = {"module.kernel": torch.arange(32.0).view(4, 8) / 32, "module.bias": -torch.ones(8)}
    torch.save({"model": weights, "version": 1, "activation": "ReLU"} | changes, path)
    return path


def test_weights_and_settings_are_converted_and_stay_with_the_run(file, tmp_path):
    config = config_of(file)
    results = pipeline.train(config, "run")
    assert config.toy.activation == "Tanh"
    assert "toy.activation=ReLU" in (tmp_path / "run" / "log.txt").read_text()
    assert torch.equal(
        last_tensors(tmp_path / "run")["params.0.weight"], torch.arange(32.0).view(4, 8).T / 32
    )
    assert pipeline.evaluate(config)["val"]["accuracy"] == results["val"]["accuracy"]
    file.unlink()
    assert isinstance(pipeline.load("run", config)[2], nn.ReLU)
    assert pipeline.evaluate(config, "run")["val"] == results["val"]
    pipeline.export(config, "run", "out.safetensors")
    for source in ("out.safetensors", "run", "run/checkpoints/2"):
        assert source_settings.adopt(config_of(source)).toy.activation == "ReLU"
    assert "toy.activation=ReLU" in str(
        pipeline.load_weights(pipeline.load("run", config), "out.safetensors")
    )


def test_the_same_command_finds_its_default_directory_when_the_file_is_gone(file, tmp_path):
    results = pipeline.train(config_of(file))
    file.unlink()
    assert pipeline.train(config_of(file)) == results
    assert len(list((tmp_path / "runs").iterdir())) == 1
    with pytest.raises(pipeline.InputError, match="does not exist"):
        pipeline.train(config_of(file, seed=1))


def test_a_value_that_was_asked_for_is_not_replaced_silently(file):
    with pytest.raises(pipeline.InputError, match=r"need config\.toy\.activation='ReLU', not 'Tanh'"):
        source_settings.adopt(config_of(file), flags=["toy.activation"])
    kept = source_settings.adopt(config_of(file, init_keep=("toy.activation",)), flags=["toy.activation"])
    assert (kept.toy.activation, kept.weight_keys) == ("Tanh", ("toy.activation",))
    with pytest.raises(pipeline.InputError, match=r"Did you mean toy\.activation"):
        source_settings.adopt(config_of(file, init_keep=("toy.activaton",)))
    space = (("toy.activation", "choice", ("GELU", "SiLU")),)
    with pytest.raises(pipeline.InputError, match=r"init_keep=toy\.activation"):
        pipeline.tune(config_of(file, **{"tune.spaces.optimizer": space}), "search")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 2}, "theirs.pth: Only version 1 is supported."),
        ({"model": {"kernel": torch.zeros(4, 8)}}, "cannot be converted"),
        ({"model": {"kernel": torch.zeros(4, 7), "bias": torch.zeros(8)}}, "0.weight ([7, 4], not [8, 4])"),
        ({"model": {"other": torch.zeros(1)}}, "Not in the model (1): other"),
        ({"activation": 3}, "the wrong kind of value"),
    ],
)
def test_a_file_that_does_not_convert_is_refused(file, tmp_path, changes, words):
    with pytest.raises(pipeline.InputError, match=re.escape(words)):
        pipeline.train(config_of(save(file, **changes)), "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("task", "key"),
    [
        ("grounding", "model.glip_arithmetic"),
        ("planning", "model.static_padding"),
        ("kie", "model.pick_resnet"),
    ],
)
def test_weights_of_the_first_release_keep_their_arithmetic(task, key, tmp_path):
    [stored] = [
        path
        for path in (ROOT / "tests" / "fixtures" / "format_1").rglob("config.json")
        if json.loads(path.read_text()).get("config", {}).get("task") == task
    ]
    run = shutil.copytree(stored.parent, tmp_path / "run")
    weight_files.write(tmp_path / "export", {"weight": torch.zeros(1)}, {"task": task, "assets": {}})
    safetensors.torch.save_file({"weight": torch.zeros(1)}, tmp_path / "unknown")
    for source, value in ((run, False), (tmp_path / "export", False), (tmp_path / "unknown", True)):
        assert (
            cli.resolve_config(cli.parse([f"--config={task}:full", f"--config.init_from={source}"]))[key]
            is value
        )


def test_a_config_file_from_before_a_key_existed_keeps_its_arithmetic():
    config = config_files.load_config("planning:full")
    with config.unlocked():
        del config.model.static_padding
    assert building.resolve(config).model.static_padding is False


def test_names_are_rewritten_in_turn_and_never_collide():
    tensors = {"a.k": torch.zeros(1), "a.v": torch.ones(1), "b.k": torch.ones(2), "extra": torch.ones(3)}
    renamed = converting.renamed(tensors, [("^extra", None), ("^a", "x"), ("^x", "y")])
    assert_same(
        converting.joined(renamed, [".k", ".v"], ".kv"), {"y.kv": torch.arange(2.0), "b.k": torch.ones(2)}
    )
    with pytest.raises(pipeline.InputError, match=r"would both become b\.k"):
        converting.renamed(tensors, [("^a", "b")])
