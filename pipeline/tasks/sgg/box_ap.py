"""COCO average precision of the detections that sgdet starts from."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.tasks.sgg.scenes import Scene, make_detections


def box_ap(scenes: Sequence[Scene]) -> dict[str, float]:
    """Means over the classes that have true boxes, which are scored one at a time to save memory."""
    classes = sorted({label for scene in scenes for label in scene.labels.tolist()})
    precisions = np.array([_class_precision(scenes, label) for label in classes])
    if not classes:
        return {"box_AP": math.nan, "box_AP50": math.nan}
    return {"box_AP": float(precisions.mean()), "box_AP50": float(precisions[:, 0].mean())}


def _class_precision(scenes: Sequence[Scene], label: int) -> np.ndarray:
    """The class's average precision at the IoU thresholds 0.5, 0.55, ..., 0.95."""
    from faster_coco_eval import COCO, COCOeval_faster

    truth: list[dict[str, Any]] = []
    found: list[dict[str, Any]] = []
    for image_id, scene in enumerate(scenes, start=1):
        boxes, labels, scores = scene.detections or make_detections()
        truth.extend(_annotation(image_id, box) for box in scene.boxes[scene.labels == label].tolist())
        for box, score in zip(boxes[labels == label].tolist(), scores[labels == label].tolist(), strict=True):
            found.append(_annotation(image_id, box) | {"score": score})
    if not found:
        return np.zeros(10)
    images = [{"id": image_id} for image_id in sorted({record["image_id"] for record in truth + found})]
    # The evaluator takes the id 0 to mean "unmatched".
    numbered = ([record | {"id": i} for i, record in enumerate(part, start=1)] for part in (truth, found))
    sets = [COCO({"images": images, "categories": [{"id": 1}], "annotations": part}) for part in numbered]
    evaluator = COCOeval_faster(*sets, "bbox", print_function=lambda *_: None)
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval["precision"][:, :, 0, 0, -1].mean(1)  # All areas, up to 100 detections.


def _annotation(image_id: int, box: Sequence[float]) -> dict[str, Any]:
    width, height = box[2] - box[0], box[3] - box[1]
    bbox = [box[0], box[1], width, height]
    return {"image_id": image_id, "category_id": 1, "bbox": bbox, "area": width * height, "iscrowd": 0}
