"""Checks of the information extraction keys of a config, made before any data is read."""

from typing import Any

from pipeline.data.settings import Range, at_least, below_one, between, check_keys, check_multiple
from pipeline.tasks.kie.alignment import ALIGNMENTS
from pipeline.tasks.kie.appearance import POOLINGS
from pipeline.tasks.kie.documents import ORDERS
from pipeline.tasks.kie.formats import FORMATS
from pipeline.tasks.kie.tagging import TAGGINGS

_CHOICES = {
    "data.format": ("auto", *FORMATS),
    "data.tagging": ("auto", *TAGGINGS),
    "data.alignment": ALIGNMENTS,
    "data.order": ORDERS,
    "data.box_types": ("auto", "yes", "no"),
    "model.backbone_weights": ("random", "pretrained"),
    "model.roi_pooling": POOLINGS,
}
_RANGES: list[Range] = [
    at_least(
        1,
        "data.max_boxes data.max_box_chars data.buckets data.batch_size model.hidden_dim model.ffn_dim "
        "model.heads model.roi_channels model.pooler_resolution model.learning_dim model.graph_dim "
        "model.graph_layers model.lstm_dim model.lstm_layers",
    ),
    at_least(
        0,
        "data.demo_size model.max_words model.encoder_layers model.eta model.gamma model.graph_loss_weight",
    ),
    between(64, 4096, "model.image_width model.image_height"),
    below_one(
        "data.char_dropout data.word_dropout data.box_jitter model.dropout predict.min_confidence",
    ),
]


def check_config(config: Any) -> None:
    check_keys(config, _CHOICES, _RANGES)
    check_multiple(config, "model.hidden_dim", "model.heads")
