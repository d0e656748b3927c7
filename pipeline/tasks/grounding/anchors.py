"""Anchors, the box coder and ATSS assignment. Corners are inclusive here: a box is x2 - x1 + 1 wide."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FINEST_STRIDE = 8
MAX_LEVELS = 5
CANDIDATES = 9
_CENTRE_WEIGHT, _SIZE_WEIGHT = 10.0, 5.0
_MAX_LOG_GROWTH = math.log(1000 / 16)
_INSIDE = 0.01


class Grid(NamedTuple):
    """One square anchor for each cell of each level, ordered by level, row and column."""

    levels: int
    anchor_scale: float
    """An anchor's side, in strides."""

    @property
    def strides(self) -> list[int]:
        return [FINEST_STRIDE * 2**level for level in range(self.levels)]

    def shapes(self, height: int, width: int) -> list[tuple[int, int]]:
        return [(-(-height // stride), -(-width // stride)) for stride in self.strides]

    def counts(self, height: int, width: int) -> list[int]:
        return [rows * columns for rows, columns in self.shapes(height, width)]

    def anchors(self, height: int, width: int) -> Tensor:
        """[anchors, 4], shared between calls."""
        return _anchors(self, height, width)


@functools.lru_cache(maxsize=32)
def _anchors(grid: Grid, height: int, width: int) -> Tensor:
    levels = []
    for stride, (rows, columns) in zip(grid.strides, grid.shapes(height, width), strict=True):
        cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        levels.append(_corners((cells + 0.5) * stride - 0.5, torch.tensor(grid.anchor_scale * stride)))
    return torch.cat(levels)


def decode(deltas: Tensor, anchors: Tensor) -> Tensor:
    """Boxes [..., 4] from each one's shift and growth relative to its anchor."""
    sides = _sides(anchors)
    growth = (deltas[..., 2:] / _SIZE_WEIGHT).clamp(max=_MAX_LOG_GROWTH).exp()
    return _corners(_centres(anchors) + deltas[..., :2] / _CENTRE_WEIGHT * sides, growth * sides)


def assign(boxes: Tensor, anchors: Tensor, counts: Sequence[int]) -> Tensor:
    """ATSS. For each anchor, the index of the box [n, 4] that it must find, or -1.

    Only each box's few candidates are compared with it, and the result's shape depends on the anchors alone.
    """
    matched = torch.full((len(anchors),), -1)
    if not len(boxes):
        return matched
    points, nearest, start = _centres(anchors), [], 0
    for level in points.split(list(counts)):
        distances = torch.cdist(_centres(boxes), level, compute_mode="donot_use_mm_for_euclid_dist")
        nearest.append(start + distances.topk(min(CANDIDATES, len(level)), largest=False).indices)
        start += len(level)
    candidates = torch.cat(nearest, dim=1)  # [n, candidates]
    own, theirs = boxes[:, None], anchors[candidates]
    low, high = torch.maximum(own[..., :2], theirs[..., :2]), torch.minimum(own[..., 2:], theirs[..., 2:])
    shared = (high - low + 1).clamp(min=0).prod(-1)
    iou = shared / (_sides(own).prod(-1) + _sides(theirs).prod(-1) - shared)
    # Without the coarse levels' low IoUs, mean + deviation can exceed every candidate's. Zeros stand in.
    spread = F.pad(iou, (0, CANDIDATES * (MAX_LEVELS - len(counts))))
    threshold = spread.mean(1, keepdim=True) + spread.std(1, keepdim=True)
    inside = torch.cat(_margins(points[candidates], own), dim=-1).amin(-1) > _INSIDE
    claims = torch.full((len(boxes), len(anchors)), -1.0)
    best, box = claims.scatter_(1, candidates, iou.where((iou >= threshold) & inside, -1)).max(0)
    return box.where(best >= 0, matched)


def centerness(anchors: Tensor, boxes: Tensor) -> Tensor:
    """1 where an anchor's centre is its box's, falling to 0 at the box's sides."""
    before, after = _margins(_centres(anchors), boxes)
    return (torch.minimum(before, after) / torch.maximum(before, after)).prod(-1).sqrt()


def _margins(points: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    return points - boxes[..., :2], boxes[..., 2:] - points


def _centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def _sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2] + 1


def _corners(centres: Tensor, sides: Tensor) -> Tensor:
    return torch.cat([centres - (sides - 1) / 2, centres + (sides - 1) / 2], dim=-1)
