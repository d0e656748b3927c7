"""`--mode=export` to .jax and .pt2."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from torch import nn

import pipeline
from pipeline import InputError, cli, tasks
from pipeline.interop import model_calls, torch_export
from pipeline.interop.jax import serving
from tests import runs
from tests.helpers import assert_close, classify, make_batch
from tests.interop import families
from tests.interop.lowered import state_of

pytestmark = pytest.mark.filterwarnings("ignore")

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["pipeline"] = None
import jax, numpy as np
model = jax.export.deserialize(bytearray(open("model.jax", "rb").read()))
np.save("y.npy", np.concatenate([model.call(rows) for rows in np.split(np.load("x.npy"), [1])]))
"""
FORMATS = pytest.mark.parametrize("exporter", [serving, torch_export], ids=["jax", "pt2"])


def test_both_files_run_on_their_own_with_any_batch_size(tmp_path):
    runs.train(tmp_path / "run", {"optim.ema_decay": 0.5})
    for name in ("model.jax", "model.pt2"):
        assert (
            cli.run(
                [
                    "--mode=export",
                    runs.TOY,
                    f"--workdir={tmp_path / 'run'}",
                    f"--output={tmp_path / name}",
                    "--config.optim.ema_decay=0.5",
                ]
            )
            == 0
        )
    x = make_batch(size=23)["x"]
    expected = pipeline.load(tmp_path / "run", runs.configured({}))(x).detach()

    np.save(tmp_path / "x.npy", x.numpy())
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, check=True)
    assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), expected)
    program = torch.export.load(tmp_path / "model.pt2").module()
    assert_close(torch.cat([program(x[:1]), program(x[1:])]), expected)


def exported(exporter, model, batch_of, loss_fn=classify):
    state = state_of(model.eval(), loss_fn)
    calls = [model_calls.capture(state, batch_of(size), False) for size in model_calls.BATCH_SIZES]
    content, axes = exporter.serialize(calls)
    return content, calls[0].describe(axes)


@pytest.mark.slow
def test_lengths_that_vary_stay_open_too():
    model = nn.Sequential(families.Tagger(), nn.Conv1d(5, 5, 3, padding=1))
    content, arguments = exported(
        serving, model, lambda size: {"x": torch.randint(9, (size, size + 4)), "y": None}
    )
    assert arguments == "int64[batch, n1]"
    ids = torch.randint(9, (17, 30))
    found = jax.export.deserialize(bytearray(content)).call(pipeline.to_jax(ids))
    assert_close(pipeline.from_jax(found), model(ids).detach())


class Branching(nn.Linear):
    def __init__(self, condition):
        super().__init__(4, 3)
        self.condition = condition

    def forward(self, x):
        return super().forward(x) * (2 if self.condition(x) else 1)


@FORMATS
def test_a_model_that_treats_one_example_differently_keeps_its_batch_size(exporter):
    model = Branching(lambda x: x.shape[0] == 1)
    assert exported(exporter, model, lambda size: make_batch(size=size))[1] == "float32[5, 4]"


@FORMATS
def test_len_does_not_fix_the_batch_size(exporter):
    model = Branching(lambda x: x.reshape(len(x), -1).ndim == 2)
    assert exported(exporter, model, lambda size: make_batch(size=size))[1] == "float32[batch, 4]"


def test_a_branch_on_a_size_that_no_sample_has_is_noticed():
    model = Branching(lambda x: x.shape[0] > 100)
    assert exported(serving, model, lambda size: make_batch(size=size))[1] == "float32[5, 4]"


@FORMATS
def test_a_branch_on_values_is_refused(exporter):
    with pytest.raises(InputError, match=r"depends on a tensor's values|cannot trace"):
        exported(exporter, Branching(lambda x: x.sum() > 0), lambda size: make_batch(size=size))


@pytest.mark.slow
@pytest.mark.parametrize("name", tasks.names())
def test_every_task_exports(name, tmp_path, record_property):
    settings = {"train.steps": 1, "compile": "off", "log.tensorboard": False, "log.pictures": 0}
    runs.train_shipped(name, tmp_path, settings | {"data.cache_dir": str(tmp_path / "cache")})
    for output in (tmp_path / "model.jax", tmp_path / "model.pt2"):
        pipeline.export(None, tmp_path, output)  # It compares the file's results with the model's.
        assert output.stat().st_size > 10_000
