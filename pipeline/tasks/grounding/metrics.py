"""COCO's metrics, class-agnostic recall and phrase recall."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.core.task import Scores, Table
from pipeline.data import coco_scores
from pipeline.data.boxes import plain_iou
from pipeline.tasks.grounding.batches import Batch
from pipeline.tasks.grounding.inference import Detections
from pipeline.tasks.grounding.samples import Category, Phrase, Sample

RANKS = (1, 5, 10)
IOU_THRESHOLDS = np.arange(10, 20) / 20
_PROPOSALS = 100
_PHRASES = -1  # All phrases of all captions are scored as one class, each as if it had the image to itself.


def score_fn(batch: Batch, outputs: Sequence[Detections]) -> dict[str, Any]:
    """Sums, and for AP a few arrays an image: 28 bytes for each detection."""
    totals: dict[str, Any] = {"truth": [], "found": [], "boxes": 0, "phrases": 0}
    totals |= {"boxes_hit": np.zeros(len(IOU_THRESHOLDS), int), "phrases_hit": np.zeros(len(RANKS), int)}
    for question, detections in zip(batch["questions"], outputs, strict=True):
        _add_sample(totals, question.sample, *(column.cpu().numpy() for column in detections))
    return totals


def _add_sample(
    totals: dict[str, Any], sample: Sample, boxes: np.ndarray, labels: np.ndarray, scores: np.ndarray
) -> None:
    scored = ~sample.crowd & ~sample.difficult
    areas = np.where(sample.difficult, coco_scores.UNSCORED_AREA, sample.areas)
    truth = coco_scores.true_boxes(sample.boxes, sample.labels, areas, sample.crowd)
    found = coco_scores.found_boxes(boxes, labels, scores)
    if sample.caption:
        members = {label: _boxes_of(query, sample) for label, query in enumerate(sample.queries)}
        truth["label"], found["label"] = _PHRASES, _PHRASES
        totals["truth"] += [truth[own] for own in members.values()]
        totals["found"] += [found[labels == label] for label in members]
    else:
        members = {label: sample.labels == label for label in np.unique(sample.labels).tolist()}
        totals["truth"].append(truth)
        totals["found"].append(found)
    totals["boxes"] += int(scored.sum())
    totals["boxes_hit"] += proposal_hits(boxes[:_PROPOSALS], sample.boxes[scored])
    for label, own in members.items():
        if (own & scored).any():
            totals["phrases"] += 1
            totals["phrases_hit"] += first_hit(boxes[labels == label], sample.boxes[own & scored]) < np.array(
                RANKS
            )


def _boxes_of(query: Phrase, sample: Sample) -> np.ndarray:
    """bool [n]: the boxes with a span that is, or else overlaps, one of the query's."""
    named = [label for label, phrase in enumerate(sample.phrases) if set(query) & set(phrase)] or [
        label
        for label, phrase in enumerate(sample.phrases)
        if any(start < other_end and other < end for start, end in query for other, other_end in phrase)
    ]
    return np.isin(sample.labels, named)


def proposal_hits(boxes: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """True boxes found at each IoU threshold, by matching and removing the closest pair in turn."""
    iou, matched = plain_iou(boxes, truth), []
    for _ in range(min(iou.shape)):
        row, column = np.unravel_index(iou.argmax(), iou.shape)
        matched.append(iou[row, column])
        iou[row], iou[:, column] = -1, -1
    return (np.array(matched)[:, None] >= IOU_THRESHOLDS).sum(0)


def first_hit(ranked: np.ndarray, truth: np.ndarray) -> float:
    """The rank, from 0, of the first box with an IoU of at least 0.5 with a true one; infinite if none."""
    hits = np.flatnonzero((plain_iou(ranked, truth) >= 0.5).any(1))
    return float(hits[0]) if len(hits) else math.inf


def summarize_fn(totals: Mapping[str, Any], *, categories: Sequence[Category]) -> Scores:
    by_class = coco_scores.class_scores(totals["truth"], totals["found"])
    metrics = coco_scores.mean_scores(by_class.values())
    metrics[f"AR@{_PROPOSALS}"] = float(np.mean(totals["boxes_hit"])) / (totals["boxes"] or math.nan)
    for rank, hits in zip(RANKS, totals["phrases_hit"].tolist(), strict=True):
        metrics[f"recall@{rank}"] = hits / (totals["phrases"] or math.nan)
    labels, counts = np.unique(
        np.concatenate([[], *(rows["label"] for rows in totals["truth"])]), return_counts=True
    )
    shown = ("AP", "AP50", "AP75", "AR100")
    rows = [
        [
            "(phrases)" if label == _PHRASES else categories[label].name,
            count,
            *(by_class[label][name] for name in shown),
        ]
        for label, count in zip(labels.astype(int).tolist(), counts.tolist(), strict=True)
    ]
    return Scores(metrics, [Table("Classes", ["class", "boxes", *shown], rows)])
