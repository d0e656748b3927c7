"""Scores, for each pair of boxes, whether an entity of the one goes on in the other."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.tasks.kie.geometry import LINK_RELATIONS

_IMPOSSIBLE = -1e4


class LinkHead(nn.Module):
    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__()
        self.ends = nn.Sequential(nn.Dropout(dropout), nn.Linear(inputs, 2 * width))
        self.relation = nn.Linear(LINK_RELATIONS, width, bias=False)
        self.score = nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU(), last := nn.Linear(width, 1))
        nn.init.constant_(last.bias, -4.0)  # Few pairs are linked.

    def forward(self, nodes: Tensor, batch: Mapping[str, Any]) -> Tensor:
        """Nodes [docs, boxes, inputs] -> scores [docs, from, to]. To have no link scores 0."""
        sources, targets = self.ends(nodes).chunk(2, dim=-1)
        hidden = sources[:, :, None] + targets[:, None] + self.relation(batch["link_relations"])
        mask = batch["box_mask"]
        others = ~torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)
        scores = self.score(hidden)[..., 0].to(self.relation.weight.dtype)
        return scores.masked_fill(~(mask[:, :, None] & mask[:, None] & others), _IMPOSSIBLE)


def _choices(scores: Tensor) -> Tensor:
    """Log probabilities [docs, boxes, 2, 1 + boxes] of each box's next and previous box. 0 is none."""
    return F.pad(torch.stack([scores, scores.mT], dim=2), (1, 0)).log_softmax(-1)


def link_loss(scores: Tensor, links: Tensor) -> Tensor:
    """[docs]: the cross-entropy of `links` [docs, boxes, 2]. A padding box is sure of having none."""
    return -_choices(scores).gather(3, links[..., None]).sum((1, 2, 3)) / 2


def link_probabilities(scores: Tensor) -> Tensor:
    """[docs, from, to]: the geometric mean of how likely each end is to choose the other."""
    onward, back = _choices(scores)[..., 1:].unbind(2)
    return ((onward + back.mT) / 2).exp()
