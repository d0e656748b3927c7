"""The Transformer context head, and what every head takes and returns."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.nn.packing import Packing, take_rows
from pipeline.nn.transformer import PackedEncoder


class Graph(NamedTuple):
    """A batch's objects and pairs, packed."""

    objects: Packing
    pairs: Packing
    ends: Tensor
    """[pairs, 2]: rows of the subject and of the object."""
    labels: Tensor | None
    """[objects]; None when the head has to predict them."""
    appearance: Tensor
    """[objects, width]; the width is 0 without images."""
    nodes: Tensor
    """[objects, hidden]: appearance, position and, if given, label."""
    unions: Tensor
    """[pairs, mlp_dim]"""


class Logits(NamedTuple):
    predicates: Tensor
    """[pairs, predicates]"""
    labels: Tensor
    """[objects]: as given, or predicted."""
    objects: Tensor | None = None
    """[objects, classes], when the labels are predicted."""
    selection: Tensor | None = None
    """[pairs, 3]: SQUAT's scores for whether a pair is related."""
    ensemble: Tensor | None = None
    """[members, pairs, predicates]"""


def classify_objects(
    classifier: nn.Module | None, context: Tensor, given: Tensor | None
) -> tuple[Tensor | None, Tensor]:
    """(object logits, labels): the given labels, or else the best class that is not the background."""
    if given is not None:
        return None, given
    assert classifier is not None
    logits = classifier(context)
    return logits, logits[:, 1:].argmax(1) + 1


class PairLinear(nn.Module):
    """A linear layer over [subject, object], computed once for each object instead of once for each pair."""

    def __init__(self, width: int, output_width: int) -> None:
        super().__init__()
        self.subject = nn.Linear(width, output_width)
        self.object = nn.Linear(width, output_width, bias=False)

    def forward(self, subjects: Tensor, objects: Tensor, ends: Tensor) -> Tensor:
        """Rows [objects, width] for each role, and `ends` [pairs, 2] -> [pairs, output width]."""
        return take_rows(self.subject(subjects), ends[:, 0]) + take_rows(self.object(objects), ends[:, 1])


class TransformerHead(nn.Module):
    """logits = W1 (W2 c * u) + W3 c, where c joins the two objects' contexts and u is their union."""

    def __init__(self, config: Any, classes: int, predicates: int, appearance_width: int) -> None:
        super().__init__()
        hidden = config.hidden_dim
        encoder = partial(
            PackedEncoder,
            hidden,
            heads=config.heads,
            ffn_width=config.ffn_dim,
            dropout=config.dropout,
            pre_norm=config.pre_norm,
        )
        self.object_context = encoder(layers=config.object_layers)
        self.object_classifier = nn.Linear(hidden, classes) if config.protocol == "sgcls" else None
        self.label_embedding = nn.Embedding(classes, config.embed_dim)
        self.edge_input = nn.Linear(appearance_width + hidden + config.embed_dim, hidden)
        self.edge_context = encoder(layers=config.edge_layers)
        self.roles = nn.Linear(hidden, 2 * hidden)
        self.gate = PairLinear(hidden, config.mlp_dim)
        self.classifier = nn.Linear(config.mlp_dim, predicates)
        self.context_classifier = PairLinear(hidden, predicates)
        if config.reference_init:
            self._init_as_reference(hidden)

    def _init_as_reference(self, hidden: int) -> None:
        nn.init.normal_(self.roles.weight, std=10 / hidden**0.5)
        nn.init.xavier_normal_(self.classifier.weight)
        for pair in (self.gate, self.context_classifier):
            for half in (pair.subject, pair.object):  # Xavier's deviation for the two halves as one layer.
                nn.init.normal_(half.weight, std=(2 / (2 * hidden + half.out_features)) ** 0.5)
        for layer in (self.roles, self.classifier, self.gate.subject, self.context_classifier.subject):
            nn.init.zeros_(layer.bias)

    def forward(self, graph: Graph) -> Logits:
        context = self.object_context(graph.nodes, graph.objects)
        object_logits, labels = classify_objects(self.object_classifier, context, graph.labels)
        joined = torch.cat([graph.appearance, context, self.label_embedding(labels)], 1)
        subjects, objects = self.roles(self.edge_context(self.edge_input(joined), graph.objects)).chunk(
            2, dim=1
        )
        gated = self.classifier(self.gate(subjects, objects, graph.ends) * graph.unions)
        return Logits(gated + self.context_classifier(subjects, objects, graph.ends), labels, object_logits)
