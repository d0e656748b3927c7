"""The scene graph model: a frozen backbone if there are images, features of objects and pairs, and a head."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.nn.packing import take_rows
from pipeline.nn.transformer import mlp
from pipeline.tasks.sgg import geometry
from pipeline.tasks.sgg.appearance import Appearance
from pipeline.tasks.sgg.backbone import Backbone
from pipeline.tasks.sgg.context import Graph, Logits, PairLinear, TransformerHead
from pipeline.tasks.sgg.ensemble import PairEnsemble
from pipeline.tasks.sgg.squat import SquatHead
from pipeline.tasks.sgg.statistics import Statistics

HEADS = {"transformer": TransformerHead, "squat": SquatHead}
_POSITION_WIDTHS = (geometry.BOX_FEATURES, 32, 128)


class SceneGraphModel(nn.Module):
    """Takes a batch of `batches.py`. The backbone is called before the step, by `batches.encode`."""

    def __init__(self, config: Any, statistics: Statistics, backbone: Backbone | None = None) -> None:
        """`config` is `config.model`."""
        super().__init__()
        classes, _, predicates = statistics.frequency.shape
        appearance_width = 0 if backbone is None else config.mlp_dim
        self.predicts_labels = config.protocol == "sgcls"
        self.statistics = statistics
        self.backbone = backbone
        self.appearance = (
            None if backbone is None else Appearance(config, backbone.strides, backbone.channels)
        )
        self.position = mlp(*_POSITION_WIDTHS)
        for place in range(1, len(self.position), 2) if config.position_dropout else ():
            # Dropout joins each ReLU, so that the linear layers keep their names.
            self.position[place] = nn.Sequential(nn.ReLU(), nn.Dropout(config.position_dropout))
        self.label_embedding = None if self.predicts_labels else nn.Embedding(classes, config.embed_dim)
        label_width = 0 if self.predicts_labels else config.embed_dim
        self.node_input = nn.Linear(appearance_width + _POSITION_WIDTHS[-1] + label_width, config.hidden_dim)
        self.compares_edges = config.edge_geometry
        pair_features = geometry.PAIR_FEATURES + geometry.EDGE_FEATURES * config.edge_geometry
        self.pair_geometry = nn.Linear(pair_features, config.geometry_dim)
        self.pair_objects = PairLinear(config.hidden_dim, config.geometry_dim)
        self.pair_mlp = mlp(config.geometry_dim, config.mlp_dim)
        self.head = HEADS[config.head](config, classes, predicates, appearance_width)
        self.frequency_bias = nn.Parameter(statistics.frequency.clone()) if config.frequency_bias else None
        self.ensemble = PairEnsemble(config, pair_features, classes, predicates) if config.ensemble else None

    def forward(self, batch: Mapping[str, Any]) -> Logits:
        boxes, sizes, ends = batch["boxes"], batch["sizes"], batch["ends"]
        appearance, union_appearance = boxes.new_zeros(len(boxes), 0), None
        if self.appearance is not None:
            appearance, union_appearance = self.appearance(batch)
        parts = [appearance, self.position(geometry.box_features(boxes, sizes))]
        labels = None
        if self.label_embedding is not None:
            labels = batch["labels"]
            parts.append(self.label_embedding(labels))
        nodes = self.node_input(torch.cat(parts, 1))
        subjects, objects = boxes[ends].unbind(1)
        layout = geometry.pair_features(subjects, objects, sizes[ends[:, 0]])
        if self.compares_edges:
            layout = torch.cat([layout, geometry.edge_features(subjects, objects)], 1)
        unions = self.pair_mlp((self.pair_geometry(layout) + self.pair_objects(nodes, nodes, ends)).relu())
        if union_appearance is not None:
            unions = unions + union_appearance
        logits = self.head(Graph(batch["objects"], batch["pairs"], ends, labels, appearance, nodes, unions))
        if self.ensemble is not None:
            logits = logits._replace(ensemble=self.ensemble(layout, logits.labels, ends))
        if self.frequency_bias is None:
            return logits
        return logits._replace(
            predicates=logits.predicates + look_up(self.frequency_bias, logits.labels, ends)
        )

    def label_axes(self) -> dict[str, dict[int, str]]:
        """The axes of weights that run over classes or predicates, as `Task.label_axes` wants them."""
        table = {0: "classes", 1: "classes", 2: "predicates"}
        axes = {"statistics.frequency": table, "statistics.log_prior": {0: "predicates"}}
        if self.statistics.inverses is not None:
            axes["statistics.inverses"] = {0: "predicates", 1: "predicates"}
        for name, _ in self.named_parameters():
            if name == "frequency_bias":
                axes[name] = table
            elif "label_embedding" in name or name.startswith("head.object_classifier"):
                axes[name] = {0: "classes"}
            elif name.startswith(("head.classifier", "head.context_classifier")):
                axes[name] = {0: "predicates"}
            elif name.startswith("ensemble.classifier"):
                axes[name] = {2: "predicates"}
        return axes


def look_up(table: Tensor, labels: Tensor, ends: Tensor) -> Tensor:
    """[pairs, predicates]: the rows of `table` [classes, classes, predicates] for the pairs' labels."""
    subjects, objects = labels[ends].unbind(1)
    return take_rows(table.flatten(0, 1), subjects * table.shape[1] + objects)
