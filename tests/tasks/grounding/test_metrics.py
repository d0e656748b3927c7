import contextlib
import io
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from faster_coco_eval import COCO, COCOeval_faster
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.data import coco_scores
from pipeline.tasks.grounding.batches import Question
from pipeline.tasks.grounding.inference import Detections
from pipeline.tasks.grounding.metrics import score_fn, summarize_fn
from pipeline.tasks.grounding.samples import Box, Category, make_sample
from tests.tasks.grounding.harness import load

CLASSES = [Category(n, f"class {n}") for n in range(3)]
A, B, C = (0, 0, 20, 20), (30, 30, 60, 60), (70, 0, 99, 40)


def scores_of(samples, found, categories=CLASSES):
    """`found` holds each sample's (box, label), best first."""
    outputs = [
        Detections(
            torch.tensor([list(box) for box, _ in own]).float().reshape(-1, 4),
            torch.tensor([label for _, label in own]).long(),
            torch.linspace(0.9, 0.1, len(own)),
        )
        for own in found
    ]
    totals = score_fn({"questions": [Question(sample, None, []) for sample in samples]}, outputs)
    return summarize_fn(totals, categories=categories)


def perfect_scores(data):
    samples = data.splits["val"]
    return scores_of(
        samples, [list(zip(s.boxes.tolist(), s.labels, strict=True)) for s in samples], data.categories
    )


def sample_of(*boxes, **more):
    return make_sample(Path(), 0, "", boxes=boxes, **more)


def test_perfect_boxes_score_one_though_ids_start_at_zero(coco, mdetr):
    for root, rows in ((coco, [["cat", 1], ["traffic_light", 1]]), (mdetr, [["(phrases)", 2]])):
        scores = perfect_scores(load(root))
        assert [
            scores.metrics[name] for name in ("AP", "AP50", "AR100", "AR@100", "recall@1")
        ] == pytest.approx([1] * 5)
        assert [row[:2] for row in scores.tables[0].rows] == rows


@pytest.mark.realdata
def test_perfect_boxes_score_one_on_a_real_roboflow_export(shared):
    assert perfect_scores(load(shared / "data/grounding/blood_roboflow")).metrics["AP"] == pytest.approx(1)


def test_a_wrong_label_costs_ap_and_phrase_recall_but_not_agnostic_recall():
    metrics = scores_of([sample_of(Box(A, 0), Box(B, 1))], [[(C, 0), (A, 0), (B, 2)]]).metrics
    assert [metrics[name] for name in ("AP", "AR@100", "recall@1", "recall@5")] == pytest.approx(
        [0.25, 1, 0, 0.5]
    )


@pytest.mark.parametrize("flag", ["crowd", "difficult"])
def test_crowds_and_difficult_boxes_are_neither_right_nor_wrong(flag):
    sample = sample_of(Box(A, 0), Box(B, 0, **{flag: True}))
    for found in ([(B, 0), (A, 0)], [(A, 0)]):
        metrics = scores_of([sample], [found]).metrics
        assert (metrics["AP"], metrics["AR@100"]) == pytest.approx((1, 1))
    assert scores_of([sample], [[(B, 0)]]).metrics["recall@10"] == 0


def test_each_query_is_scored_on_its_own_boxes():
    cat, dog, them = (0, 3), (8, 11), (13, 17)
    boxes = Box(A, (cat, them)), Box(B, (dog, them))
    sample = sample_of(*boxes, caption="cat and dog, both", queries=[(cat,), (dog,), (them,)])
    assert scores_of([sample], [[(A, 0), (B, 1), (A, 2), (B, 2)]]).metrics["AP"] == pytest.approx(1)
    assert scores_of([sample], [[(B, 0), (A, 1), (B, 2)]]).metrics["recall@1"] == pytest.approx(1 / 3)


def test_nothing_found_scores_zero_and_nothing_to_find_is_undefined():
    assert scores_of([sample_of(Box(A, 0))], [[]]).metrics["AP"] == 0
    assert all(map(math.isnan, scores_of([sample_of()], [[(A, 0)]]).metrics.values()))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 2**31))
def test_scoring_a_class_at_a_time_equals_the_evaluator_on_all(seed):
    rng, truth, found = np.random.default_rng(seed), [], []
    document = {"images": [{"id": n} for n in range(1, 5)], "categories": [{"id": n} for n in range(3)]}
    annotations, results = [], []
    for image_id in range(1, 5):
        xywh = rng.integers(5, 150, (6, 4)).astype(float)
        labels, crowds = rng.integers(3, size=6), rng.random(6) < 0.15
        guesses = abs(np.repeat(xywh, 2, 0) + rng.integers(-6, 7, (12, 4)))
        guessed, scores = np.where(rng.random(12) < 0.8, labels.repeat(2), 0), rng.random(12).astype("f")
        corners = [np.hstack([part[:, :2], part[:, :2] + part[:, 2:]]) for part in (xywh, guesses)]
        truth.append(coco_scores.true_boxes(corners[0], labels, crowds=crowds))
        found.append(coco_scores.found_boxes(corners[1], guessed, scores))
        for box, label, crowd in zip(xywh.tolist(), labels.tolist(), crowds.tolist(), strict=True):
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label}
            annotations.append(ids | {"bbox": box, "area": box[2] * box[3], "iscrowd": int(crowd)})
        for box, label, score in zip(guesses.tolist(), guessed.tolist(), scores.tolist(), strict=True):
            results.append({"image_id": image_id, "category_id": label, "bbox": box, "score": score})
    with contextlib.redirect_stdout(io.StringIO()):
        whole = COCO(document | {"annotations": annotations})
        evaluator = COCOeval_faster(whole, whole.loadRes(results), "bbox")
        evaluator.run()
    ours = coco_scores.mean_scores(coco_scores.class_scores(truth, found).values())
    assert np.nan_to_num(list(ours.values()), nan=-1) == pytest.approx(evaluator.stats[:12], abs=1e-9)
