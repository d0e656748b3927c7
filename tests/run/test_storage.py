import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import pipeline
from pipeline import optim
from pipeline.run.store import orbax_io
from tests.helpers import assert_same, classify, make_batch, mlp, mlp_task, run_steps


def trained(seed=0, **options):
    task = mlp_task(batchnorm=True, dropout=0.2, seed=seed)
    for name, dtype in {"half": torch.bfloat16, "flags": torch.bool, "wide": torch.int64}.items():
        task.model.register_buffer(f"{name}_table", (torch.randn(2, 3) * 2**40).to(dtype).t())
    task.model.register_buffer("nothing", torch.zeros(0, 3))
    state = pipeline.init_state(task, optim.adamw(0.1), seed, ema_decay=0.9, **options)
    return run_steps(state, [make_batch(seed)] * 2)[0]


@pytest.mark.parametrize("folder", ["plain", "répertoire [1] *", "."])
def test_round_trip_from_a_relative_path(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    state = trained(precision="fp16", freeze=["0"])
    pipeline.save(folder, state)
    restored = pipeline.restore(folder, like=trained(1, precision="fp16", freeze=["0"]))
    assert_same(restored, state)
    assert_same(pipeline.train_step(restored, make_batch()), pipeline.train_step(state, make_batch()))


def test_saving_again_replaces_the_checkpoint_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    pipeline.save(tmp_path, trained(0))
    pipeline.save(tmp_path, trained(1))
    assert_same(pipeline.restore(tmp_path, like=trained(0)), trained(1))
    assert (tmp_path / "notes.txt").read_text() == "mine"

    (tmp_path / "other" / "state").mkdir(parents=True)
    with pytest.raises(pipeline.InputError, match="no checkpoint of ours"):
        pipeline.save(tmp_path / "other", trained())


def test_plain_orbax_opens_it_without_torch(tmp_path):
    state = trained()
    pipeline.save(tmp_path / "2", state)
    code = f"""
import sys, json
sys.modules["torch"] = sys.modules["pipeline"] = None
import orbax.checkpoint as ocp
items = ocp.args.Composite(state=ocp.args.StandardRestore(), meta=ocp.args.JsonRestore())
options = ocp.CheckpointManagerOptions(read_only=True)
both = ocp.CheckpointManager({str(tmp_path)!r}, options=options).restore(2, args=items)
tree = ocp.StandardCheckpointer().restore({str(tmp_path / "2" / "state")!r})
moment = tree["opt_state"]["mu"]["0"]["weight"]
print(json.dumps([both.meta["format_version"], int(tree["step"]), moment.tolist()]))
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert json.loads(output) == [1, 2, state.opt_state["mu"]["0.weight"].tolist()]


@pytest.mark.parametrize(
    ("model", "optimizer", "message"),
    [
        (lambda: nn.Linear(4, 2), optim.sgd(0.1), r"params.weight is float32\[3, 4\], not float32\[2, 4\]"),
        (lambda: nn.Linear(4, 3).double(), optim.sgd(0.1), r"params.weight is float32\[3, 4\], not float64"),
        (lambda: nn.Linear(4, 3, bias=False), optim.sgd(0.1), "the state has no params.bias"),
        (lambda: nn.Linear(4, 3), optim.adam(0.1), "it lacks opt_state.mu.weight"),
    ],
)
def test_another_layout_is_refused_by_name(tmp_path, model, optimizer, message):
    pipeline.save(tmp_path, pipeline.init_state(pipeline.Task(nn.Linear(4, 3), classify), optim.sgd(0.1)))
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.restore(tmp_path, like=pipeline.init_state(pipeline.Task(model(), classify), optimizer))


def test_pretrained_frozen_weights_are_checked_and_not_stored(tmp_path):
    def state(seed):
        task = pipeline.Task(mlp(seed=seed), classify, freeze=["0"], pretrained=["0"])
        return pipeline.init_state(task, optim.sgd(0.1))

    pipeline.save(tmp_path, state(0))
    assert not any(name.startswith("frozen") for name in orbax_io.read(tmp_path)[0])
    assert_same(pipeline.restore(tmp_path, like=state(0)), state(0))
    with pytest.raises(pipeline.InputError, match=r"other pretrained weights: 0\.weight, 0\.bias"):
        pipeline.restore(tmp_path, like=state(1))


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    state = pipeline.init_state(pipeline.Task(nn.Linear(64, 64), classify), optim.sgd(0.1))
    pipeline.save(tmp_path, state)
    refused = 0
    for path in [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]:
        original = path.read_bytes()
        for place in (len(original) // 3, len(original) // 2):
            path.write_bytes(original[:place] + bytes([original[place] ^ 4]) + original[place + 1 :])
            try:
                assert_same(pipeline.restore(tmp_path, like=state), state)  # Some bytes hold no data.
            except orbax_io.DamagedCheckpointError:
                refused += 1
        path.write_bytes(original)
    assert refused >= 6


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(orbax_io, "FORMAT_VERSION", 99)
        pipeline.save(tmp_path, trained())
    with pytest.raises(pipeline.InputError, match=r"format 99.*Upgrade"):
        pipeline.restore(tmp_path, like=trained())
