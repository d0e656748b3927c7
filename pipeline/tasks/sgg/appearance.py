"""Box and union features, from feature maps pooled by RoIAlign."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torchvision.ops import roi_align

from pipeline.data.padding import pad_to
from pipeline.nn.packing import Packing
from pipeline.nn.transformer import mlp
from pipeline.tasks.sgg.geometry import enclosing, pair_masks

Maps = Sequence[Sequence[Tensor]]
"""For each image and level: [channels, height, width]."""

_PAIRS_AT_ONCE = 512


@dataclass(frozen=True)
class Pooler:
    """Pools boxes to [boxes, channels of all levels, resolution, resolution]. It has no weights."""

    strides: Sequence[int]
    resolution: int
    sampling_ratio: int
    image_size: int

    def box_rois(self, maps: Maps, batch: Mapping[str, Any]) -> Iterator[Tensor]:
        """For each image, its objects, each pooled on the level that suits its size; 0 on the others."""
        boxes = self._resized(batch, maps[0][0].device)
        strides = torch.tensor(self.strides, device=boxes.device)
        sides = (boxes[:, 2:] - boxes[:, :2] + 1).prod(1).sqrt()
        suited = torch.floor(4 + torch.log2(sides / 224 + 1e-6))
        chosen = ((strides.log2() <= suited[:, None]).sum(1) - 1).clamp(min=0)
        for levels, rows in zip(maps, _spans(batch["objects"]), strict=False):
            pooled = self._pool(levels, boxes[rows])
            yield torch.cat(
                [rois * (chosen[rows] == i)[:, None, None, None] for i, rois in enumerate(pooled)], 1
            )

    def union_rois(self, maps: Maps, batch: Mapping[str, Any]) -> Iterator[tuple[Tensor, slice]]:
        """Piece by piece, the pairs' enclosing boxes pooled on every level, with the rows of those pairs."""
        boxes = self._resized(batch, maps[0][0].device)
        unions = enclosing(*boxes[batch["ends"].to(boxes.device)].unbind(1))
        for levels, rows in zip(maps, _spans(batch["pairs"]), strict=False):
            for start in range(rows.start, max(rows.stop, rows.start + 1), _PAIRS_AT_ONCE):
                piece = slice(start, min(start + _PAIRS_AT_ONCE, rows.stop))
                yield torch.cat(self._pool(levels, unions[piece]), 1), piece

    def _resized(self, batch: Mapping[str, Any], device: torch.device) -> Tensor:
        zoom = self.image_size / batch["sizes"].amax(1, keepdim=True).clamp(min=1)
        return (batch["boxes"] * zoom).to(device)

    def _pool(self, levels: Sequence[Tensor], boxes: Tensor) -> list[Tensor]:
        return [
            roi_align(
                level[None].float(), [boxes], self.resolution, 1 / stride, self.sampling_ratio, aligned=False
            )
            for level, stride in zip(levels, self.strides, strict=True)
        ]


def _spans(packing: Packing) -> list[slice]:
    """The rows of each image."""
    stops = packing.filled.sum(1).cumsum(0).tolist()
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


class Appearance(nn.Module):
    """Turns pooled feature maps into vectors of width `model.mlp_dim`."""

    def __init__(self, config: Any, strides: Sequence[int], channels: Sequence[int]) -> None:
        super().__init__()
        self.pooler = Pooler(
            tuple(strides), config.pooler_resolution, config.sampling_ratio, config.image_size
        )
        width, half = config.roi_channels, (config.roi_channels + 1) // 2
        widths = width * config.pooler_resolution**2, config.mlp_dim, config.mlp_dim
        # A box fills only its own level's channels, so this is one projection for each level.
        self.lateral = nn.Linear(sum(channels), width)
        self.box_mlp = mlp(*widths)
        self.union_conv = nn.Conv2d(sum(channels), width, 3, padding=1)
        # Without BatchNorm, whose statistics would depend on the padding.
        self.mask_net = nn.Sequential(
            nn.Conv2d(2, half, 7, stride=2, padding=3),
            nn.ReLU(),
            nn.MaxPool2d(3, stride=2, padding=1),
            nn.Conv2d(half, width, 3, padding=1),
        )
        self.union_mlp = mlp(*widths)
        # Whole vectors are dropped, so that a small data set is not learnt by its pictures alone.
        self.dropout = nn.Dropout1d(config.appearance_dropout)

    def forward(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """([objects, width], [pairs, width])"""
        pair_boxes = batch["boxes"][batch["ends"]]
        if "maps" not in batch:
            boxes, unions = self._boxes(batch["box_rois"]), self._unions(batch["union_rois"], pair_boxes)
            return self.dropout(boxes), self.dropout(unions)
        boxes = self._boxes(torch.cat(list(self.pooler.box_rois(batch["maps"], batch))))
        pieces = self.pooler.union_rois(batch["maps"], batch)
        unions = torch.cat([self._unions(rois, pair_boxes[rows]) for rois, rows in pieces])
        return pad_to(boxes, batch["labels"].shape), pad_to(unions, pair_boxes.shape[:1])

    def _boxes(self, rois: Tensor) -> Tensor:
        return self.box_mlp(self.lateral(rearrange(rois, "n c h w -> n h w c")).flatten(1))

    def _unions(self, rois: Tensor, pair_boxes: Tensor) -> Tensor:
        masks = pair_masks(pair_boxes[:, 0], pair_boxes[:, 1], side=4 * self.pooler.resolution - 1)
        return self.union_mlp((self.union_conv(rois) + self.mask_net(masks)).relu().flatten(1))
