"""COCO average precision of the detections that sgdet starts from."""

from collections.abc import Sequence

from pipeline.data.coco_scores import class_scores, found_boxes, mean_scores, true_boxes
from pipeline.tasks.sgg.scenes import Scene, make_detections


def box_ap(scenes: Sequence[Scene]) -> dict[str, float]:
    """Means over the classes that have true boxes."""
    truth = [true_boxes(scene.boxes, scene.labels) for scene in scenes]
    found = [found_boxes(*(scene.detections or make_detections())) for scene in scenes]
    means = mean_scores(class_scores(truth, found).values())
    return {"box_AP": means["AP"], "box_AP50": means["AP50"]}
