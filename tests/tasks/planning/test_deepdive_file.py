import json
import shutil

import numpy as np
import pytest
import torch

from pipeline import Request, cli
from pipeline.tasks.planning.model import frame_pairs
from tests import recipes
from tests.runs import flags

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def expected(shared):
    return recipes.read_expected(shared, "deepdive")


@pytest.fixture(scope="module")
def weights(expected):
    fixed = {key: torch.tensor(entry["fixed"]) for key, entry in expected["keys"].items() if "fixed" in entry}
    return recipes.generated(expected["keys"], expected["seed"], expected["check"]) | fixed


@pytest.fixture
def file(weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(weights, tmp_path / "epoch_7.pth")
    return tmp_path / "epoch_7.pth"


def frames_of(expected):
    generator, clips = np.random.default_rng(expected["seed"]), expected["frames"]["clips"]
    height, width = expected["settings"]["image_height"], expected["settings"]["image_width"]
    frames = 0
    for limit, side in ((160, 16), (64, 4), (32, 1)):
        layer = generator.integers(
            0, limit, (clips, len(expected["steps"]) + 1, height // side, width // side, 3)
        )
        frames = frames + layer.repeat(side, 2).repeat(side, 3)
    assert frames.sum() == expected["frames"]["sum_of_pixels"]
    return torch.from_numpy(frames.astype(np.uint8))


def test_it_computes_what_upstream_does(expected, file, demo_root):
    video = min(demo_root.rglob("video.hevc"))
    arguments = ["--config=planning:small", f"--config.init_from={file}"]
    model, found = recipes.started_task(arguments, Request("predict", data=video)).model, {}
    layers = {"stem": model.backbone.bn1, "backbone": model.backbone.bn2, "neck": model.neck}
    layers |= {f"block_{n}": b for n, b in enumerate(b for stage in model.backbone.blocks for b in stage)}
    for name, layer in (layers | {"raw": model.output}).items():
        recipes.record_calls(layer, found, name)
    frames = frames_of(expected)
    hidden = torch.zeros(len(frames), *model.state_shape)
    for step, stored in enumerate(expected["steps"]):
        logits, trajectories, hidden = model(frames[:, step : step + 2], hidden)
        found |= {"raw": found["raw"][:, 0], "logits": logits[:, 0], "trajectories": trajectories[:, 0]}
        found |= {"input": frame_pairs(frames[:, step : step + 2]), "state": hidden.transpose(0, 1)}
        for name, values in stored.items():
            kind = "maps_and_neck" if name in (*layers, "input") else "raw_state_logits_and_trajectories"
            recipes.assert_sampled(found[name], values, expected["tolerance"][kind], name)


def test_it_predicts_without_a_run_or_training_data(expected, file, demo_root, tmp_path):
    video = shutil.copy(min(demo_root.rglob("video.hevc")), tmp_path / "drive.hevc")
    settings = {"init_from": file, "predict.video": False, "predict.pictures": 0, "data.num_workers": 0}
    command = ["--mode=predict", "--config=planning:full", f"--data={video}", "--output=out"]
    assert cli.run([*command, *flags(settings)]) == 0
    [record] = json.loads((tmp_path / "out" / "predictions.json").read_text())
    shape = expected["settings"]["modes"], expected["settings"]["points"], 3
    assert np.shape(record["frames"][0]["trajectories"]) == shape


def test_it_trains_and_its_padding_stays_with_the_weights(weights, file):
    narrow = {"2.weight": np.s_[:8], "2.bias": np.s_[:8], "4.weight": np.s_[:, :8]}
    narrow = {f"net.plan_head_tip.{name}": part for name, part in narrow.items()}
    torch.save(weights | {key: weights[key][part].clone() for key, part in narrow.items()}, file)
    settings = {"data.demo_size": 2, "data.demo_seconds": 10.6, "data.batch_size": 1, "data.clip_frames": 2}
    settings |= {"data.window_frames": 1, "log.pictures": 0, "log.tensorboard": False}
    needed = {"model.static_padding": True, "model.hidden_dim": 512, "model.head_dim": 8, "data.anchors": 33}
    recipes.assert_settings_stay(file, ["--config=planning", *flags(settings)], needed)


def test_other_numbers_of_modes_and_points_must_be_named(weights, file, demo_root, capsys):
    last = {key: weight[: 2 * (3 * 5 + 1)] for key, weight in weights.items() if "plan_head_tip.4" in key}
    torch.save(weights | last, file)
    arguments = ["--config=planning:full", f"--config.init_from={file}"]
    assert cli.run(arguments) == 2
    assert "has 32 outputs" in capsys.readouterr().err
    arguments += flags({"model.modes": 2, "data.anchors": 5})
    task = recipes.started_task(arguments, Request("predict", data=min(demo_root.rglob("video.hevc"))))
    assert torch.equal(task.model.output.bias, last["net.plan_head_tip.4.bias"])
