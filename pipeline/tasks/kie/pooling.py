"""RoIAlign and RoIPool over each page's boxes, also where the gradient must repeat to the bit."""

import torch
from torch import Tensor
from torchvision.ops import roi_align, roi_pool

from pipeline.nn.determinism import must_be_deterministic

# RoIAlign's samples in one bin lie over half a cell apart, so at most four reach a cell. One is spare.
_SAMPLES_NEAR_A_CELL = 5


def pool_boxes(maps: Tensor, boxes: Tensor, resolution: int, pooling: str) -> Tensor:
    """Maps [docs, channels, h, w] -> [docs * boxes, channels, resolution, resolution].

    Args:
        boxes: [docs, boxes, 4]: left, top, right and bottom, in cells of the map.
        pooling: "align" or "pool".
    """
    if must_be_deterministic(maps):
        return (_align_by_products if pooling == "align" else _pool_by_gathering)(maps, boxes, resolution)
    return (roi_align if pooling == "align" else roi_pool)(maps, _rois(boxes), resolution)


def _rois(boxes: Tensor) -> Tensor:
    pages = torch.arange(len(boxes), device=boxes.device, dtype=boxes.dtype)
    return torch.cat([pages[:, None, None].expand(*boxes.shape[:2], 1), boxes], dim=-1).flatten(0, 1)


def _pool_by_gathering(maps: Tensor, boxes: Tensor, resolution: int) -> Tensor:
    """The kernel only finds each bin's largest cell, or -1 in an empty bin; `gather` takes the gradient."""
    _, cells = torch.ops.torchvision.roi_pool(maps.detach(), _rois(boxes), 1.0, resolution, resolution)
    cells = cells.long().unflatten(0, boxes.shape[:2]).transpose(1, 2)  # [docs, channels, boxes, bins, bins]
    largest = maps.flatten(2).gather(2, cells.clamp(min=0).flatten(2)).view(cells.shape)
    return largest.masked_fill(cells < 0, 0).transpose(1, 2).flatten(0, 1)


def _align_by_products(maps: Tensor, boxes: Tensor, resolution: int) -> Tensor:
    """RoIAlign samples a grid bilinearly, so it is one matrix product for each axis."""
    left, top, right, bottom = boxes.unbind(-1)
    rows = _bin_weights(top, bottom, resolution, maps.shape[2])
    columns = _bin_weights(left, right, resolution, maps.shape[3])
    strips = torch.einsum("dbph,dchw->dbpcw", rows, maps)
    return torch.einsum("dbpcw,dbqw->dbcpq", strips, columns).flatten(0, 1)


def _bin_weights(start: Tensor, stop: Tensor, bins: int, size: int) -> Tensor:
    """[docs, boxes, bins, size]: each cell's share in each bin's mean, along one axis."""

    def counting(length: int) -> Tensor:
        return torch.arange(length, device=start.device, dtype=start.dtype)

    start, stop = start[..., None, None, None], stop[..., None, None, None]
    bin_size = (stop - start).clamp(min=1) / bins
    samples = bin_size.ceil()
    spacing, cells = bin_size / samples, counting(size)[:, None]
    first = start + counting(bins)[:, None, None] * bin_size + spacing / 2
    near = ((cells - 1 - first) / spacing).floor().clamp(min=0) + counting(_SAMPLES_NEAR_A_CELL)
    places = first + near * spacing
    # A sample up to one cell off the map reads the map's edge, and one further off reads 0.
    counts = (near < samples) & (places >= -1) & (places <= size)
    weights = (1 - (places.clamp(0, size - 1) - cells).abs()).clamp(min=0)
    return (weights * counts / samples).sum(-1)
