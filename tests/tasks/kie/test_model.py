import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import pipeline
from pipeline import optim
from pipeline.tasks.kie import batches, geometry
from pipeline.tasks.kie.appearance import MaskedBatchNorm
from pipeline.tasks.kie.encoder import sinusoids
from pipeline.tasks.kie.graph import GraphLearning
from tests.helpers import assert_close, assert_same
from tests.tasks.kie.harness import STILL, batch_of, build, edit

CNN = {"model__backbone": "test_resnet"}
PUBLISHED = {"model__layout_features": False, "model__max_words": 0, "model__fold_case": False}


def padded_batch(task, indices):
    layout = batches.Layout(50, batches.Buckets(((40, 12, 400),)))
    return batches.collate([task.splits["train"][index] for index in indices], layout)


def state_of(task, **options):
    return pipeline.init_state(task, optim.sgd(1e-3), **options)


@pytest.mark.parametrize("changes", [{}, CNN | PUBLISHED, CNN | {"model__roi_pooling": "pool"}])
def test_a_documents_loss_is_the_same_alone_and_in_a_padded_batch(demo_root, changes):
    task = build(demo_root, **STILL, **changes)

    def losses(batch):
        emissions, graph_loss = task.model.eval()(batch)
        return torch.stack([task.model.crf(emissions, batch["tags"], batch["mask"]), graph_loss], dim=1)

    alone = torch.cat([losses(batch_of(task, "train", [index])) for index in range(4)])
    torch.testing.assert_close(losses(padded_batch(task, range(4))), alone)


def test_padding_changes_no_gradient_and_no_statistic(demo_root):
    task = build(demo_root, **STILL, **CNN)
    tight, padded = (
        pipeline.train_step(state_of(task), batch)[0]
        for batch in (batch_of(task, "train", range(3)), padded_batch(task, range(3)))
    )
    assert_close((padded.params, padded.buffers), (tight.params, tight.buffers), atol=1e-5)


def test_accumulation_equals_the_whole_batch(demo_root):
    task = build(demo_root, compile="on", data__buckets=3, **STILL)
    parts = task.align_fn([batch_of(task, "train", indices) for indices in ([0, 1], [2], [3, 4])])
    assert sorted(len(part["mask"]) for part in parts) == [1, 2, 2]
    whole, accumulated = (
        pipeline.compute_grads(state_of(task), batch)[0]
        for batch in (batch_of(task, "train", range(5)), pipeline.MicroBatches(parts))
    )
    assert_close(accumulated, whole, atol=1e-4, rtol=1e-4)


def test_every_weight_gets_a_gradient(demo_root):
    task = build(demo_root, model__graph_dim=16)
    grads, _ = pipeline.compute_grads(state_of(task), batch_of(task, "train", range(4)))
    assert [name for name, grad in grads.items() if not grad.any()] == []


def test_any_batch_fits_one_of_a_few_shapes(demo_root):
    task = build(demo_root, compile="on", data__buckets=2)
    pairs = [batch_of(task, "train", [a, b]) for a in range(8) for b in range(a)]
    assert len({tuple(tensor.shape for tensor in batch.values()) for batch in pairs}) <= 2


@pytest.mark.parametrize("backend", ["fx", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_step_is_one_graph_and_equals_the_eager_one(demo_root, backend):
    task = build(demo_root, compile="on", **CNN)
    state, step = state_of(task), pipeline.jit(pipeline.train_step, backend=backend)
    for indices in ([0, 1], [2, 3]):
        batch = padded_batch(task, indices)
        (ours, _), (state, _) = step(state, batch), pipeline.train_step(state, batch)
        assert_close((ours.params, ours.buffers), (state.params, state.buffers), atol=1e-4)
    assert (step.fallback, step.num_graphs) == (None, 1)


def test_the_step_is_pure_with_dropout(demo_root):
    task = build(demo_root, model__dropout=0.3, model__lstm_layers=2)
    state, batch = state_of(task), batch_of(task, "train", [0, 1])
    assert_same(pipeline.train_step(state, batch)[0].params, pipeline.train_step(state, batch)[0].params)


def test_mixed_precision_stays_near_full_precision(demo_root):
    task = build(demo_root, **CNN)
    batch = batch_of(task, "train", [0, 1])
    mixed, full = (pipeline.train_step(state_of(task, precision=p), batch)[1] for p in ("bf16", "fp32"))
    assert float(mixed["loss"]) == pytest.approx(float(full["loss"]), rel=0.02)
    assert not mixed["skipped"]


def test_a_box_is_encoded_without_regard_to_those_in_its_strip(demo_root):
    task = build(demo_root)
    batch = batch_of(task, "val", [0])
    changed, own = batch | {"ids": batch["ids"].clone()}, batch["owners"] == batch["owners"].max()
    changed["ids"][~own] = 0
    before, after = (task.model.encoder.eval()(inputs, None) for inputs in (batch, changed))
    torch.testing.assert_close(after[own], before[own])
    assert not torch.allclose(after[~own], before[~own])


def test_resolution_and_margins_do_not_change_the_input(root, demo_root):
    def moved(line):
        cells = line.split(",")
        return ",".join([cells[0], *(str(3 * int(cell) + 200) for cell in cells[1:9]), *cells[9:]])

    edit(root / "boxes_and_transcripts/val0000.tsv", lambda text: "\n".join(map(moved, text.splitlines())))
    with Image.open(root / "images/val0000.png") as small:
        page = Image.new("L", (1500, 2000), small.getpixel((0, 0)))
        page.paste(small.resize((3 * small.width, 3 * small.height)), (200, 200))
    page.save(root / "images/val0000.png")
    large, original = (build(folder, **CNN).splits["val"][0].arrays for folder in (root, demo_root))
    assert np.abs(large.pop("image").astype(int) - original.pop("image")).mean() < 2
    torch.testing.assert_close(large, original)


def test_one_box_of_no_size_trains(root):
    (root / "boxes_and_transcripts/train0000.tsv").write_text("1,5,5,5,5,5,5,5,5,,other")
    task = build(root, **CNN)
    _, metrics = pipeline.train_step(state_of(task), batch_of(task, "train", [0]))
    assert metrics["grad_norm"].isfinite()
    assert task.empty_fn(batch_of(task, "train", [0, 1])).tolist() == [True, False]


def test_a_box_of_no_height_has_ratios_of_minus_one():
    relations = geometry.raw_relations(np.array([[0.0, 0, 8, 0], [0, 2, 6, 4]]), np.array([2, 4]))
    assert relations[0, 1].tolist() == [1, 3, -1, -1, -1, 2]


def test_the_graph_loss_cannot_overflow():
    nodes = (1e4 * torch.randn(1, 5, 4)).requires_grad_()
    _, loss = GraphLearning(4, 3, 1.0, 1.0)(nodes, torch.ones(1, 5, dtype=torch.bool))
    (grad,) = torch.autograd.grad(loss, nodes)
    assert grad.isfinite().all()
    assert grad.any()


def test_masked_batchnorm_is_batchnorm_of_the_real_rows():
    ours, theirs, rows, mask = MaskedBatchNorm(3), nn.BatchNorm1d(3), torch.randn(6, 3), torch.arange(6) < 4
    for training in (True, False):
        torch.testing.assert_close(ours.train(training)(rows, mask)[mask], theirs.train(training)(rows[mask]))


def test_sinusoids():
    wanted = torch.tensor([np.sin(3), np.cos(3), np.sin(0.03), np.cos(0.03)]).float()
    torch.testing.assert_close(sinusoids(torch.tensor(3), 4), wanted)


def test_only_training_examples_are_shaken(demo_root):
    task = build(demo_root)
    for split, same in (("train", False), ("val", True)):
        first, second = (task.splits[split][0].arrays for _ in range(2))
        assert [np.array_equal(first[key], second[key]) for key in ("ids", "boxes", "tags")] == [
            same,
            same,
            True,
        ]


@pytest.mark.slow
def test_the_published_model_takes_a_step(demo_root):
    task = build(demo_root, preset="full")
    state = pipeline.init_state(task, optim.adam(1e-4, amsgrad=True))
    new_state, metrics = pipeline.train_step(state, batch_of(task, "train", [0]))
    assert metrics["loss"].isfinite()
    assert not torch.equal(*(s.params["appearance.backbone.conv1.weight"] for s in (state, new_state)))


def test_picks_resnet_strides_first_pools_without_padding_and_starts_with_live_blocks(demo_root):
    net = build(demo_root, model__backbone="resnet26", model__pick_resnet=True).model.appearance.backbone
    block, ramp = net.layer2[0], torch.arange(6.0).expand(1, 1, 6, 6)
    assert (block.conv1.stride, block.conv2.stride) == ((2, 2), (1, 1))
    assert block.bn3.weight.eq(1).all()
    assert net.maxpool(ramp)[0, 0, 0].tolist() == [2, 4, 5]
