import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.data.records import Tally
from pipeline.data.video import read_frames, write_video
from pipeline.tasks.planning import comma, demo, nuscenes
from pipeline.tasks.planning.camera import Camera
from tests.tasks.planning.harness import (
    FIRST,
    FRAMES,
    LABELLED,
    as_nuscenes,
    build,
    edit_poses,
    ids,
    load,
    noted,
)


def shorten_video(segment, frames):
    images = [image for _, image in read_frames(segment / "video.hevc")]
    write_video(segment / "video.hevc", images[:frames], 5)


def without_lists(root):
    for path in root.glob("*.txt"):
        path.unlink()
    return root


def with_row(array, value):
    array[7] = value
    return array


def test_the_lists_give_the_splits(demo_root):
    data = load(demo_root)
    assert {name: len(segments) for name, segments in data.splits.items()} == {
        "train": 4,
        "val": 1,
        "test": 1,
    }
    labels = np.concatenate([segment.targets().labels for segment in data.splits["train"]])
    assert labels.shape == (4 * LABELLED, 4, 3)
    np.testing.assert_allclose(data.mean, labels.mean(0), atol=1e-5)


def test_a_folder_as_people_keep_it_reads_the_same(root, demo_root):
    (root / "Chunk_1/demo_002").rename(root / "Chunk_1/demo|002")
    (root / "Chunk_1/demo_003/0/video.hevc").rename(root / "Chunk_1/demo_003/0/VIDEO.HEVC")
    positions = root / "Chunk_1/demo_004/0/global_pose/frame_positions"
    positions.rename(positions.with_suffix(".npy"))
    for name in ("._train.txt", "Chunk_1/.DS_Store", "Chunk_1/demo_005/0/._video.hevc"):
        (root / name).write_bytes(b"\0\5")
    (root / "Chunk_1/loop").symlink_to(root)
    lines = "Chunk_1/demo_002/0/\r\n\r\n./chunk_1/demo|003/0  \r\nChunk_1\\demo_004\\0\r\nChunk_1/demo_005/0"
    (root / "train.txt").unlink()
    (root / "comma2k19_train_non_overlap.TXT").write_text(lines, encoding="utf-16", newline="")
    data, clean = load(root), load(demo_root)
    assert (ids(data), data.digest) == (ids(clean), clean.digest)


def test_other_poses_are_other_data(root, demo_root):
    edit_poses(root / FIRST, "positions", lambda array: with_row(array, array[7] + 0.01))
    assert load(root).digest != load(demo_root).digest


def test_without_lists_whole_routes_are_held_out(root, tmp_path):
    for route in (without_lists(root) / "Chunk_1").iterdir():
        shutil.copytree(route / "0", root / "Chunk_2" / route.name / "1")
    data = load(root, data__val_fraction=0.34)
    train, val = ({segment.route for segment in data.splits[name]} for name in ("train", "val"))
    assert (len(train), len(val), len(data.splits["val"]), train & val) == (4, 2, 4, set())
    assert noted(data, "carved from train")
    request = Request("eval", data.assets(), shutil.copytree(root, tmp_path / "moved"), "val")
    assert ids(load("", request, data__val_fraction=0.34)) == {"val": ids(data)["val"]}


def test_a_route_in_two_splits_is_reported(demo_root):
    assert noted(load(demo_root, data__train="train.txt", data__val="train.txt"), "also trained on: 4")


FAULTS = {
    "25 poses: the video is cut short": lambda s: (s / "video.hevc").write_bytes(
        (s / "video.hevc").read_bytes()[:6000]
    ),
    r"video\.hevc is missing, empty": lambda s: (s / "video.hevc").write_bytes(b""),
    "should hold one video.hevc": lambda s: (s / "video.hevc").unlink(),
    "frame_orientations is missing": lambda s: (s / "global_pose/frame_orientations").unlink(),
    "frame_positions is missing": lambda s: shutil.rmtree(s / "global_pose"),
    "frame_positions, row 7: it is NaN": lambda s: edit_poses(s, "positions", lambda a: with_row(a, np.nan)),
    "row 7: it is not a unit quaternion": lambda s: edit_poses(s, "orientations", lambda a: with_row(a, 0)),
    "row 6: it is over 100 m": lambda s: edit_poses(s, "positions", lambda a: with_row(a, 0)),
    "row 6: it is not earlier": lambda s: edit_poses(s, "times", lambda a: with_row(a, 0)),
    "has 20 rows, but frame_positions has 25": lambda s: edit_poses(s, "orientations", lambda a: a[:20]),
    "should hold 4 number": lambda s: edit_poses(s, "orientations", lambda a: a[:, :3]),
    "Save it as float64": lambda s: edit_poses(s, "positions", np.float32),
    "not a whole NumPy array": lambda s: edit_poses(s, "positions", lambda a: a.astype(object)),
    "has 10 frames a second, but the run has 5": lambda s: edit_poses(s, "times", lambda a: a / 2),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_segment_is_named_or_on_request_left_out(root, message):
    FAULTS[message](root / FIRST)
    with pytest.raises(InputError, match=message) as caught:
        load(root)
    assert FIRST in str(caught.value)
    assert "skip_bad_segments" in str(caught.value)
    data = load(root, data__skip_bad_segments=True)
    assert len(data.splits["train"]) == 3
    assert noted(data, "cannot be used, left out: 1")


def test_frames_that_do_not_decode_are_noticed(root, monkeypatch):
    task = build(root)
    monkeypatch.setattr(comma, "read_frames", lambda path: list(read_frames(path))[:-1])
    with pytest.raises(InputError, match="24 of its 25 frames decode"):
        task.splits["val"][0]


def test_short_segments_are_used_or_reported(root):
    shorten_video(root / FIRST, FRAMES - 1)
    for number, frames in ((3, 11), (4, 8), (5, 6)):
        demo.write_drive(root / f"Chunk_1/demo_00{number}/0", number, frames, 5)
    data = load(root)
    assert [segment.length for segment in data.splits["train"]] == [LABELLED, 5]
    for text in ("by 1 or 2: 1", "to fill it: 1", "than a window, left out: 1", "the horizon, left out: 1"):
        assert noted(data, text)


def test_the_rate_comes_from_the_times_and_the_baseline_from_the_velocities(root):
    assert load(root, data__frame_rate=None).timing.frame_rate == 5
    assert list(build(root).baselines) == ["mean trajectory", "constant velocity"]
    (root / "Chunk_1/demo_000/0/global_pose/frame_velocities").unlink()
    assert list(build(root).baselines) == ["mean trajectory"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__horizon_seconds": 10.0}, "no usable segment of 52 frames"),
        ({"data__horizon_seconds": 0.1}, "two frames or more"),
        ({"data__window_frames": 30, "data__clip_frames": 60}, r"Lower config\.data\.window_frames"),
        ({"data__format": "nuscenes"}, "holds no labelled drives"),
        ({"data__camera__center_x": 900.0}, "puts the road outside it"),
        ({"data__camera__height": 0.0}, r"config\.data\.camera\.height"),
        ({"data__anchors": 1}, r"config\.data\.anchors"),
        ({"model__batchnorm": "frames"}, "Did you mean frame"),
        ({"monitor__metric": "loss"}, "mtp_loss"),
    ],
)
def test_bad_settings_are_named(demo_root, changes, message):
    with pytest.raises(InputError, match=message):
        build(demo_root, **changes)


def test_a_wrong_line_in_a_list_is_named(root):
    (root / "val.txt").write_text("\nChunk_1/demo_000/1\n")
    with pytest.raises(InputError, match=r"val\.txt, line 2.*Did you mean Chunk_1/demo_000/0"):
        load(root)


@pytest.fixture(scope="module")
def scenes_root(demo_root, tmp_path_factory):
    return as_nuscenes(demo_root, tmp_path_factory.mktemp("scenes"))


def test_nuscenes_gives_the_same_labels_in_the_same_axes(scenes_root, demo_root):
    data = load(scenes_root, data__frame_rate=None)
    assert (data.format, data.timing.anchors, data.has_velocities) == ("nuscenes", (0.5, 1.0, 1.5), False)
    for scene, drive in zip(data.splits["train"], load(demo_root).splits["train"][:3], strict=True):
        np.testing.assert_array_equal(scene.targets().labels, drive.targets().labels[:, 1:])
    with pytest.raises(InputError, match="was trained on nuscenes"):
        load("", Request("eval", data.assets(), demo_root, "all"))


def read_changed(scenes_root, change, tally=None):
    path = scenes_root / "changed" / "scenes.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(change(json.loads((scenes_root / "p3_train.json").read_text()))))
    return nuscenes.read_scenes(path, scenes_root, Camera(), tally or Tally(), labelled=True)


def test_a_scene_ends_where_its_samples_stop_following_each_other(scenes_root):
    flat = read_changed(scenes_root, lambda scenes: [sample for scene in scenes for sample in scene])
    assert [scene.length for scene in flat] == [LABELLED] * 3
    tally = Tally()
    gapped = read_changed(scenes_root, lambda scenes: [scenes[0][:4] + scenes[0][5:], []], tally)
    assert [scene.length for scene in gapped] == [4, LABELLED - 5]
    assert len(tally.lines()) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"future_poses": [[0, float("nan"), 0]] * 3}, "finite number"),
        ({"future_poses": [[1, 2, 3]]}, "a list of 3 values"),
        ({"imgs": ["0_1.png", "gone.png"]}, "'gone.png' is not in"),
        ({"imgs": ["0_1.png", "../p3_val.json"]}, "should be a path under"),
    ],
)
def test_a_bad_sample_is_named(scenes_root, change, message):
    with pytest.raises(InputError, match=rf"scenes\.json, scene 0, sample 1: .*{message}"):
        read_changed(scenes_root, lambda scenes: [[scenes[0][0], scenes[0][1] | change]])


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=300) | st.just("0_1.png"),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=8,
)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["imgs", "future_poses", "camera_intrinsic", "sample", "scene"]), JSON)
def test_any_json_gives_scenes_or_a_clear_error(scenes_root, key, value):
    def change(scenes):
        sample = (
            value if key == "sample" else scenes[0][0] | {"camera_extrinsic": np.eye(4).tolist(), key: value}
        )
        return [scenes[1], value if key == "scene" else [sample]]

    try:
        outcome = all(np.isfinite(scene.labels).all() for scene in read_changed(scenes_root, change))
    except InputError as error:
        outcome = "scenes.json, scene 1" in str(error)
    assert outcome


@pytest.mark.realdata
def test_the_real_list_finds_a_folder_spelled_for_windows(shared):
    root = shared / "data/planning/comma2k19"
    segments = comma.find_segments(root)
    assert "|" in (root / "example_split.txt").read_text()
    assert comma.read_list(root / "example_split.txt", segments, Tally()) == list(segments)


@pytest.mark.realdata
def test_both_kitti_layouts_turn_right(shared):
    root, settings = shared / "data/planning", {"data__frame_rate": None, "data__horizon_seconds": 10.0}
    [drive] = load(root / "kitti_comma_layout", data__val="none", **settings).splits["train"]
    [scene] = load(root / "kitti_nuscenes_layout", **settings).splits["val"]
    assert (drive.length, scene.length) == (99, 19)
    assert min(drive.targets().labels[-1, -1, 1], scene.targets().labels[0, -1, 1]) > 20
    # Ten metres ahead, the road is below the horizon.
    pixel = scene.projection((1241, 376)) @ (10, 0, 0, 1)
    assert pixel[:2] / pixel[2] == pytest.approx((607, 185 + 719 * 1.22 / 10), abs=1)


def test_lists_may_lie_beside_the_folder_that_they_describe(root, demo_root):
    (root / "comma2k19").mkdir()
    (root / "Chunk_1").rename(root / "comma2k19/Chunk_1")
    for path in list(root.glob("*.txt")):
        path.rename(root / f"comma2k19_{path.stem}_non_overlap.txt")
    assert load(root).digest == load(root / "comma2k19").digest == load(demo_root).digest


def test_a_copy_of_a_drive_in_another_split_is_reported(root):
    shutil.copytree(root / FIRST, root / "Chunk_1/demo_000/0", dirs_exist_ok=True)
    assert noted(load(root), "Segments of val whose route or video is also trained on: 1")
