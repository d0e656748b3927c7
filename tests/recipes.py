"""The reference projects' files, built from the recipes in expected/checkpoints, and checks of them."""

import json
import zlib

import numpy as np
import pytest
import torch

import pipeline
from pipeline import cli
from pipeline.run.config import building
from pipeline.run.store import source_settings, warm_start
from tests.helpers import assert_same
from tests.runs import column, flags, last_tensors


def read_expected(shared, name):
    return json.loads((shared / "expected" / "checkpoints" / f"{name}.json").read_text())


def drawn(seed, shape, scale, offset):
    values = np.random.default_rng(seed).standard_normal(shape) * scale + offset
    return torch.from_numpy(values.astype(np.float32))


def generated(keys, seed, check=None):
    """The keys that have a scale."""
    weights = {
        key: drawn(zlib.crc32(key.encode()) + seed, entry["shape"], entry["scale"], entry["offset"])
        for key, entry in keys.items()
        if "scale" in entry
    }
    if check:
        total = sum(float(weight.double().abs().sum()) for weight in weights.values())
        assert total == pytest.approx(check["sum_of_absolute_values"])
    return weights


def started_task(arguments, request):
    """The task of a command line, with the settings and the weights of its `init_from`, in eval mode."""
    config = building.resolve(source_settings.adopt(cli.resolve_config(cli.parse(arguments))))
    task = building.build_task(config, request)
    warm_start.warm_start(config, task)
    task.model.eval().requires_grad_(False)
    return task


def assert_sampled(tensor, stored, tolerance, name):
    """`stored` has every `step`-th value, or those at `index`."""
    assert list(tensor.shape) == stored["shape"], name
    flat = tensor.detach().double().reshape(-1)
    values = flat[stored["index"]] if "index" in stored else flat[:: stored["step"]]
    spread = {"std": flat.std(correction=0), "rms": flat.square().mean().sqrt(), "mean": flat.mean()}
    errors = [(values - torch.tensor(stored["values"])).abs().max()]
    errors += [abs(value - stored[key]) for key, value in spread.items() if key in stored]
    assert all(error <= tolerance for error in errors), (name, errors)


def record_calls(module, calls, name, inputs=False):
    """Keeps the module's latest output, or its arguments, in `calls`."""
    module.register_forward_hook(
        lambda _, arguments, output: calls.update({name: arguments if inputs else output})
    )


def assert_settings_stay(file, arguments, needed):
    """Trains from `file` in the current folder; resumes without it; exports; and starts from both again."""

    # Saving costs by the tensor, so the state is kept to the weights.
    lean = {"optim.name": "sgd", "optim.momentum": 0, "optim.ema_decay": 0, "monitor.weights": "raw"}
    arguments = [*arguments, *flags(lean | {"data.val": "none"})]

    def train(*more):
        assert cli.run([*arguments, f"--config.init_from={file}", *more]) == 0

    def assert_needed(config):
        assert {key: config[key] for key in needed} == needed

    train("--workdir=whole", "--config.train.steps=2")
    train("--workdir=resumed", "--config.train.steps=1")
    file.unlink()
    train("--workdir=resumed", "--config.train.steps=2")
    whole, resumed = (file.parent / name for name in ("whole", "resumed"))
    trained = last_tensors(whole)
    assert_same(last_tensors(resumed), trained)
    assert trained["opt_state.count"] == 2
    assert column(whole, "train", "grad_norm")[-1] > 0
    assert_needed(pipeline.stored_config("resumed"))
    assert cli.run(["--mode=export", "--workdir=resumed", "--output=tuned.safetensors"]) == 0
    for source in ("tuned.safetensors", "resumed"):
        later = [*arguments, f"--config.init_from={source}"]
        assert_needed(cli.resolve_config(cli.parse(later)))
        for name, weight in started_task(later, pipeline.Request()).model.named_parameters():
            assert torch.equal(weight, trained.get(f"params.{name}", weight)), name
