import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as transforms

from pipeline.tasks.planning import inference
from pipeline.tasks.planning.augmentation import Augmentation, Cutout, draw_colours
from pipeline.tasks.planning.camera import FLIP_SIDEWAYS, Camera, View
from pipeline.tasks.planning.frames import Decoder, Frames
from pipeline.tasks.planning.loss import take_mode
from pipeline.tasks.planning.nuscenes import Scene
from tests.helpers import assert_close, assert_same
from tests.tasks.planning.harness import build

SIZE = 640, 360


def spot_on_the_road(camera, label):
    column, row, depth = camera.projection(SIZE) @ (*label * FLIP_SIDEWAYS, 1)
    rows, columns = np.indices(SIZE[::-1])
    distances = np.hypot(columns - column / depth, rows - row / depth)
    return Image.fromarray((255 * np.exp(-((distances / 5) ** 2))).astype(np.uint8)).convert("RGB")


def centre_of(pixels):
    weights = np.asarray(pixels, float).sum(-1)
    return [(place * weights).sum() / weights.sum() for place in np.indices(weights.shape)]


def axis_of(camera, view, folder):
    Image.new("RGB", SIZE).save(folder / "frame.png")
    return Decoder(view, str(folder), 0).mirror_axis(
        Scene("scene", (folder / "frame.png",), None, camera, None)
    )


def some_clips(task):
    """The frames and labels of each, with its windows joined."""
    for seed in range(12):
        torch.manual_seed(seed)
        clips = task.collate_fn([task.splits["train"][0]])
        windows = [task.recurrence.window_fn(clips, index) for index in range(task.recurrence.windows)]
        yield [torch.cat([window[key][0] for window in windows]) for key in ("frames", "labels")]


@pytest.mark.parametrize("warped", [True, False])
@pytest.mark.parametrize("mount", [{"center_x": 280.0}, {"center_x": 350.0, "yaw": -3.0, "pitch": 2.0}])
def test_a_mirrored_frame_shows_the_mirrored_label(tmp_path, warped, mount):
    camera, label = Camera(focal_length=500.0, **mount), np.array([12.0, 1.5, 0.0])
    view = View((256, 128), camera if warped else None)
    mirror = Augmentation(axis_of(camera, view, tmp_path))
    pixels, mirrored = mirror(torch.tensor(view(spot_on_the_road(camera, label))), torch.tensor(label))
    assert mirrored.tolist() == [12.0, -1.5, 0.0]
    expected = view(spot_on_the_road(camera, mirrored.numpy()))
    assert centre_of(pixels.numpy()) == pytest.approx(centre_of(expected), abs=1)


def test_a_camera_that_does_not_see_ahead_is_not_mirrored(tmp_path, caplog):
    assert axis_of(Camera(yaw=45.0), View((32, 16), None), tmp_path) is None
    assert "scene is never mirrored" in caplog.text


def test_a_clip_is_mirrored_whole_with_its_labels_or_not_at_all(demo_root):
    mirrored = []
    for (frames, labels), (plain, plain_labels) in zip(
        some_clips(build(demo_root, data__mirror=True)), some_clips(build(demo_root)), strict=True
    ):
        mirrored.append(not torch.equal(frames, plain))
        if mirrored[-1]:
            plain, plain_labels = plain.flip(2), plain_labels * torch.tensor([1, -1, 1])
        assert_same([frames, labels], [plain, plain_labels])
    assert set(mirrored) == {True, False}


def test_a_clip_has_one_change_of_colours_and_keeps_its_labels(demo_root):
    means = set()
    for (frames, labels), (plain, plain_labels) in zip(
        some_clips(build(demo_root, data__color_jitter=0.4)), some_clips(build(demo_root)), strict=True
    ):
        assert torch.equal(labels, plain_labels)
        pairs = torch.cat([plain, frames], dim=-1).flatten(0, 2).long() @ 256 ** torch.arange(6)
        assert len(pairs.unique()) == len((pairs % 256**3).unique())  # Each colour has one result.
        means.add(round((frames.float() - plain).mean().item()))
    assert min(means) < -10 < 10 < max(means)


def test_colours_change_as_torchvision_changes_them():
    torch.manual_seed(0)
    colours = draw_colours(0.4)
    torch.manual_seed(0)
    saturation, contrast, brightness, *channels = (0.4 * (2 * torch.rand(6) - 1)).tolist()
    half = torch.randint(90, 166, (1, 4, 8, 3), dtype=torch.uint8)
    frames = torch.cat([half, 255 - half], dim=1)  # Their mean is mid-grey.
    expected = transforms.adjust_saturation(frames.permute(0, 3, 1, 2) / 255, 1 + saturation)
    expected = transforms.adjust_brightness(
        transforms.adjust_contrast(expected, 1 + contrast), 1 + brightness
    )
    expected = 255 * expected.permute(0, 2, 3, 1) * (1 + torch.tensor(channels) / 4)
    assert (Augmentation(colours=colours)(frames, torch.zeros(3))[0] - expected).abs().max() < 0.6


def test_validation_is_never_augmented(demo_root):
    tasks = build(demo_root), build(demo_root, data__mirror=True, data__color_jitter=0.4, data__cutout=0.5)
    plain, augmented = (
        task.eval_fn(task.model.eval(), task.collate_fn([task.splits["val"][0]])) for task in tasks
    )
    assert_same(augmented, plain)


def test_a_cutout_stays_in_place_through_a_clip(demo_root):
    places = set()
    for (frames, _), (plain, _) in zip(
        some_clips(build(demo_root, data__cutout=0.5)), some_clips(build(demo_root)), strict=True
    ):
        hidden = (frames != plain).any(-1).any(0)
        assert 4 * 8 <= hidden.sum() <= 8 * 16
        assert len(frames[:, hidden].unique()) == 1
        places.add(tuple(hidden.nonzero()[0].tolist()))
    assert len(places) > 6


def test_a_cutout_is_cropped_at_the_edge():
    covered = Cutout(size=0.5, row=0.0, column=0.5, grey=1.0).cover(
        torch.zeros(1, 4, 8, 3, dtype=torch.uint8)
    )
    assert covered[0, ..., 0].nonzero().tolist() == [[0, 2], [0, 3], [0, 4], [0, 5]]


def test_the_averaged_plan_of_a_mirrored_video_is_the_mirrored_plan(demo_root, tmp_path):
    def most_probable(task, clip):
        [plan] = task.eval_fn(task.model.eval(), task.collate_fn([clip]))
        return take_mode(plan["trajectories"], plan["logits"].argmax(1))

    for average in (True, False):
        task = build(demo_root, model__mirror_average=average)
        clip = task.splits["val"][0]
        frames = Frames(clip.frames.read(0, len(clip.frames)).flip(2).numpy(), tmp_path)
        mirrored = most_probable(task, dataclasses.replace(clip, frames=frames)) * torch.tensor([1, -1, 1])
        assert torch.allclose(mirrored, most_probable(task, clip), atol=1e-5) == average


def plan(probabilities, ends):
    paths = torch.tensor([[forward, right, 0.0] for forward, right in ends])
    return {"logits": torch.tensor([probabilities]).log(), "trajectories": paths[None, :, None]}


def averaged(first, second):
    result = inference.average_plans(first, second)
    return result | {"logits": result["logits"].log_softmax(1)}


def test_averaging_keeps_a_left_and_a_right_turn_apart():
    first = plan([0.1, 0.6, 0.3], [(10, 0), (10, 6), (10, -6)])
    second = plan([0.1, 0.2, 0.7], [(10, 1), (10, 8), (10, -4)])
    shuffled = {name: values[:, [2, 0, 1]] for name, values in second.items()}
    for other in (second, shuffled):
        assert_close(averaged(first, other), plan([0.1, 0.4, 0.5], [(10, 0.5), (10, 6.5), (10, -4.6)]))


def test_wild_improbable_modes_do_not_move_the_averaged_path():
    # The path on which both agree is the leftmost in one plan, and the middle one in the other.
    first = plan([0.98, 0.01, 0.01], [(48, -2), (30, 1), (13, 13)])
    second = plan([0.01, 0.98, 0.01], [(31, 3), (48, -1), (18, -11)])
    result = averaged(first, second)
    assert result["logits"][0, 0].exp() == pytest.approx(0.98)
    assert result["trajectories"][0, 0, 0].tolist() == pytest.approx([48, -1.5, 0])


def test_averaging_a_diverged_plan_gives_nan():
    good = plan([0.5, 0.5], [(10, 0), (10, 6)])
    assert averaged(good, plan([torch.nan] * 2, [(torch.nan, 0)] * 2))["trajectories"].isnan().all()
