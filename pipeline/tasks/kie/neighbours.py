"""Each box reads the nearest box to its left, to its right, above it and below it."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.nn.recurrent import take_steps
from pipeline.tasks.kie.geometry import GAP_FEATURES, SIDES


class NeighbourLayer(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Sequential(
            nn.Linear(width + SIDES * (width + GAP_FEATURES + 1), 2 * width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(2 * width, width),
        )

    def forward(self, nodes: Tensor, batch: Mapping[str, Any]) -> Tensor:
        """[docs, boxes, width] -> the same, arbitrary at padding."""
        own, neighbours = self.norm(nodes), batch["neighbours"]
        others = take_steps(own, (neighbours - 1).clamp(min=0).flatten(1)).unflatten(1, (-1, SIDES))
        sides = torch.cat([others, F.pad(batch["neighbour_gaps"], (0, 1), value=1.0)], dim=-1)
        return nodes + self.mix(torch.cat([own, (sides * (neighbours > 0)[..., None]).flatten(2)], dim=-1))
