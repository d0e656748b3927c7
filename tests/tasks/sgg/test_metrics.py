import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.data.boxes import inclusive_iou
from pipeline.tasks.sgg.box_ap import box_ap
from pipeline.tasks.sgg.inference import Prediction, rank
from pipeline.tasks.sgg.metrics import RecallEvaluator
from pipeline.tasks.sgg.scenes import Vocabulary, make_detections, make_scene
from pipeline.tasks.sgg.statistics import read_triplets, triplet_table
from tests.saved_files import read_if_torch_reads_the_legacy_format
from tests.tasks.sgg.harness import build, metrics_of, totals_of

SEEDED = settings(derandomize=True, max_examples=40, deadline=None, database=None)


def evaluate(evaluator, images):
    totals = evaluator.empty()
    for scene, prediction in images:
        evaluator.add(totals, scene, prediction)
    return evaluator.summarize(totals)


def read_image(image, predicates):
    found = image["pred"]
    logits = torch.tensor(found["predicate_logits"]).reshape(-1, predicates)
    pairs = np.array(found["pairs"], np.int64).reshape(-1, 2)
    objects = make_detections(found["boxes"], found["labels"], found["scores"])
    return make_scene(None, image["id"], "", **image["gt"]), Prediction(
        *objects, pairs, logits.softmax(1).numpy()
    )


@pytest.mark.reference
def test_every_case_of_the_reference_evaluator(shared):
    file = json.loads((shared / "expected/sgg_metrics.json").read_text())
    vocabulary = Vocabulary(
        *([str(i) for i in range(file[f"num_{kind}_classes"])] for kind in ("object", "predicate"))
    )
    unseen = ~triplet_table(file["seen_triplets"], vocabulary)

    def approx(value):
        return pytest.approx(value, abs=file["tolerance"])

    for case in file["cases"]:
        images = [read_image(image, len(vocabulary.predicates)) for image in case["images"]]
        readings = {
            True: case["expected"],
            False: case.get("expected_if_empty_counts_as_zero", case["expected"]),
        }
        for skip, expected in readings.items():
            evaluator = RecallEvaluator(
                vocabulary.predicates, unseen, case["mode"] != "sgdet", skip, file["ks"]
            )
            scores = evaluate(evaluator, images)
            assert scores.metrics == approx(expected["metrics"] | {"F1": expected["f1_mean_over_k"]}), case[
                "name"
            ]
            alone = [evaluate(evaluator, [image]).metrics for image in images]
            scored = [i for i, metrics in enumerate(alone) if not math.isnan(metrics["F1"])]
            assert scored == expected["scored_images"]
            rows = sorted(scores.tables[0].rows, key=lambda row: int(row[0]))
            for column, k in enumerate(file["ks"], start=2):
                assert [alone[i][f"R@{k}"] for i in scored] == approx(expected["per_image_R"][str(k)])
                assert [row[column] for row in rows] == approx(expected["per_predicate_R"][str(k)])


def random_image(seed, boxes):
    """Coarse values, so that ties, near-identical boxes and repeated relations are common."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 3, (boxes, 2)) * 3
    scene = make_scene(
        None, seed, "", (20, 20), np.hstack([corners, corners + 9]), rng.integers(1, 3, boxes),
        np.column_stack([rng.integers(0, boxes, (6, 2)), rng.integers(1, 4, 6)]),
    )  # fmt: skip
    pairs = np.argwhere(~np.eye(boxes, dtype=bool))
    scores, probabilities = rng.choice([0.5, 1.0], boxes), rng.integers(1, 4, (len(pairs), 4)) / 8
    return scene, Prediction(scene.boxes, scene.labels, scores, pairs, probabilities)


def plain_ranking(prediction, constrained):
    triplets = []
    for (s, o), row in zip(prediction.pairs.tolist(), prediction.probabilities.tolist(), strict=True):
        predicates = [row.index(max(row[1:]), 1)] if constrained else range(1, len(row))
        triplets += [(prediction.scores[s] * prediction.scores[o] * row[p], s, o, p) for p in predicates]
    return [triplet[1:] for triplet in sorted(triplets, key=lambda triplet: -triplet[0])]


def plain_recall(scene, triplets):
    def fits(a, b):
        shared = math.prod(max(0, 10 - abs(scene.boxes[a][i] - scene.boxes[b][i])) for i in (0, 1))
        return scene.labels[a] == scene.labels[b] and shared / (200 - shared) >= 0.5

    return np.mean(
        [any(p == q and fits(s, a) and fits(o, b) for a, b, q in triplets) for s, o, p in scene.relations]
    )


@SEEDED
@given(st.integers(0, 10_000), st.integers(1, 6), st.integers(1, 40), st.booleans())
def test_ranking_and_recall_equal_plain_loops(seed, boxes, k, constrained):
    scene, prediction = random_image(seed, boxes)
    expected = plain_ranking(prediction, constrained)[:k]
    ranking = rank(prediction, k, constrained=constrained)
    assert list(map(tuple, np.column_stack([ranking.pairs, ranking.predicates]).tolist())) == expected
    metrics = evaluate(
        RecallEvaluator("_abc", np.ones((3, 3, 4), bool), ks=[k]), [(scene, prediction)]
    ).metrics
    prefix = "" if constrained else "ng-"
    assert (
        metrics[f"{prefix}R@{k}"]
        == metrics[f"{prefix}zR@{k}"]
        == pytest.approx(plain_recall(scene, expected))
    )


def plain_totals(evaluator, images):
    """One image, one list and one relation at a time."""
    totals = evaluator.empty()
    for scene, prediction in images:
        if not len(scene.relations):
            continue
        fits = (inclusive_iou(scene.boxes, prediction.boxes) >= 0.5) & (
            scene.labels[:, None] == prediction.labels
        )
        related = {(s, o) for s, o, _ in scene.relations.tolist()}
        lists = {"": plain_ranking(prediction, True), "ng-": plain_ranking(prediction, False)}
        lists["A"] = [triplet for triplet in lists[""] if triplet[:2] in related]
        hits = {
            name: np.array(
                [
                    [
                        any(p == q and fits[s, a] and fits[o, b] for a, b, q in ranked[:k])
                        for s, o, p in scene.relations
                    ]
                    for k in evaluator.ks
                ],
                float,
            )
            for name, ranked in lists.items()
        }
        of_predicate = scene.relations[:, 2, None] == np.arange(4)
        unseen = evaluator.zero_shot[tuple(scene.triplets.T)]
        totals["images"] += 1
        totals["zero_shot_images"] += unseen.any()
        totals["predicate_images"] += of_predicate.any(0)
        totals["predicate_relations"] += of_predicate.sum(0)
        totals["A"] += hits.pop("A").sum(1)
        for prefix, hit in hits.items():
            totals[f"{prefix}R"] += hit.mean(1)
            totals[f"{prefix}mR"] += hit @ of_predicate / of_predicate.sum(0).clip(1)
            totals[f"{prefix}zR"] += hit[:, unseen].sum(1) / max(1, unseen.sum())
    return totals


@SEEDED
@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(1, 6), st.integers(0, 6)), max_size=12))
def test_a_batchs_totals_have_the_bits_of_plain_loops_over_its_images(drawn):
    images = []
    for seed, boxes, relations in drawn:
        scene, prediction = random_image(seed, boxes)
        images.append((replace(scene, relations=scene.relations[:relations]), prediction))
    evaluator = RecallEvaluator("_abc", np.random.default_rng(0).random((3, 3, 4)) < 0.3, ks=[1, 4, 15])
    totals = evaluator.empty()
    evaluator.add_all(totals, images)
    np.testing.assert_equal(totals, plain_totals(evaluator, images))


def test_undefined_metrics_are_nan_and_no_hits_are_zero():
    evaluator = RecallEvaluator("_abc", np.zeros((3, 3, 4), bool))
    assert all(map(math.isnan, evaluate(evaluator, []).metrics.values()))
    metrics = evaluate(evaluator, [random_image(0, boxes=1)]).metrics
    assert (metrics["R@50"], metrics["F1"]) == (0, 0)
    assert math.isnan(metrics["zR@50"])


def test_totals_add_over_batches_and_do_not_grow(demo_root):
    task = build(demo_root, data__images="none")
    first, second, both = (totals_of(task, "val", indices) for indices in ([0], [1], [0, 1]))
    for key, total in both.items():
        np.testing.assert_allclose(first[key] + second[key], total, strict=True)


def test_box_ap_of_perfect_half_and_no_detections():
    def scene(found):
        truth = make_scene(None, 0, "", (99, 99), [[0, 0, 20, 20], [40, 40, 60, 60]], [1, 2])
        object.__setattr__(
            truth, "detections", make_detections(truth.boxes[:found], truth.labels[:found], [0.9] * found)
        )
        return truth

    assert [box_ap([scene(found)] * 2)["box_AP"] for found in (2, 1, 0)] == pytest.approx([1, 0.5, 0])


def test_box_ap_is_reported_in_sgdet_and_pair_accuracy_is_not(demo_root):
    task = build(demo_root, data__images="none", model__protocol="sgdet", data__detections="detections.json")
    metrics = metrics_of(task, "val")
    assert 0.3 < metrics["box_AP"] < metrics["box_AP50"] <= 1
    assert "A@50" not in metrics


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("name", "split", "expected", "tolerance"),
    [("vrd", "test", (0.4948, 0.0982), 0.002), ("robot", "val", (0.2722, 0.1376), 0.006)],
)
def test_the_frequency_baseline_scores_as_in_the_reference(shared, name, split, expected, tolerance):
    task = build(shared / "data/sgg" / name, data__images="none", data__val="none" if split == "test" else "")
    metrics = metrics_of(task, split, task.baselines["frequency"])
    assert (metrics["R@50"], metrics["mR@50"]) == pytest.approx(expected, abs=tolerance)


@pytest.mark.realdata
def test_the_published_zero_shot_list_loads(shared):
    vocabulary = Vocabulary([""] * 151, [""] * 51)
    with read_if_torch_reads_the_legacy_format():
        assert len(read_triplets(shared / "data/sgg/vocab/zeroshot_triplet.pytorch", vocabulary)) == 5971
