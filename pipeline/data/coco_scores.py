"""COCO's box metrics, through faster-coco-eval. Classes are scored one at a time, to save memory."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pipeline.data.boxes import area

METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
UNSCORED_AREA = 1e11
"""Outside every range of sizes, so finding such a box is neither right nor wrong, nor is missing it."""

_COMMON = [("image", np.int32), ("label", np.int32), ("box", np.float32, 4)]
_TRUE = np.dtype([*_COMMON, ("area", np.float64), ("crowd", np.bool_)])
_FOUND = np.dtype([*_COMMON, ("score", np.float32)])


def true_boxes(boxes: np.ndarray, labels: Any, areas: Any = None, crowds: Any = False) -> np.ndarray:
    """One image's annotations, from (x1, y1, x2, y2) boxes. `areas` sorts them into sizes."""
    rows = np.zeros(len(boxes), _TRUE)
    rows["box"], rows["label"], rows["crowd"] = boxes, labels, crowds
    rows["area"] = area(boxes) if areas is None else areas
    return rows


def found_boxes(boxes: np.ndarray, labels: Any, scores: np.ndarray) -> np.ndarray:
    """One image's detections."""
    rows = np.zeros(len(boxes), _FOUND)
    rows["box"], rows["label"], rows["score"] = boxes, labels, scores
    return rows


def class_scores(truth: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> dict[int, dict[str, float]]:
    """`METRICS` for each label that has true boxes. Both arguments hold one entry for each image."""
    true_rows, found_rows = _by_label(truth, _TRUE), _by_label(found, _FOUND)
    nothing = np.zeros(0, _FOUND)
    return {label: _score(rows, found_rows.get(label, nothing)) for label, rows in true_rows.items()}


def mean_scores(by_class: Iterable[dict[str, float]]) -> dict[str, float]:
    """Each metric's mean over the classes that define it; NaN if none does."""
    rows = list(by_class)
    defined = {name: [row[name] for row in rows if not math.isnan(row[name])] for name in METRICS}
    return {name: float(np.mean(values)) if values else math.nan for name, values in defined.items()}


def _by_label(images: Sequence[np.ndarray], dtype: np.dtype) -> dict[int, np.ndarray]:
    rows = np.concatenate([np.zeros(0, dtype), *images])
    rows["image"] = np.repeat(np.arange(1, len(images) + 1), [len(part) for part in images])
    rows = rows[np.argsort(rows["label"], kind="stable")]
    labels, starts = np.unique(rows["label"], return_index=True)
    return dict(zip(labels.tolist(), np.split(rows, starts)[1:], strict=True))


def _score(truth: np.ndarray, found: np.ndarray) -> dict[str, float]:
    from faster_coco_eval import COCO, COCOeval_faster

    images = [{"id": image} for image in np.union1d(truth["image"], found["image"]).tolist()]
    parts = (
        _annotations(truth, area=truth["area"], iscrowd=truth["crowd"].astype(int)),
        _annotations(found, area=area(found["box"]), score=found["score"]),
    )
    sets = [COCO({"images": images, "categories": [{"id": 1}], "annotations": part}) for part in parts]
    evaluator = COCOeval_faster(*sets, "bbox", print_function=lambda *_: None)
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"][:, :, 0, :, -1].mean(1)  # [IoU threshold, size]
    recall = evaluator.eval["recall"][:, 0].mean(0)  # [size, most detections]
    overall = precision[:, 0]
    values = [overall.mean(), overall[0], overall[5], *precision[:, 1:].mean(0), *recall[0], *recall[1:, -1]]
    return {name: float(v) if v >= 0 else math.nan for name, v in zip(METRICS, values, strict=True)}


def _annotations(rows: np.ndarray, **columns: np.ndarray) -> list[dict[str, Any]]:
    corners = rows["box"].astype(np.float64)
    columns |= {
        "id": np.arange(1, len(rows) + 1),  # The evaluator takes the id 0 to mean "unmatched".
        "image_id": rows["image"],
        "category_id": np.ones(len(rows), int),
        "bbox": np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]),
    }
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in values]
