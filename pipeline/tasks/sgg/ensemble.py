"""Small predicate classifiers that see nothing but a pair's two labels and its two boxes."""

from typing import Any

import torch
from torch import Tensor, nn

from pipeline.nn.packing import take_rows


class PairEnsemble(nn.Module):
    """`model.ensemble` MLPs that share no weight, computed side by side.

    They see neither the picture nor the other objects, so they cannot learn a training scene by heart.
    """

    def __init__(self, config: Any, features: int, classes: int, predicates: int) -> None:
        super().__init__()
        members, width = config.ensemble, config.geometry_dim
        self.members = members
        self.label_embedding = nn.Embedding(classes, members * config.embed_dim)
        self.roles = _Linears(members, config.embed_dim, 2 * width)
        self.geometry = nn.Linear(features, members * width, bias=False)
        self.hidden = _Linears(members, width, width)
        self.classifier = _Linears(members, width, predicates)

    def forward(self, features: Tensor, labels: Tensor, ends: Tensor) -> Tensor:
        """Geometry [pairs, features], labels [objects] and `ends` -> logits [members, pairs, predicates]."""
        roles = self.roles(self._by_member(self.label_embedding(labels))).transpose(0, 1)
        subjects, objects = (half.flatten(1) for half in roles.chunk(2, dim=2))
        first = self.geometry(features) + take_rows(subjects, ends[:, 0]) + take_rows(objects, ends[:, 1])
        return self.classifier(self.hidden(self._by_member(first.relu())).relu())

    def _by_member(self, rows: Tensor) -> Tensor:
        """[rows, members x width] -> [members, rows, width]"""
        return rows.unflatten(1, (self.members, -1)).transpose(0, 1)


class _Linears(nn.Module):
    """A linear layer for each member: [members, rows, width] -> [members, rows, output width]."""

    def __init__(self, members: int, width: int, output_width: int) -> None:
        super().__init__()
        bound = width**-0.5
        self.weight = nn.Parameter(torch.empty(members, width, output_width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(members, 1, output_width))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, rows, self.weight)
