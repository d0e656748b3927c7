"""RoIAlign for a whole batch at once.

A bin of a pooled box is a weighted sum of a few cells of a feature map. With the cells of all of a batch's
maps as the rows of one table, `embedding_bag` forms all those sums in one call, along whole rows of
channels. The result is that of torchvision's `roi_align` with `aligned=False`, which takes one channel at a
time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.tasks.sgg.geometry import enclosing

Maps = Sequence[Sequence[Tensor]]
"""For each image and level: [height, width, channels]."""

_CELLS_AT_ONCE = 2**22


class Atlas(NamedTuple):
    """A batch's feature maps, and where its objects lie on them."""

    tables: list[Tensor]
    """For each level, float32 [cells of all images, channels]."""
    places: Tensor
    """int32 [levels, objects, 3]: the width and height of the object's map, and its first row there."""
    boxes: Tensor
    """[objects, 4], in pixels of the resized image."""


@dataclass(frozen=True)
class Pooler:
    """Pools boxes to [boxes, resolution, resolution, channels of all levels]. It has no weights.

    An object is pooled on the level that suits its size, and is 0 on the others.
    """

    strides: Sequence[int]
    resolution: int
    sampling_ratio: int
    image_size: int

    def atlas(self, maps: Maps, batch: Mapping[str, Any]) -> Atlas:
        device, tables, places = maps[0][0].device, [], []
        for level in zip(*maps, strict=True):
            cells = [one.flatten(0, 1) for one in level]
            counts = [len(one) for one in cells]
            tables.append(torch.empty(sum(counts), cells[0].shape[1], dtype=torch.float32, device=device))
            torch._foreach_copy_(tables[-1].split(counts), cells)
            firsts = accumulate(counts, initial=0)
            places.append([(*one.shape[1::-1], first) for one, first in zip(level, firsts, strict=False)])
        images = batch["objects"].example.to(device)
        zoom = self.image_size / batch["sizes"].amax(1, keepdim=True).clamp(min=1)
        return Atlas(
            tables,
            torch.tensor(places, dtype=torch.int32, device=device)[:, images],
            (batch["boxes"] * zoom).to(device),
        )

    def rois(self, atlas: Atlas, ends: Tensor) -> tuple[Tensor, Tensor]:
        """The objects and the unions of the pairs `ends`, pooled in one pass."""
        objects = torch.arange(len(atlas.boxes), device=ends.device)
        pooled = self.union_rois(atlas, torch.cat([objects[:, None].expand(-1, 2), ends]))
        return pooled[: len(objects)] * self._own_channels(atlas)[:, None, None], pooled[len(objects) :]

    def union_rois(self, atlas: Atlas, ends: Tensor) -> Tensor:
        """The enclosing boxes of the pairs `ends` [pairs, 2], pooled on every level."""
        places = atlas.places[:, ends[:, 0]].mT.contiguous()[:, :, None, None]
        cells, weights = self._taps(places[:, :2], enclosing(*atlas.boxes[ends].unbind(1)))
        across, down = cells[:, 0], cells[:, 1] * places[:, 0] + places[:, 2]
        levels, side, taps, count = across.shape
        at_once = max(1, _CELLS_AT_ONCE // (levels * (side * taps) ** 2))
        pieces = []
        for start in range(0, count, at_once):
            part = slice(start, start + at_once)
            bags = _crossed(torch.add, down[..., part], across[..., part])
            shares = _crossed(torch.mul, weights[:, 1, ..., part], weights[:, 0, ..., part])
            sums = [
                F.embedding_bag(bag, table, mode="sum", per_sample_weights=share)
                for table, bag, share in zip(atlas.tables, bags, shares, strict=True)
            ]
            pieces.append(torch.cat(sums, 1))
        return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(count, side, side, -1)

    def _own_channels(self, atlas: Atlas) -> Tensor:
        """[objects, channels of all levels]: 1 for the level that suits the object's size, else 0."""
        boxes = atlas.boxes
        strides = torch.tensor(self.strides, device=boxes.device)
        sides = (boxes[:, 2:] - boxes[:, :2] + 1).prod(1).sqrt()
        suited = torch.floor(4 + torch.log2(sides / 224 + 1e-6))
        chosen = ((strides.log2() <= suited[:, None]).sum(1) - 1).clamp(min=0)
        levels = [level for level, table in enumerate(atlas.tables) for _ in range(table.shape[1])]
        return (chosen[:, None] == torch.tensor(levels, device=boxes.device)).float()

    def _taps(self, sizes: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Along each axis, the cells that a bin reads and their weights: [levels, x or y, bins, taps, boxes].

        Each sample of a bin has two taps, the cells on either side of it. The boxes are the last axis, so
        that each operation runs along whole vectors. `sizes` are the maps': [levels, x or y, 1, 1, boxes].
        """
        scales = torch.tensor([1 / stride for stride in self.strides], device=boxes.device)
        corners = boxes.T.contiguous() * scales[:, None, None]
        start, stop = corners[:, :, None, None].chunk(2, dim=1)
        last = sizes.float() - 1
        step = (stop - start).clamp(min=1) / self.resolution
        samples = torch.full_like(step, self.sampling_ratio) if self.sampling_ratio else step.ceil()
        bins = torch.arange(self.resolution, device=boxes.device)[:, None, None]
        sample = torch.arange(self.sampling_ratio or int(samples.max()), device=boxes.device)[:, None]
        position = start + bins * step + (sample + 0.5) * step / samples
        counted = (sample < samples) & (position >= -1) & (position <= last + 1)
        position = position.clamp(min=0).minimum(last)
        low, weight = position.floor(), counted / samples
        upper = (position - low) * weight
        cells, weights = torch.cat([low, (low + 1).minimum(last)], 3), torch.cat([weight - upper, upper], 3)
        return cells.int(), weights.float()


def _crossed(combine_fn: Callable[[Tensor, Tensor], Tensor], down: Tensor, across: Tensor) -> Tensor:
    """From two [levels, bins, taps, boxes] to [levels, boxes x bins x bins, taps x taps]."""
    levels, _, taps, boxes = down.shape
    crossed = combine_fn(down[:, :, None, :, None], across[:, None, :, None])
    return crossed.reshape(levels, -1, boxes).mT.contiguous().view(levels, -1, taps**2)


def unordered(ends: Tensor, objects: int) -> tuple[Tensor, Tensor]:
    """The distinct pairs of `ends` [pairs, 2] whatever their direction, and each pair's row among them.

    Both directions have the same enclosing box, so it is pooled once.
    """
    first, second = ends.unbind(1)
    keys, rows = (first.minimum(second) * objects + first.maximum(second)).unique(return_inverse=True)
    return torch.stack([keys // objects, keys % objects], 1), rows
