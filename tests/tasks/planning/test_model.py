import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import pipeline
from pipeline.core.errors import InputError
from pipeline.core.modes import tracing
from pipeline.tasks.planning import inference, metrics
from pipeline.tasks.planning.model import decode, normalize
from tests.helpers import assert_close, assert_same
from tests.tasks.planning.harness import build

CLIP, WINDOW = 8, 3


def clips_of(task, rows=2):
    return task.collate_fn([task.splits["train"][index] for index in range(rows)])


def windows_of(task, clips):
    return [task.recurrence.window_fn(clips, index) for index in range(task.recurrence.windows)]


def plain_training(model, frames, labels, weight):
    """The reference's loop, with torch's own layers: one frame a call, through a "bidirectional" GRU."""
    gru = nn.GRU(model.gru[0].input_size, model.gru[0].hidden_size, bidirectional=True)
    for cell, suffix in zip(model.gru, ("", "_reverse"), strict=True):
        for name, parameter in cell.named_parameters():
            setattr(gru, name + suffix, parameter)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
    rows, hidden, total, losses = (
        torch.arange(len(frames)),
        torch.zeros(2, len(frames), gru.hidden_size),
        0,
        [],
    )
    for step in range(CLIP):
        pair = torch.cat([normalize(frames[:, step + i]).permute(0, 3, 1, 2) for i in (0, 1)], dim=1)
        output, hidden = gru(model.neck(model.backbone(pair)[-1])[None], hidden)
        raw = model.output(model.head(F.elu(output[0])).relu())
        a, b, c = raw[:, model.modes :].reshape(len(raw), model.modes, -1, 3).unbind(-1)
        modes, label = torch.stack([a.exp(), b.sinh(), c], dim=-1), labels[:, step]
        matched = (1 - F.cosine_similarity(modes[:, :, -1], label[:, None, -1], dim=2)).argmin(1)
        loss = F.cross_entropy(raw[:, : model.modes], matched) + weight * F.smooth_l1_loss(
            modes[rows, matched], label
        )
        total = total + loss / WINDOW
        if (step + 1) % WINDOW == 0 or step + 1 == CLIP:
            optimizer.zero_grad()
            total.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(total.item())
            hidden, total = hidden.detach(), 0
    return losses


@pytest.mark.parametrize("route", ["eager", "traced"])
@pytest.mark.parametrize("batchnorm", ["frame", "window"])
def test_windows_match_a_plain_frame_by_frame_loop(demo_root, batchnorm, route):
    task, plain = build(demo_root, model__batchnorm=batchnorm), build(demo_root).model
    for layer in plain.backbone.modules():
        layer.momentum = 0.01
    freeze = ()
    if batchnorm == "window":  # A window's statistics are not a frame's, so both sides use the running ones.
        freeze = [name for name, layer in plain.named_modules() if isinstance(layer, nn.BatchNorm2d)]
        for name in freeze:
            plain.get_submodule(name).eval().requires_grad_(False)
    optimizer = pipeline.optim.sgd(0.05, momentum=0.9, weight_decay=0.01, clip_norm=1.0)
    state, clips = pipeline.init_state(task, optimizer, batch_size=2, freeze=freeze), clips_of(task)
    step, losses = pipeline.jit(pipeline.train_step, compile=route == "traced", backend="fx"), []
    windows = windows_of(task, clips)
    for window in windows:
        state, logged = step(state, window)
        losses.append(logged["loss"].item())

    assert [window["labels"].shape[1] for window in windows] == [3, 3, 2]
    assert step.num_graphs == (2 if route == "traced" else 0)
    frames = torch.stack([clip.frames.read(0, CLIP + 1) for clip in clips["clips"]])
    labels = torch.from_numpy(np.stack([clip.targets.labels for clip in clips["clips"]]))
    assert losses == pytest.approx(plain_training(plain, frames, labels, weight=4.0), rel=1e-4)
    assert_close({**state.params, **state.buffers, **state.frozen}, dict(plain.state_dict()), atol=2e-5)


@pytest.mark.parametrize(
    ("batchnorm", "training", "causal"),
    [("frame", True, True), ("frame", False, True), ("window", False, True), ("window", True, False)],
)
def test_no_output_depends_on_a_later_frame_but_through_window_statistics(
    demo_root, batchnorm, training, causal
):
    model = build(demo_root, model__batchnorm=batchnorm).model.train(training)
    frames = torch.randint(256, (2, 7, 16, 32, 3), dtype=torch.uint8)
    changed = torch.cat([frames[:, :4], 255 - frames[:, 4:]], dim=1)
    with torch.no_grad(), tracing():  # The route that takes the whole window at once.
        old, new = (copy.deepcopy(model)(x, torch.zeros(2, *model.state_shape)) for x in (frames, changed))
    for before, after in zip(old[:2], new[:2], strict=True):
        assert torch.equal(before[:, :3], after[:, :3]) == causal
        assert not torch.equal(before[:, 3], after[:, 3])


def test_evaluation_carries_the_state_through_the_whole_segment(demo_root, monkeypatch):
    task = build(demo_root)
    state, batch = (
        pipeline.init_state(task, pipeline.optim.sgd(0.1), batch_size=1),
        task.collate_fn([task.splits["val"][0]]),
    )
    whole = pipeline.eval_step(state, batch)
    monkeypatch.setattr(inference, "CHUNK_FRAMES", 4)
    assert_close(pipeline.eval_step(state, batch), whole, atol=1e-5)


def test_outputs_stay_within_half_precision_and_keep_a_gradient():
    raw = torch.tensor([[0.0, 60000.0, -60000.0, 1.0]], dtype=torch.float16, requires_grad=True)
    _, trajectories = decode(raw, modes=1)
    trajectories.abs().sum().backward()
    assert trajectories.isfinite().all()
    assert raw.grad.isfinite().all()
    assert raw.grad[0, 1] > 0 > raw.grad[0, 2]


@pytest.mark.parametrize(("precision", "batchnorm"), [("bf16", "frame"), ("fp16", "window")])
def test_half_precision_trains(demo_root, precision, batchnorm):
    task = build(demo_root, model__batchnorm=batchnorm, model__modes=1)
    window, losses = windows_of(task, clips_of(task))[0], []
    for each in ("fp32", precision):
        state = pipeline.init_state(task, pipeline.optim.sgd(0.1), batch_size=2, precision=each)
        state, logged = pipeline.jit(pipeline.train_step, compile=each == "bf16", backend="fx")(state, window)
        losses.append(logged["loss"].item())
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
    assert state.carry["hidden"].dtype == torch.float32


@pytest.mark.parametrize("modes", [1, 3])
def test_the_step_logs_each_axis_and_the_use_of_each_mode(demo_root, modes):
    task = build(demo_root, model__modes=modes)
    state = pipeline.init_state(task, pipeline.optim.sgd(0.1), batch_size=2)
    _, logged = pipeline.train_step(state, windows_of(task, clips_of(task))[0])
    assert sum(logged[f"mode_{mode}"] for mode in range(modes)) == pytest.approx(1)
    assert logged["reg"] == pytest.approx(4.0 * sum(logged[f"reg_{axis}"] for axis in "xyz") / 3)
    assert (logged["cls"] == 0) == (modes == 1)


def test_dropout_is_the_only_randomness(demo_root):
    def norms(dropout):
        task = build(demo_root, model__dropout=dropout, model__backbone_stages=0)
        window = windows_of(task, clips_of(task))[0]
        states = [pipeline.init_state(task, pipeline.optim.sgd(0.1), seed, batch_size=2) for seed in (0, 1)]
        return [pipeline.train_step(state, window)[1]["grad_norm"] for state in states]

    assert_same(*norms(0.0))
    assert not torch.equal(*norms(0.8))


def test_the_modes_start_fanned_out_from_left_to_right(demo_root):
    model = build(demo_root).model
    ends = decode(model.output.bias, model.modes)[1][:, -1]
    assert ends[:, 0].min() > 2
    assert (ends[:, 1] / ends[:, 0]).diff().min() > 0


@pytest.mark.parametrize(
    "changes",
    [
        {"model__backbone": "resnet_18"},
        {"model__backbone": "test_vit", "model__backbone_stages": 0},
        {"model__backbone_stages": 9},
    ],
)
def test_an_unusable_backbone_is_named(demo_root, changes):
    with pytest.raises(InputError, match=r"config\.model\.backbone"):
        build(demo_root, **changes)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**31), st.integers(1, 4), st.integers(1, 6), st.integers(1, 5))
def test_metrics_add_up_over_any_cut_and_ignore_the_side_of_the_road(seed, modes, points, cut):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.rand(6, points, 3, generator=generator) * 80 - 10
    trajectories = labels[:, None] + torch.randn(6, modes, points, 3, generator=generator)
    tensors = torch.randn(6, modes, generator=generator), trajectories, labels
    whole = metrics.frame_totals(*tensors)
    first, second = (
        metrics.frame_totals(*(x[part] for x in tensors)) for part in (slice(cut), slice(cut, 6))
    )
    assert_close({name: first[name] + second[name] for name in whole}, whole)
    mirror = torch.tensor([1.0, -1.0, -1.0])
    assert_close(metrics.frame_totals(tensors[0], trajectories * mirror, labels * mirror), whole)
    errors = (trajectories[torch.arange(6), tensors[0].argmax(1)] - labels).numpy()
    assert whole["ade"][0] / 6 == pytest.approx(np.linalg.norm(errors, axis=-1).mean(), rel=1e-5)
    assert whole["lateral_error"][0] / 6 == pytest.approx(abs(errors[..., 1]).mean(), rel=1e-5)


@pytest.mark.parametrize("degree", [1, 3, 12])
def test_smooth_paths_are_the_bezier_curves_of_their_control_points(demo_root, degree):
    model = build(demo_root, model__control_points=degree, data__anchors=9, data__anchor_power=2.0).model
    raw = []
    model.output.register_forward_hook(lambda layer, inputs, output: raw.append(output))
    _, paths, _ = model(torch.randint(256, (2, 3, 16, 32, 3), dtype=torch.uint8), torch.zeros(2, 2, 6))
    for index, share in enumerate(torch.linspace(0, 1, 9) ** 2):
        points = F.pad(decode(raw[0], model.modes)[1], (0, 0, 1, 0))
        for _ in range(degree):  # De Casteljau's construction.
            points = points[..., :-1, :].lerp(points[..., 1:, :], share)
        assert_close(paths[..., index, :], points[..., 0, :], atol=1e-4)


def test_smooth_modes_start_where_free_ones_do(demo_root):
    def start(degree):
        model = build(demo_root, model__control_points=degree, data__anchors=9).model
        nn.init.zeros_(model.output.weight)
        return model(torch.zeros(2, 2, 16, 32, 3, dtype=torch.uint8), torch.zeros(2, 2, 6))[1]

    assert_close(start(5), start(0), atol=0.02)
