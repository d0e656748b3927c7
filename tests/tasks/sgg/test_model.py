import json

import pytest
import torch

import pipeline
from pipeline import optim
from pipeline.core.task import Request
from pipeline.tasks.sgg.squat import select
from tests.helpers import assert_close, run_steps
from tests.tasks.sgg.harness import batch_of, build, examples_of, metrics_of, outputs_of, totals_of
from tests.tasks.sgg.writers import CLASSES, random_graphs, save, write_coco, write_images, write_vg150

SGDET = {"model__protocol": "sgdet", "data__detections": "detections.json"}
SMALL = {"model__ensemble": 2, "model__rare_share": 0.1, "data__mirror_features": True}
SMALL |= dict.fromkeys(("model__edge_geometry", "model__inverses", "model__appearance_gate"), True)
VARIANTS = {
    "predcls": {"model__frequency_bias": True},
    "sgcls": {"model__protocol": "sgcls", "model__pre_norm": False},
    "squat-sgdet": {"model__head": "squat", **SGDET},
    "ensemble": SMALL,
    "ensemble-squat-sgcls": {"model__head": "squat", "model__protocol": "sgcls", **SMALL},
    "squat-sgcls": {"model__head": "squat", "model__protocol": "sgcls", "model__pre_norm": False},
}
variants = pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)


def one_step(task, batch):
    state, metrics = pipeline.train_step(pipeline.init_state(task, optim.sgd(1.0)), batch)
    return state.params, metrics


@variants
def test_padding_and_accumulation_change_no_loss_or_gradient(demo_root, changes):
    plain, padded = build(demo_root, compile="off", **changes), build(demo_root, compile="on", **changes)
    batch = batch_of(padded, "train", [0, 1, 2])
    assert not any(mask.all() for mask in (batch["images"], batch["objects"].real, batch["pairs"].real))
    expected = one_step(plain, batch_of(plain, "train", [0, 1, 2]))
    assert_close(one_step(padded, batch), expected, atol=1e-5)
    parts = padded.align_fn([batch_of(plain, "train", indices) for indices in ([0, 1], [2])])
    assert_close(one_step(padded, pipeline.MicroBatches(parts)), expected, atol=1e-5)


@variants
def test_an_images_prediction_does_not_depend_on_its_batch(demo_root, changes):
    task = build(demo_root, **changes)
    alone = [outputs_of(task, batch_of(task, "val", [index])) for index in (0, 1)]
    together = outputs_of(task, batch_of(task, "val"))
    assert_close({key: torch.cat([part[key] for part in alone]) for key in together}, together)


@pytest.mark.parametrize("name", ["predcls", "squat-sgcls", "ensemble"])
def test_the_step_is_one_graph_for_each_bucket_and_matches_eager(demo_root, name):
    task = build(demo_root, compile="on", data__buckets=1, **VARIANTS[name])
    batches = [batch_of(task, "train", indices) for indices in ([0, 1, 2, 3], [4, 5, 6, 7], [8, 9])]
    state = pipeline.init_state(task, optim.sgd(0.1, momentum=0.9))
    step = pipeline.jit(pipeline.train_step, backend="fx")
    compiled, eager = run_steps(state, batches, step), run_steps(state, batches)
    assert (step.num_graphs, step.fallback) == (1, None)
    assert_close((compiled[0].params, compiled[1]), (eager[0].params, eager[1]), atol=1e-5)


@pytest.mark.parametrize(
    ("head", "key", "value"),
    [
        *(
            ("transformer", key, 6)
            for key in ("mlp_dim", "hidden_dim", "ffn_dim", "geometry_dim", "embed_dim")
        ),
        *(("transformer", key, 2) for key in ("pooler_resolution", "object_layers", "edge_layers", "levels")),
        *(("transformer", key, 0) for key in ("sampling_ratio", "map_channels")),
        *((head, "pre_norm", False) for head in ("transformer", "squat")),
        *(("squat", key, 0.1) for key in ("rho", "beta")),
        *(("squat", key, 6) for key in ("mlp_dim", "hidden_dim")),
        ("squat", "num_decoder", 1),
        ("squat", "heads", 1),
    ],
)
def test_every_knob_changes_the_prediction(demo_root, head, key, value):
    usual, changed = (build(demo_root, model__head=head, **more) for more in ({}, {f"model__{key}": value}))
    first, second = (outputs_of(task, batch_of(task, "val"))["probabilities"] for task in (usual, changed))
    assert not torch.allclose(first, second, rtol=0, atol=1e-6)


def test_squat_selects_the_floor_of_each_images_share():
    scores = torch.arange(90.0).repeat(3, 1)
    selection = select(scores, torch.arange(90) < torch.tensor([[90], [5], [1]]), 0.7)
    chosen = [slots[mask].tolist() for slots, mask in zip(selection.slots, selection.mask, strict=True)]
    assert chosen == [list(range(89, 26, -1)), [4, 3, 2], []]


def test_sgcls_never_reads_the_true_labels(demo_root):
    task = build(demo_root, model__protocol="sgcls", model__frequency_bias=True)
    batch = batch_of(task, "val")
    assert_close(outputs_of(task, batch | {"labels": batch["labels"] * 0}), outputs_of(task, batch))


def test_logit_adjustment_favours_rare_predicates_and_keeps_the_background(demo_root):
    usual, adjusted = (
        build(demo_root, data__images="none", model__logit_adjustment=tau) for tau in (0.0, 1.0)
    )
    before, after = (outputs_of(task, batch_of(task, "val"))["probabilities"] for task in (usual, adjusted))
    rarest = usual.model.statistics.log_prior[1:].argmin() + 1
    assert (after[:, rarest] > before[:, rarest]).all()
    assert_close((after[:, 0], after.sum(1)), (before[:, 0], before.sum(1)))


@pytest.mark.parametrize("head", ["transformer", "squat"])
@pytest.mark.parametrize("count", [0, 1])
def test_an_image_with_no_pair_scores_zero_unless_it_is_skipped(tmp_path, splits, head, count):
    write_coco(tmp_path, splits)
    write_images(tmp_path / "images", splits["train"] + splits["test"])
    box = {"category_id": 0, "bbox": [1, 1, 9, 9], "score": 1}
    found = save(
        tmp_path / "found.json", [box | {"image_id": image_id} for image_id in (0, 100)[: count + 1]]
    )
    changes = SGDET | {"model__head": head, "data__detections": str(found)}
    assert metrics_of(build(tmp_path, **changes), "test")["R@100"] == 0
    task = build(tmp_path, data__skip_undetected=True, **changes)
    assert totals_of(task, "test")["images"] == count


def test_overlap_can_be_asked_of_evaluation_alone(demo_root):
    def pairs(task, split):
        return sum(len(task.splits[split][index].pairs) for index in range(len(task.splits[split])))

    plain, both, scored = (
        build(demo_root, **SGDET, data__overlap_only=overlap, data__train_all_pairs=train_all)
        for overlap, train_all in ((False, False), (True, False), (True, True))
    )
    assert pairs(both, "train") < pairs(scored, "train") == pairs(plain, "train")
    assert pairs(both, "val") == pairs(scored, "val") < pairs(plain, "val")


def test_the_references_first_weights_and_position_dropout(demo_root):
    changes = {"model__reference_init": True, "model__position_dropout": 0.5, "model__hidden_dim": 64}
    model = build(demo_root, **changes).model
    assert model.state_dict().keys() == build(demo_root).model.state_dict().keys()
    assert float(model.head.roles.weight.detach().std()) == pytest.approx(10 / 64**0.5, rel=0.05)
    gate = torch.cat([model.head.gate.subject.weight, model.head.gate.object.weight], 1).detach()
    assert float(gate.std()) == pytest.approx((2 / sum(gate.shape)) ** 0.5, rel=0.05)
    boxes = torch.rand(4, 9)
    assert not torch.equal(model.train().position(boxes), model.eval().position(boxes))


def test_full_takes_a_step_on_data_in_vg150s_layout(tmp_path):
    graphs = random_graphs(4)
    write_vg150(tmp_path, {"train": graphs})
    write_images(tmp_path / "VG_100K", graphs)
    task = build(tmp_path, preset="full", model__backbone_weights="random", compile="off")
    state = pipeline.init_state(task, optim.sgd(0.01))
    new_state, metrics = pipeline.train_step(state, batch_of(task, "train", [0]))
    assert metrics["loss"].isfinite()
    assert not any(name.startswith("backbone") for name in state.params)
    assert [name for name in state.params if state.params[name].equal(new_state.params[name])] == []


@variants
def test_a_run_is_rebuilt_from_its_assets_and_its_label_axes_are_complete(demo_root, changes):
    task = build(demo_root, **changes)
    assets = json.loads(json.dumps(task.assets))
    assets["classes"] += ["one", "two"]
    assets["predicates"] += ["three"]
    before, after = (
        task.model.state_dict(),
        build("gone", Request("export", assets), **changes).model.state_dict(),
    )
    growth = {2: "classes", 1: "predicates"}
    grown = {
        name: {
            axis: growth[b - a]
            for axis, (a, b) in enumerate(zip(old.shape, after[name].shape, strict=True))
            if a != b
        }
        for name, old in before.items()
        if old.shape != after[name].shape
    }
    assert grown == task.label_axes


def test_embeddings_start_from_word_vectors(tmp_path, splits):
    write_coco(tmp_path, splits)
    (tmp_path / "glove.4d.txt").write_text("café 1 1 1 1\nchair 3 3 3 5\ncup 0 1 2 3\n", encoding="utf-8")
    task = build(tmp_path, model__word_vectors=str(tmp_path / "glove.4d.txt"), model__ensemble=2)
    assert task.model.ensemble.label_embedding.weight[1].tolist() == [0, 1, 2, 3] * 2
    assert task.model.head.label_embedding.weight[[1, 3]].tolist() == [[0, 1, 2, 3], [2, 2, 2, 3]]
    assert CLASSES[1] in task.notes[-1]


def test_records_are_ranked_json_and_can_be_drawn(demo_root):
    task = build(demo_root, predict__top_k=7)
    examples = examples_of(task, "val")
    records = json.loads(json.dumps(task.predict_fn(examples, outputs_of(task, batch_of(task, "val")))))
    for example, record in zip(examples, records, strict=True):
        scores = [triplet["score"] for triplet in record["triplets"]]
        assert (len(scores), scores) == (7, sorted(scores, reverse=True))
        subject = record["triplets"][0]["subject"]
        assert subject["box"] == example.scene.boxes[subject["index"]].tolist()
        assert subject["name"] == task.assets["classes"][example.scene.labels[subject["index"]]]
        assert task.draw_fn(example, record).tobytes() != task.draw_fn(example, None).tobytes()
    assert task.draw_fn(example, record | {"objects": [], "triplets": []}).size == (1120, 560)
