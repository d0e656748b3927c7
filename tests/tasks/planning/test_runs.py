"""The task on the real loop."""

import copy
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline import cli
from pipeline.configs.planning import get_config
from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.data.video import probe_video, read_frames, write_video
from pipeline.run.modes.check import check
from pipeline.run.modes.evaluate import evaluate
from pipeline.run.modes.predict import predict
from pipeline.tasks.planning import build_task, demo, frames
from tests.helpers import assert_close, assert_same
from tests.runs import last_tensors, rows, run_ranks
from tests.tasks.planning.harness import (
    FIRST,
    FRAMES,
    LABELLED,
    as_nuscenes,
    edit_poses,
    load,
    tiny_config,
    train_traced,
)

TEST = "Chunk_1/demo_001/0"
ADDITIONS = {
    "data__mirror": True,
    "data__color_jitter": 0.4,
    "data__cutout": 0.5,
    "model__control_points": 3,
    "model__mirror_average": True,
}


def read(path):
    return json.loads(path.read_text())


def short_config(root, steps=7, **changes):
    """With what `small` adds to the reference, which the shared tests of the demo do not reach."""
    changes = ADDITIONS | changes
    return tiny_config(root, train__steps=steps, train__log_every=1, optim__schedule="constant", **changes)


@pytest.fixture(scope="module")
def run(demo_root, tmp_path_factory):
    """A short run's config, folder and results. Its training data is gone."""
    folder = tmp_path_factory.mktemp("run")
    root = shutil.copytree(demo_root, folder / "data")
    config = short_config(root, model__dropout=0.3, data__cache_dir=str(folder / "cache"))
    results = pipeline.train(config, folder / "run")
    shutil.rmtree(root)
    return config, folder / "run", results


def test_resuming_in_the_middle_of_a_clip_is_exact(run, demo_root, tmp_path):
    for steps in (4, 7):  # A clip takes three steps.
        pipeline.train(short_config(demo_root, steps, model__dropout=0.3, monitor__metric="none"), tmp_path)
    resumed = last_tensors(tmp_path)
    [carry] = [tensor for name, tensor in resumed.items() if name.startswith("carry")]
    assert carry.abs().min() > 0
    assert_same(resumed, last_tensors(run[1]))
    assert rows(tmp_path, "train") == rows(run[1], "train")


def test_all_metrics_stand_beside_the_baselines(run):
    _, workdir, results = run
    baselines = read(workdir / "report.json")["baselines"]["test"]
    assert len(results["test"]) == 35
    assert results["test"]["AP_50_1000_1"] is None
    assert (
        baselines["constant velocity"].keys() == baselines["mean trajectory"].keys() == results["test"].keys()
    )
    assert baselines["constant velocity"]["ade"] < 0.3
    assert read(workdir / "records/test.jsonl")["ade"] == pytest.approx(results["test"]["ade"])


def test_two_processes_score_exactly_as_one(run, root, tmp_path):
    demo.write_drive(root / "Chunk_1/a_seventh_and_shorter/0", 9, 12, 5)
    command = [
        "--mode=eval",
        f"--workdir={run[1]}",
        f"--data={root}",
        "--split=all",
        "--config.data.eval_batch_size=1",
    ]
    run_ranks(tmp_path, 2, cli.run, [*command, f"--output={tmp_path / 'two'}"])
    assert cli.run([*command, f"--output={tmp_path / 'one'}"]) == 0
    for name in ("results.json", "report.json", "records/all.jsonl"):
        assert (tmp_path / "two" / name).read_text() == (tmp_path / "one" / name).read_text()


def test_frame_statistics_are_shared_by_processes_in_one_graph(demo_root, tmp_path):
    config = short_config(demo_root, 2, model__batchnorm="frame", optim__name="sgd", data__val="none")
    config.monitor.metric = "none"
    run_ranks(tmp_path, 2, train_traced, config, tmp_path / "two")
    pipeline.train(config, tmp_path / "one")
    assert "Compiled in" in (tmp_path / "two/log.txt").read_text()
    assert_close(last_tensors(tmp_path / "two"), last_tensors(tmp_path / "one"), atol=1e-4)


def test_predicting_a_segment_gives_what_was_scored_and_a_video(run, root, tmp_path):
    config, workdir, results = run
    labels = load(root).splits["test"][0].targets().labels
    shutil.rmtree(root / TEST / "global_pose")
    [record] = read(predict(config, workdir, root / TEST, output=tmp_path))
    assert [frame["frame"] for frame in record["frames"]] == list(range(1, FRAMES))
    assert record["seconds"] == pytest.approx([0, 0.8 / 3, 1.6 / 3, 0.8], abs=1e-4)
    best = np.array([frame["trajectories"][np.argmax(frame["probabilities"])] for frame in record["frames"]])
    ade = np.linalg.norm(best[:LABELLED] - labels, axis=-1).mean()
    assert ade == pytest.approx(results["test"]["ade"], abs=1e-3)
    info = probe_video(tmp_path / "files/video.mp4")
    assert (info.width, info.height, info.frames, info.rate) == (960, 480, FRAMES - 1, 5)


def test_predicting_an_ordinary_video_at_another_rate_and_size(run, demo_root, tmp_path):
    config, workdir, _ = run
    config = copy.deepcopy(config)
    config.predict.update(video=False, pictures=0)
    images = [image for _, image in read_frames(demo_root / TEST / "video.hevc")]
    (tmp_path / "in").mkdir()
    shutil.copy(demo_root / TEST / "video.hevc", tmp_path / "in/a.hevc")
    tripled = [image.resize((320, 240)) for image in images for _ in range(3)]
    write_video(tmp_path / "in/b [é].MP4", tripled, 15)
    raw, other = read(predict(config, workdir, tmp_path / "in", output=tmp_path))
    assert [frame["frame"] for frame in other["frames"]] == list(range(3, 3 * FRAMES, 3))
    assert (raw["id"], other["id"]) == ("a.hevc", "b [é].MP4")
    task = build_task(config, Request("predict", read(workdir / "assets.json"), tmp_path / "in"))
    first, second = (task.splits["predict"][index].frames.read(0, FRAMES).float() for index in (0, 1))
    assert (first - second).abs().mean() < 5 < (first[1:] - second[:-1]).abs().mean()
    assert not (tmp_path / "files").exists()


def test_videos_that_cannot_be_predicted_are_named(run, demo_root, tmp_path, monkeypatch):
    config, workdir, _ = run
    with pytest.raises(InputError, match="holds no video"):
        predict(config, workdir, tmp_path)
    write_video(tmp_path / "still.mp4", [Image.new("RGB", (64, 48))], 5)
    with pytest.raises(InputError, match=r"still\.mp4 is too short"):
        predict(config, workdir, tmp_path)
    monkeypatch.setattr(frames, "MAX_FRAMES", 10)
    with pytest.raises(InputError, match="more than 10 frames, the limit"):
        predict(config, workdir, demo_root / TEST)


def test_bad_segments_stop_the_command_before_it_writes(root, tmp_path, capfd):
    video = root / FIRST / "video.hevc"
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    (root / "Chunk_1/demo_003/0/global_pose/frame_positions").unlink()
    edit_poses(root / "Chunk_1/demo_004/0", "orientations", lambda array: array * np.nan)
    assert cli.run(["--config=planning", f"--config.data.root={root}", f"--workdir={tmp_path / 'run'}"]) != 0
    message = "".join(capfd.readouterr())
    for part in ("3 segment(s)", "cut short", "frame_positions is missing", "row 0: it is NaN"):
        assert part in message
    assert "Traceback" not in message
    assert not (tmp_path / "run").exists()


def test_check_draws_the_label_on_the_lane(demo_root, tmp_path):
    check(tiny_config(demo_root), tmp_path)
    with Image.open(tmp_path / "pictures/labels_val_0.png") as picture:
        pixels = np.asarray(picture)
    assert (pixels[440:, 280:360] == 255).all(-1).any(1).all()
    assert (pixels[200:450, 780:820] == 255).all(-1).any(1).all()


def test_nuscenes_trains_scores_and_predicts(demo_root, tmp_path):
    root = as_nuscenes(demo_root, tmp_path / "scenes")
    config = short_config(root, 3, data__frame_rate=None, model__modes=1, predict__video=False)
    results = pipeline.train(config, tmp_path / "run")
    assert evaluate(config, tmp_path / "run", data=root / "p3_val.json", split="all")["all"] == results["val"]
    [record] = read(predict(config, tmp_path / "run", root / "p3_val.json"))
    assert (record["seconds"], len(record["frames"])) == ([0.5, 1.0, 1.5], LABELLED)
    [record] = read(predict(config, tmp_path / "run", demo_root / TEST / "video.hevc"))
    assert record["frames"][0]["probabilities"] == [1.0]


@pytest.mark.slow
def test_minutes_at_20_hz_go_through_with_the_published_clips(tmp_path):
    config, full = get_config(), get_config("full").data
    config.data.update(
        {key: full[key] for key in ("horizon_seconds", "anchors", "anchor_power")} | {"batch_size": 6}
    )
    config.data.update(clip_frames=full.clip_frames, window_frames=full.window_frames, num_workers=1)
    config.data.update(demo_size=4, demo_seconds=60.0, frame_rate=20.0)
    config.train.steps, config.predict.video = 20, False
    results = pipeline.train(config, tmp_path / "run")
    assert [(row["epoch"], row["skipped_steps"]) for row in rows(tmp_path / "run", "train")] == [(1.5, 0)]
    assert None not in results["test"].values()
    assert read(tmp_path / "run/records/test.jsonl")["frames"] == 999
    [record] = read(predict(config, tmp_path / "run", demo.write_demo(config, tmp_path / "drives")))
    assert np.shape([frame["trajectories"] for frame in record["frames"]]) == (1199, 2, 33, 3)


@pytest.mark.slow
def test_full_takes_a_step(demo_root, tmp_path):
    config = tiny_config(demo_root, "full", train__steps=1, model__backbone_weights="random")
    config.data.update(horizon_seconds=2.0, batch_size=2, window_frames=4)
    assert pipeline.train(config, tmp_path)["val"]["ade"] > 0
    [row] = rows(tmp_path, "train")
    assert (row["grad_norm"] > 0, row["skipped_steps"]) == (True, 0)


@pytest.mark.slow
@pytest.mark.realdata
@pytest.mark.parametrize(
    ("layout", "split", "steps"), [("comma", "split.txt", 750), ("nuscenes", "p3_train.json", 300)]
)
def test_small_fits_the_kitti_clip(shared, tmp_path, layout, split, steps):
    root = shared / f"data/planning/kitti_{layout}_layout"
    config = tiny_config(root, "small", data__train=split, data__val=split, train__steps=steps)
    assert pipeline.train(config, tmp_path)["val"]["ade"] < 1


@pytest.mark.slow
@pytest.mark.realdata
def test_small_follows_an_unseen_stretch_of_road(shared, tmp_path):
    config = tiny_config(shared / "data/planning/udacity", "small", data__horizon_seconds=4.0)
    config.data.camera.update(
        focal_length=1076.0, center_x=164.0, center_y=100.0, height=1.3, view_height=2.3
    )
    assert pipeline.train(config, tmp_path)["val"]["lateral_error"] <= 0.62
