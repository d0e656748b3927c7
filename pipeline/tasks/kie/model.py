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
from pipeline.tasks.kie.tags import iob_constraints
from pipeline.tasks.kie.vocabulary import Vocabulary


class PickModel(nn.Module):
    def __init__(self, config: Any, vocabulary: Vocabulary, tags: int, *, load_weights: bool = False) -> None:
        """`config` is `config.model`. `load_weights` fetches a pretrained backbone's."""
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

    def forward(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """The emissions [docs, chars, tags], arbitrary at padding, and each document's graph loss."""
        mask, box_mask, owners = batch["mask"], batch["box_mask"], batch["owners"]
        boxes = self.layout(batch["layout"]) if self.layout else None
        if self.appearance:
            looks = self.appearance(batch["image"], batch["boxes"], box_mask)
            boxes = looks if boxes is None else boxes + looks
        characters = self.encoder(batch, boxes)
        members = (owners[:, None] == torch.arange(box_mask.shape[1], device=mask.device)[:, None]) & mask[
            :, None
        ]
        nodes = members.to(characters.dtype) @ characters / members.sum(2, keepdim=True).clamp(min=1)
        nodes, graph_loss = self.graph(nodes, batch["relations"], box_mask)
        return self.emit(self.lstm(characters + take_steps(nodes, owners), mask)), graph_loss

    def label_axes(self) -> dict[str, dict[int, str]]:
        by_tag = ("emit.weight", "emit.bias", "crf.start", "crf.end")
        axes = {name: {0: "tags"} for name in by_tag} | {"crf.transitions": {0: "tags", 1: "tags"}}
        axes["encoder.characters.weight"] = {0: "characters"}
        return axes | ({"encoder.words.weight": {0: "words"}} if self.encoder.words else {})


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
