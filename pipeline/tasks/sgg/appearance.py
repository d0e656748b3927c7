"""Box and union features, from feature maps pooled by RoIAlign."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.data.padding import round_up
from pipeline.nn.packing import take_rows
from pipeline.nn.transformer import mlp
from pipeline.tasks.sgg.geometry import pair_masks
from pipeline.tasks.sgg.pooling import Pooler, unordered

_UNIONS_AT_ONCE = 512
_OVERFLOW_CHANCE = 1e-15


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
        # A gate starts shut, and weight decay keeps it narrow. sgcls has nothing else to tell classes by.
        gated, gates_boxes = config.appearance_gate, config.appearance_gate and config.protocol != "sgcls"
        self.box_gate = nn.Parameter(torch.zeros(config.mlp_dim)) if gates_boxes else None
        self.union_gate = nn.Parameter(torch.zeros(config.mlp_dim)) if gated else None

    def forward(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """([objects, width], [pairs, width])"""
        boxes, unions = self._ungated(batch)
        return (
            boxes if self.box_gate is None else boxes * self.box_gate,
            unions if self.union_gate is None else unions * self.union_gate,
        )

    def _ungated(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        pair_boxes = batch["boxes"][batch["ends"]]
        if "maps" in batch:
            return self._from_maps(batch, pair_boxes)
        boxes = self.dropout(self._boxes(batch["box_rois"]))
        return boxes, self._dropped_unions(batch["union_rois"], pair_boxes)

    def _from_maps(self, batch: Mapping[str, Any], pair_boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Pools the unions in pieces, each union once for both directions of its pair."""
        atlas = self.pooler.atlas(batch["maps"], batch)
        ends, of_pair = unordered(batch["ends"], len(atlas.boxes))
        order = of_pair.argsort(stable=True)
        counts = (of_pair // _UNIONS_AT_ONCE).bincount().tolist()
        vectors = []
        for piece, rows in zip(ends.split(_UNIONS_AT_ONCE), order.split(counts), strict=True):
            seen = self._convolved(self.pooler.union_rois(atlas, piece))
            seen = take_rows(seen.flatten(1), of_pair[rows] % _UNIONS_AT_ONCE).view(-1, *seen.shape[1:])
            vectors.append(self._unions(seen, pair_boxes[rows]))
        box_rois, _ = self.pooler.rois(atlas, ends[:0])
        return self._boxes(box_rois), take_rows(torch.cat(vectors), order.argsort())

    def _dropped_unions(self, rois: Tensor, pair_boxes: Tensor) -> Tensor:
        """The unions' vectors after dropout. It draws first, so most of those it drops are never made."""
        room = _room_for_kept(len(rois), self.dropout.p if self.dropout.training else 0)
        if room >= len(rois):
            return self.dropout(self._unions(self._convolved(rois), pair_boxes))
        scales = self.dropout(rois.new_ones(len(rois), 1))
        kept = (scales[:, 0] > 0).long()
        rows = kept.argsort(descending=True, stable=True)[:room]
        vectors = self._unions(self._convolved(rois.index_select(0, rows)), pair_boxes[rows])
        return take_rows(vectors, (kept.cumsum(0) - 1) % room) * scales.to(vectors.dtype)

    def _boxes(self, rois: Tensor) -> Tensor:
        return self.box_mlp(self.lateral(rois).flatten(1))

    def _convolved(self, rois: Tensor) -> Tensor:
        """[n, r, r, channels of all levels] -> [n, r, r, width]"""
        return self.union_conv(rois.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def _unions(self, convolved: Tensor, pair_boxes: Tensor) -> Tensor:
        masks = pair_masks(pair_boxes[:, 0], pair_boxes[:, 1], side=4 * self.pooler.resolution - 1)
        first, relu, pool, second = self.mask_net
        # A maximum and a ReLU commute. Pooling is several times faster with the channels last.
        outlines = second(relu(pool(first(masks).contiguous(memory_format=torch.channels_last))))
        return self.union_mlp((convolved.permute(0, 3, 1, 2) + outlines).relu().flatten(1))


def _room_for_kept(rows: int, rate: float) -> int:
    """How many of `rows` dropout can be taken to keep at most, by Hoeffding's bound.

    A number that depends on no draw lets the step be compiled.
    """
    margin = math.sqrt(rows * math.log(1 / _OVERFLOW_CHANCE) / 2)
    return round_up(math.ceil(rows * (1 - rate) + margin), 16)
