"""Arithmetic on arrays of (x1, y1, x2, y2) boxes."""

from collections.abc import Sequence

import numpy as np

from pipeline.core.errors import InputError


def inclusive_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """IoU [n, m] with inclusive corners: a box is x2 - x1 + 1 wide."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    shared = (_intersection_sides(first, second) + 1).clip(0).prod(-1)
    areas = [(boxes[:, 2:] - boxes[:, :2] + 1).prod(-1) for boxes in (first, second)]
    return shared / (areas[0][:, None] + areas[1][None, :] - shared)


def plain_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """IoU [n, m] where a box is x2 - x1 wide. Two boxes without area have 0."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    shared = _intersection_sides(first, second).clip(0).prod(-1)
    union = area(first)[:, None] + area(second)[None, :] - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(-1)


def candidate_pairs(boxes: np.ndarray, overlap_only: bool = False) -> np.ndarray:
    """bool [n, n]: the ordered pairs of different boxes, or only those that share some area."""
    different = ~np.eye(len(boxes), dtype=bool)
    return different & (_intersection_sides(boxes, boxes) > 0).all(-1) if overlap_only else different


def clip(boxes: np.ndarray, width: int, height: int) -> np.ndarray:
    return boxes.clip(0, np.array([width, height, width, height], np.float32) - 1)


def checked(corners: Sequence[float], layout: str) -> tuple[float, float, float, float]:
    x1, y1, x2, y2 = corners
    if x2 < x1 or y2 < y1:
        raise InputError(f"the box has a negative width or height. It should be {layout}.")
    return x1, y1, x2, y2


def from_xywh(x: float, y: float, width: float, height: float) -> tuple[float, float, float, float]:
    return checked((x, y, x + width, y + height), "[x, y, width, height]")


def enclosing(points: Sequence[Sequence[float]]) -> tuple[float, float, float, float]:
    """The box around (x, y) points."""
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def _intersection_sides(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first[:, None, 2:], second[None, :, 2:]) - np.maximum(
        first[:, None, :2], second[None, :, :2]
    )
