"""The SQUAT head (selective quad attention): only the pairs that look related attend and are attended to."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.nn.packing import take_rows
from pipeline.nn.transformer import Attention, Residual, feed_forward
from pipeline.tasks.sgg.context import Graph, Logits, PairLinear, classify_objects

_PRECISION = 1_000_000


class Selection(NamedTuple):
    slots: Tensor
    """[images, most]: the best pairs' slots, best first."""
    mask: Tensor
    """[images, most]: True for the first floor(share x the image's pairs)."""
    ranks: Tensor
    """[images, slots]: each slot's place in the order."""


def select(scores: Tensor, filled: Tensor, share: float) -> Selection:
    """Each image's best share of `scores` [images, slots], in shapes that depend on no data."""
    parts = round(share * _PRECISION)  # Whole numbers, since 0.7 * 90 is just under 63 in floating point.
    order = scores.masked_fill(~filled, -torch.inf).argsort(dim=1, descending=True, stable=True)
    most = max(1, filled.shape[1] * parts // _PRECISION)
    counts = filled.sum(1, keepdim=True) * parts // _PRECISION
    return Selection(order[:, :most], torch.arange(most, device=scores.device) < counts, order.argsort(dim=1))


def _pick(grid: Tensor, slots: Tensor) -> Tensor:
    """`grid` [images, slots, width] at `slots` [images, n]."""
    first = torch.arange(len(grid), device=grid.device)[:, None] * grid.shape[1]
    return take_rows(grid.flatten(0, 1), first + slots)


def _put(grid: Tensor, values: Tensor, selection: Selection) -> Tensor:
    """`grid` with `values` [images, most, width] in the selected slots."""
    selected = selection.ranks < selection.mask.sum(1, keepdim=True)
    return torch.where(
        selected[..., None], _pick(values, selection.ranks.clamp(max=values.shape[1] - 1)), grid
    )


class _Stream(nn.Module):
    """One layer's updates of the objects, or of the chosen pairs."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_dim

        def residual(inner: nn.Module) -> Residual:
            return Residual(inner, width, config.dropout, config.pre_norm)

        self.to_self = residual(Attention(width, config.heads))
        self.to_pairs = residual(Attention(width, config.heads))
        self.to_objects = residual(Attention(width, config.heads))
        self.feed_forward = residual(feed_forward(width, config.ffn_dim))
        self.memory_norm = nn.LayerNorm(width) if config.pre_norm else nn.Identity()

    def attend(self, x: Tensor, pairs: Tensor, keys: Selection, objects: Tensor, filled: Tensor) -> Tensor:
        x = self.to_pairs(x, keys.mask, self.memory_norm(_pick(pairs, keys.slots)))
        return self.feed_forward(self.to_objects(x, filled, self.memory_norm(objects)))


class SquatHead(nn.Module):
    def __init__(self, config: Any, classes: int, predicates: int, appearance_width: int) -> None:
        super().__init__()
        hidden = config.hidden_dim
        self.shares = config.rho, config.beta, config.beta
        self.ends = PairLinear(hidden, config.mlp_dim)
        self.pair_input = nn.Sequential(nn.ReLU(), nn.Linear(config.mlp_dim, hidden), nn.LayerNorm(hidden))
        self.scorers = nn.ModuleList(
            nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1)) for _ in self.shares
        )
        self.pair_layers = nn.ModuleList(_Stream(config) for _ in range(config.num_decoder))
        self.object_layers = nn.ModuleList(_Stream(config) for _ in range(config.num_decoder))
        self.norm = nn.LayerNorm(hidden) if config.pre_norm else nn.Identity()
        self.object_classifier = nn.Linear(hidden, classes) if config.protocol == "sgcls" else None
        self.classifier = nn.Linear(hidden, predicates)

    def forward(self, graph: Graph) -> Logits:
        rows = self.pair_input(self.ends(graph.nodes, graph.nodes, graph.ends) + graph.unions)
        scores = torch.cat([scorer(rows) for scorer in self.scorers], 1)
        chosen, keys_for_pairs, keys_for_objects = (
            select(column, graph.pairs.filled, share)
            for column, share in zip(graph.pairs.to_grid(scores.detach()).unbind(2), self.shares, strict=True)
        )
        pairs, objects, filled = (
            graph.pairs.to_grid(rows),
            graph.objects.to_grid(graph.nodes),
            graph.objects.filled,
        )
        refined = _pick(pairs, chosen.slots)
        pair_layer: Any
        object_layer: Any
        for pair_layer, object_layer in zip(self.pair_layers, self.object_layers, strict=True):
            refined, objects = pair_layer.to_self(refined, chosen.mask), object_layer.to_self(objects, filled)
            pairs = _put(pairs, refined, chosen)
            refined, objects = (
                pair_layer.attend(refined, pairs, keys_for_pairs, objects, filled),
                object_layer.attend(objects, pairs, keys_for_objects, objects, filled),
            )
        predicate_logits = self.classifier(self.norm(graph.pairs.to_rows(_put(pairs, refined, chosen))))
        context = self.norm(graph.objects.to_rows(objects))
        object_logits, labels = classify_objects(self.object_classifier, context, graph.labels)
        return Logits(predicate_logits, labels, object_logits, scores)
