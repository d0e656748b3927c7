"""Features of (x1, y1, x2, y2) boxes with inclusive corners. All are finite for the zero boxes of padding."""

import torch
from torch import Tensor

BOX_FEATURES = 9
PAIR_FEATURES = 19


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
    frame = enclosing(subjects, objects)
    origin, extent = frame[:, :2], _sides(frame)
    subject_sides, object_sides = _sides(subjects), _sides(objects)
    long_side = sizes.amax(1, keepdim=True).clamp(min=1)
    offset = (subjects[:, :2] + subjects[:, 2:] - objects[:, :2] - objects[:, 2:]) / 2
    shared = (subject_sides + object_sides - extent).clamp(min=0).prod(1, keepdim=True)
    subject_area, object_area = subject_sides.prod(1, keepdim=True), object_sides.prod(1, keepdim=True)
    corners = subjects[:, :2], subjects[:, 2:] + 1, objects[:, :2], objects[:, 2:] + 1
    return torch.cat(
        [
            *(2 * (corner - origin) / extent - 1 for corner in corners),
            (subject_sides / object_sides).log(),
            (8 * subject_sides / long_side).log(),  # Near 0 for a usual object.
            (8 * object_sides / long_side).log(),
            (offset / (subject_sides * object_sides).sqrt()).asinh(),
            shared / subject_area,
            shared / object_area,
            shared / (subject_area + object_area - shared),
        ],
        1,
    )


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
