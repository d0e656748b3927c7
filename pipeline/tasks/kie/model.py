"""PICK: an encoder of characters and pixels, a learnt graph of the boxes, and a BiLSTM with a CRF."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.nn.crf import CRF
from pipeline.nn.recurrent import BiLSTM, take_steps
from pipeline.tasks.kie import geometry
from pipeline.tasks.kie.encoder import CharacterEncoder
from pipeline.tasks.kie.graph import Graph
from pipeline.tasks.kie.links import LinkHead
from pipeline.tasks.kie.neighbours import NeighbourLayer
from pipeline.tasks.kie.tags import iob_constraints
from pipeline.tasks.kie.text_encoder import TextEncoder, TextProjection
from pipeline.tasks.kie.vocabulary import Vocabulary


class PickModel(nn.Module):
    def __init__(
        self,
        config: Any,
        vocabulary: Vocabulary,
        tags: int,
        *,
        load_weights: bool = False,
        linked: bool = False,
    ) -> None:
        """`config` is `config.model`. `load_weights` fetches a pretrained backbone's; `linked` adds links."""
        super().__init__()
        width, with_layout = config.hidden_dim, config.layout_features
        self.appearance = None
        if config.backbone != "none":
            from pipeline.tasks.kie.appearance import Appearance  # timm and torchvision are slow to import.

            self.appearance = Appearance(config, load_weights=load_weights)
        self.layout = nn.Linear(geometry.LAYOUT_FEATURES, width) if with_layout else None
        self.encoder = CharacterEncoder(config, vocabulary)
        self.graph = Graph(
            width,
            edge_width=config.graph_dim,
            learning_width=config.learning_dim,
            relations=geometry.PICK_RELATIONS + geometry.LAYOUT_RELATIONS * with_layout,
            layers=config.graph_layers,
            eta=config.eta,
            gamma=config.gamma,
            steered=with_layout,
        )
        self.lstm = BiLSTM(width, config.lstm_dim, config.lstm_layers, config.dropout)
        self.emit = nn.Linear(2 * config.lstm_dim, tags)
        self.crf = CRF(tags)
        if config.iob_prior:
            _start_from_iob(self.crf)
        self.neighbours = nn.ModuleList(
            NeighbourLayer(width, config.dropout) for _ in range(config.neighbour_layers)
        )
        self.links = (
            LinkHead(2 * config.lstm_dim + width, config.link_dim, config.dropout) if linked else None
        )
        self.text_encoder = self.text = None
        if config.text_encoder != "none":
            self.text_encoder = TextEncoder(config.text_encoder, config.text_layers)
            self.text = TextProjection(self.text_encoder.width, width, config.text_dropout)

    def forward(self, batch: Mapping[str, Any]) -> tuple[Tensor, ...]:
        """The emissions [docs, chars, tags], arbitrary at padding, and each document's graph loss.

        A model with links also gives their scores, [docs, from, to].
        """
        mask, box_mask, owners = batch["mask"], batch["box_mask"], batch["owners"]
        boxes = self.layout(batch["layout"]) if self.layout else None
        if self.appearance:
            looks = self.appearance(batch["image"], batch["boxes"], box_mask)
            boxes = looks if boxes is None else boxes + looks
        characters = self.encoder(batch, boxes)
        if self.text:
            characters = characters + self.text(batch["text"])
        members = (owners[:, None] == torch.arange(box_mask.shape[1], device=mask.device)[:, None]) & mask[
            :, None
        ]
        nodes = _box_means(characters, members)
        for layer in self.neighbours:
            nodes = layer(nodes, batch)
        convolved, graph_loss = self.graph(nodes, batch["relations"], box_mask)
        # The graph's convolutions keep nothing of a node's own state, and so nothing of its neighbours'.
        nodes = nodes + convolved if self.neighbours else convolved
        states = self.lstm(characters + take_steps(nodes, owners), mask)
        if self.links is None:
            return self.emit(states), graph_loss
        return (
            self.emit(states),
            graph_loss,
            self.links(torch.cat([_box_means(states, members), nodes], -1), batch),
        )

    def label_axes(self) -> dict[str, dict[int, str]]:
        by_tag = ("emit.weight", "emit.bias", "crf.start", "crf.end")
        axes = {name: {0: "tags"} for name in by_tag} | {"crf.transitions": {0: "tags", 1: "tags"}}
        axes["encoder.characters.weight"] = {0: "characters"}
        return axes | ({"encoder.words.weight": {0: "words"}} if self.encoder.words else {})


def _box_means(characters: Tensor, members: Tensor) -> Tensor:
    """[docs, chars, width] -> [docs, boxes, width]. `members` is bool [docs, boxes, chars]."""
    return members.to(characters.dtype) @ characters / members.sum(2, keepdim=True).clamp(min=1)


@torch.no_grad()
def _start_from_iob(crf: CRF) -> None:
    """Spans are rare, long and well-formed. Adam would take thousands of steps to learn as much."""
    entities = len(crf.start) // 2
    allowed, allowed_first = iob_constraints(entities)
    crf.transitions.copy_(-8.0 * ~allowed)
    crf.transitions[:, :entities] -= 4  # Opening a span.
    crf.transitions[:entities, -1] -= 3  # Ending it after one character.
    crf.transitions[entities:-1, -1] -= 1
    crf.start.copy_(-8.0 * ~allowed_first)
    crf.end.zero_()
