"""Against the outputs of the original code, in expected/planning.json."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import ImageOps

from pipeline.core.task import Request
from pipeline.data.images import read_image
from pipeline.data.records import Tally
from pipeline.data.video import VideoInfo
from pipeline.tasks.planning import comma, inference, metrics
from pipeline.tasks.planning.camera import Camera, View, homography
from pipeline.tasks.planning.examples import Clip
from pipeline.tasks.planning.labels import Timing, anchor_times
from pipeline.tasks.planning.loss import frame_losses
from pipeline.tasks.planning.model import Planner, decode, frame_pairs
from tests.tasks.planning.harness import build, tiny_config

pytestmark = pytest.mark.reference
FULL = tiny_config("", "full")
VIEW = View((FULL.model.image_width, FULL.model.image_height), Camera(**FULL.data.camera))


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "expected/planning.json").read_text())


@pytest.fixture(scope="module")
def tolerance(expected):
    return expected["about"]["suggested_tolerance"]


@pytest.fixture(scope="module")
def example(shared, expected):
    """comma2k19's example segment, which comes without its video."""
    case, data = expected["labels_comma2k19"], FULL.data
    folder = shared / "data/planning" / case["segment"]
    timing = Timing(
        comma.usual_rate([folder]), anchor_times(data.horizon_seconds, data.anchors, data.anchor_power)
    )
    poses, tally = comma.read_poses(folder), Tally()
    info = VideoInfo(1164, 874, len(poses.positions), None, False)
    length = comma.labelled_length(folder / "video.hevc", info, poses, timing, tally)
    return comma.Drive("example", folder / "video.hevc", timing, Camera(), length, info.frames)


def assert_loss(logits, trajectories, labels, loss, rel):
    cls, reg, matched = frame_losses(logits, trajectories, labels)
    total = cls.mean() + loss["alpha"] * reg.mean()
    assert matched.tolist() == loss.get("matched_mode", [0] * len(labels))
    assert reg.mean(0).tolist() == pytest.approx(loss["reg_loss_xyz"], rel=rel)
    assert (cls.mean().item(), total.item()) == pytest.approx((loss["cls_loss"], loss["total"]), rel=rel)
    return total


def assert_metrics(logits, trajectories, labels, case, rel, ap_abs=0):
    totals = metrics.frame_totals(logits, trajectories, labels, case["loss"]["alpha"])
    scores = metrics.summarize_fn({"sums": totals, "usage": np.ones((1, 2)), "records": []}).metrics
    assert {f"val/{name}" for name in scores.keys() - {*metrics.HEADLINE, "mtp_loss"}} == case[
        "metrics"
    ].keys()
    assert scores["mtp_loss"] == pytest.approx(case["loss"]["total"], rel=rel)
    for key, value in case["metrics"].items():
        name, mean = (
            key.removeprefix("val/"),
            math.nan if value["frame_mean"] is None else value["frame_mean"],
        )
        assert totals[name][1] == value["frames"], key
        slack = ap_abs if name.startswith("AP") else 1e-7
        assert scores[name] == pytest.approx(mean, rel=rel, abs=slack, nan_ok=True), key


def test_labels_from_real_comma2k19_poses(expected, tolerance, example):
    case, labels, atol = expected["labels_comma2k19"], example.targets().labels, tolerance["labels_abs_m"]
    assert example.timing.anchors == pytest.approx(expected["time_anchors_s"], abs=1e-7)
    assert example.timing.horizon == case["horizon_frames"]
    assert [1, len(labels)] == case["validation_frames"]
    for frame in case["frames"]:
        np.testing.assert_allclose(labels[frame["frame"] - 1], frame["label"], atol=atol, rtol=0)
    mean = labels.mean(0, dtype=float)
    np.testing.assert_allclose(mean, case["mean_over_validation_frames"], atol=atol, rtol=0)


def test_labels_and_inputs_from_the_kitti_video(shared, expected, tolerance):
    case, size = (
        expected["labels_kitti"],
        dict(zip(("model__image_width", "model__image_height"), VIEW.size, strict=True)),
    )
    timing = {
        f"data__{key}": FULL.data[key] for key in ("frame_rate", "horizon_seconds", "anchors", "anchor_power")
    }
    request = Request("eval", split="all")
    task = build(shared / "data/planning" / case["segment"], request, **size, **timing)
    clip = task.splits["all"][0]
    assert [clip.numbers[0], clip.numbers[-1]] == case["validation_frames"]
    for frame in case["frames"]:
        place = clip.numbers.index(frame["frame"])
        np.testing.assert_allclose(
            clip.targets.labels[place], frame["label"], atol=tolerance["labels_abs_m"], rtol=0
        )
        means = frame_pairs(clip.frames.read(place, place + 2)[None])[0].mean((1, 2))
        assert means.tolist() == pytest.approx(
            frame["input_channel_mean"], abs=tolerance["kitti_channel_mean_abs"]
        )


def test_the_warp(expected):
    own, other = expected["warp"]["comma2k19"], expected["warp"]["generated_camera"]
    matrix = homography(Camera().intrinsics((1164, 874)), Camera().extrinsic(), FULL.data.camera.view_height)
    np.testing.assert_allclose(matrix, own["matrix"], atol=1e-6)
    crop = np.array([own["equals_crop"]["columns"], own["equals_crop"]["rows"]]).T
    np.testing.assert_array_equal(VIEW.corners((1164, 874))[[0, 2]].round(), crop)
    matrix = homography(
        np.array(other["intrinsics"]), np.array(other["extrinsic"]), other["virtual_height_m"]
    )
    np.testing.assert_allclose(matrix, other["matrix"], rtol=1e-4, atol=1e-7)


def test_the_input_from_a_real_frame(expected, tolerance, example):
    case, atol = expected["preview_input"], tolerance["preview_input_abs"]
    image = read_image(example.video.with_name("preview.png"))
    pair = frame_pairs(torch.from_numpy(np.stack([VIEW(image), VIEW(ImageOps.mirror(image))]))[None])[0]
    assert list(pair.shape) == case["shape"]
    assert pair.mean((1, 2)).tolist() == pytest.approx(case["channel_mean"], abs=atol)
    assert pair.std((1, 2), correction=0).tolist() == pytest.approx(case["channel_std_population"], abs=atol)
    for sample in case["samples"]:
        assert pair[sample["channel"], sample["row"], sample["column"]] == pytest.approx(
            sample["value"], abs=atol
        )


def test_the_full_network_has_the_published_sizes(expected):
    case, model = expected["network"], Planner(FULL.model, FULL.data.anchors, load_weights=False).eval()
    parts = {
        "backbone_without_classifier": [model.backbone],
        "neck": [model.neck],
        "gru": [model.gru],
        "head": [model.head, model.output],
        "total_used": [model],
    }
    for name, modules in parts.items():
        assert sum(p.numel() for module in modules for p in module.parameters()) == case["parameters"][name]
    frames = torch.zeros(1, 2, *VIEW.size[::-1], 3, dtype=torch.uint8)
    with torch.no_grad():
        assert list(model.feature_maps(frame_pairs(frames)).shape[1:]) == case["backbone_output"]
        _, trajectories, hidden = model(frames, torch.zeros(1, *model.state_shape))
    assert trajectories.shape[2:4] == (case["modes"], case["points"])
    assert list(hidden.shape[1:]) == case["hidden_shape"][::2]


def test_the_head_and_its_gradient(expected, tolerance):
    case, rel = expected["head_decode"], tolerance["loss_and_metrics_rel"]
    raw = torch.tensor(case["raw"], requires_grad=True)
    logits, trajectories = decode(raw, case["modes"])
    assert_loss(logits, trajectories, torch.tensor(case["labels"]), case["loss"], rel).backward()
    for actual, key in ((logits, "logits"), (trajectories, "trajectories"), (raw.grad, "grad_total_wrt_raw")):
        torch.testing.assert_close(actual, torch.tensor(case[key]), rtol=rel, atol=1e-6)


def test_losses_and_metrics(expected, tolerance):
    assert expected["cases"]
    for case in expected["cases"]:
        tensors = [
            torch.tensor(case[key], dtype=torch.float32) for key in ("logits", "trajectories", "labels")
        ]
        assert_loss(*tensors, case["loss"], tolerance["loss_and_metrics_rel"])
        assert_metrics(*tensors, case, tolerance["loss_and_metrics_rel"])


@pytest.mark.parametrize("clock", ["nominal_time", "label_time"])
def test_the_constant_velocity_baseline(expected, tolerance, example, clock):
    case, timing, targets = expected["constant_velocity"][clock], example.timing, example.targets()
    seconds = np.array(timing.anchors) if clock == "nominal_time" else timing.offsets() / timing.frame_rate
    clip = Clip(example, None, range(1, example.length + 1), targets)
    [plan] = inference.constant_velocity_baseline(None, {"clips": [clip]}, seconds=seconds)
    tensors = plan["logits"], plan["trajectories"], torch.from_numpy(targets.labels)
    assert_loss(*tensors, case["loss"], tolerance["loss_and_metrics_rel"])
    assert_metrics(*tensors, case, tolerance["loss_and_metrics_rel"], tolerance["constant_velocity_AP_abs"])
