import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pipeline.data.video import read_frames, write_video
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.training import sampled_parts
from pipeline.tasks.planning import comma, frames
from pipeline.tasks.planning.camera import FLIP_SIDEWAYS, Camera, View
from pipeline.tasks.planning.examples import plan_windows
from tests.helpers import assert_same
from tests.tasks.planning.harness import FIRST, build, edit_poses, load, tiny_config


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 9), st.integers(1, 40), st.integers(0, 40))
def test_windows_fill_a_clip_and_the_state_runs_only_through_consecutive_frames(window, clip, spare):
    length = min(window, clip) + spare
    windows = plan_windows(length, clip, window)
    assert [w.stop - w.start for w in windows] == [
        min(window, clip - done) for done in range(0, clip, window)
    ]
    assert all(0 <= w.start < w.stop <= length for w in windows)
    assert windows[0].restarts
    assert all(w.restarts or w.start == before.stop for before, w in itertools.pairwise(windows))
    assert (sum(w.restarts for w in windows) == 1) == (length >= clip)


def test_every_frame_of_a_short_segment_is_trained_on():
    torch.manual_seed(0)
    assert {i for _ in range(20) for w in plan_windows(7, 12, 4) for i in range(w.start, w.stop)} == set(
        range(7)
    )


@pytest.mark.parametrize("clip_frames", [8, 30])
def test_a_window_pairs_each_label_with_its_frame_and_the_one_before(demo_root, clip_frames):
    task, view = build(demo_root, data__clip_frames=clip_frames), View((32, 16), Camera())
    clip = task.splits["train"][0]
    seen, labels = (
        [view(image) for _, image in read_frames(clip.segment.video)],
        clip.segment.targets().labels,
    )
    for index in range(task.recurrence.windows):
        window = task.recurrence.window_fn(task.collate_fn([clip]), index)
        first = next(i for i, label in enumerate(labels) if np.array_equal(label, window["labels"][0, 0]))
        np.testing.assert_array_equal(window["frames"][0], seen[first : first + window["frames"].shape[1]])


def test_the_cache_gives_the_same_frames_until_the_video_or_the_view_changes(root, monkeypatch):
    def pixels(**changes):
        clip = build(root, **changes).splits["val"][0]
        return clip.frames.read(0, len(clip.frames))

    decoded, video = [], root / "Chunk_1/demo_000/0/video.hevc"
    monkeypatch.setattr(comma, "read_frames", lambda path: decoded.append(path) or read_frames(path))
    miss, hit, uncached = pixels(), pixels(), pixels(data__cache_gb=0.0)
    assert len(decoded) == 2
    assert_same([hit, uncached], [miss, miss])
    assert not torch.equal(pixels(data__camera__yaw=3.0), miss)
    write_video(video, [image.rotate(180) for _, image in read_frames(video)], 5)
    assert not torch.equal(pixels(), miss)


def test_long_clips_cross_from_workers_as_files(demo_root, tmp_path, monkeypatch):
    def windows(workers):
        config = tiny_config(demo_root, data__num_workers=workers)
        batches = [part for [part] in sampled_parts(task, Feed.of(config), range(2))]
        return [task.recurrence.window_fn(batch, index) for batch in batches for index in range(3)]

    task = build(demo_root)
    in_memory = windows(0)
    monkeypatch.setattr(frames, "IN_MEMORY_BYTES", 2000)
    assert_same([windows(0), windows(1)], [in_memory, in_memory])
    stored = frames.Frames(np.ones((100, 16, 32, 3), np.uint8), tmp_path / "spool")
    message = pickle.dumps(stored)
    assert len(message) < 1000
    assert pickle.loads(message).read(99, 100).all()
    assert list((tmp_path / "spool").iterdir()) == []


@pytest.mark.parametrize("mount", [{}, {"height": 1.6}, {"pitch": 4.0}, {"pitch": -3.0, "yaw": 5.0}])
def test_any_mount_shows_a_spot_on_the_road_at_the_same_place(mount):
    camera, size = Camera(focal_length=1000.0, center_x=620.0, **mount), (1280, 720)
    # 12 m ahead and 1 m to the right, by plain trigonometry: a camera that looks up sees the road lower.
    yaw, pitch = np.radians([camera.yaw, camera.pitch])
    ahead, right = 12 * np.cos(yaw) + np.sin(yaw), np.cos(yaw) - 12 * np.sin(yaw)
    depth = ahead * np.cos(pitch) - camera.height * np.sin(pitch)
    x, y = 620 + 1000 * right / depth, 360 + 1000 * np.tan(np.arctan2(camera.height, ahead) + pitch)
    pixel = camera.projection(size) @ (*(12, 1, 0) * FLIP_SIDEWAYS, 1)
    assert pixel[:2] / pixel[2] == pytest.approx((x, y))
    image = Image.new("RGB", size)
    image.paste("white", (round(x) - 3, round(y) - 3, round(x) + 4, round(y) + 4))
    rows, columns = np.nonzero(View((512, 256), camera)(image)[..., 0] > 128)
    assert (columns.mean(), rows.mean()) == pytest.approx((256 + 910 / 12, 47.6 + 910 * 1.22 / 12), abs=1)


def test_labels_of_a_turned_camera_are_along_the_road(root, demo_root):
    def turn(quaternions):
        half = np.arctan2(quaternions[:, 3], quaternions[:, 0]) + np.radians(5) / 2
        return np.stack([np.cos(half), 0 * half, 0 * half, np.sin(half)], axis=1)

    edit_poses(root / FIRST, "orientations", turn)
    turned, level = (
        data.splits["train"][0].targets() for data in (load(root, data__camera__yaw=5.0), load(demo_root))
    )
    np.testing.assert_allclose(turned.labels, level.labels, atol=1e-4)
    np.testing.assert_allclose(turned.velocities, level.velocities, atol=1e-4)
