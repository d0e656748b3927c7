"""Features of (x1, y1, x2, y2) boxes with inclusive corners. All are finite for the zero boxes of padding."""

import torch
from torch import Tensor

BOX_FEATURES = 9
PAIR_FEATURES = 19
EDGE_FEATURES = 16


def enclosing(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first[:, :2].minimum(second[:, :2]), first[:, 2:].maximum(second[:, 2:])], 1)


def box_features(boxes: Tensor, sizes: Tensor) -> Tensor:
    """[n, 9]: width, height, centre, corners and area, as shares of the image's `sizes` [n, 2]."""
    sizes = sizes.clamp(min=1)
    start, stop = boxes[:, :2] / sizes, (boxes[:, 2:] + 1) / sizes
    sides = stop - start
    return torch.cat([sides, (start + stop) / 2, start, stop, sides.prod(1, keepdim=True)], 1)


def pair_features(subjects: Tensor, objects: Tensor, sizes: Tensor) -> Tensor:
    """[n, 19]: both boxes within their enclosing box, their sizes, size ratio, offset and overlap."""
    # [box, corner, x or y, n]: with the pairs last, each operation runs along whole vectors.
    corners = torch.cat([subjects.T, objects.T]).view(2, 2, 2, -1)
    start, stop = corners[:, 0], corners[:, 1] + 1
    origin = start[0].minimum(start[1])
    sides, extent = stop - start, stop[0].maximum(stop[1]) - origin
    long_side = sizes[:, 0].maximum(sizes[:, 1]).clamp(min=1)
    centres = (start + stop) / 2
    shared_sides = (sides[0] + sides[1] - extent).clamp(min=0)
    shared, areas = shared_sides[:1] * shared_sides[1:], sides[:, 0] * sides[:, 1]
    features = [
        (2 * (torch.stack([start, stop], 1) - origin) / extent - 1).flatten(0, 2),
        (sides[0] / sides[1]).log(),
        (8 * sides / long_side).log().flatten(0, 1),  # Near 0 for a usual object.
        ((centres[0] - centres[1]) / (sides[0] * sides[1]).sqrt()).asinh(),
        shared / areas,
        shared / (areas[0] + areas[1] - shared),
    ]
    return torch.cat(features).T


def edge_features(subjects: Tensor, objects: Tensor) -> Tensor:
    """[n, 16]: the gaps between the boxes' edges, their direction, overlap along each axis, and shapes."""
    corners = torch.cat([subjects.T, objects.T]).view(2, 2, 2, -1)
    start, stop = corners[:, 0], corners[:, 1] + 1
    sides, edges = stop - start, torch.stack([start, stop], 1)
    gaps = (edges[0, :, None] - edges[1, None]) / (sides[0] * sides[1]).sqrt()
    offset = (start[0] + stop[0] - start[1] - stop[1]) / 2
    shared_sides = (stop[0].minimum(stop[1]) - start[0].maximum(start[1])).clamp(min=0)
    features = [
        (4 * gaps).asinh().flatten(0, 2) / 2,
        offset / (offset.square().sum(0).sqrt() + 1),
        (2 * shared_sides / sides - 1).flatten(0, 1),
        (sides[:, 0] / sides[:, 1]).log(),
    ]
    return torch.cat(features).T


def pair_masks(subjects: Tensor, objects: Tensor, side: int) -> Tensor:
    """[n, 2, side, side]: the share of each cell of the enclosing box that each of the two covers."""
    frame = enclosing(subjects, objects)[:, None]
    boxes = torch.stack([subjects, objects], 1)
    zoom = side / _sides(frame)
    start, stop = (boxes[..., :2] - frame[..., :2]) * zoom, (boxes[..., 2:] + 1 - frame[..., :2]) * zoom
    cells = torch.arange(side, device=subjects.device)
    across, down = ((stop[..., None] - cells).clamp(0, 1) - (start[..., None] - cells).clamp(0, 1)).unbind(2)
    return down[..., :, None] * across[..., None, :]


def _sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2] + 1
