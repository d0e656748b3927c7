"""Checks of the information extraction keys of a config, made before any data is read."""

from typing import Any

from pipeline.data.images import BOX_FRAMES
from pipeline.keys import (
    BELOW_ONE,
    Effect,
    Keys,
    Table,
    at_least,
    between,
    check_keys,
    check_multiple,
    one_of,
)
from pipeline.tasks.kie.alignment import ALIGNMENTS
from pipeline.tasks.kie.documents import ORDERS
from pipeline.tasks.kie.formats import FORMATS
from pipeline.tasks.kie.tagging import ENTITY, TAGGINGS

KEYS: Table = (
    Keys("data.format", one_of(("auto", *FORMATS))),
    Keys("data.tagging", one_of(("auto", *TAGGINGS, ENTITY))),
    Keys("data.alignment", one_of(ALIGNMENTS)),
    Keys("data.order", one_of(ORDERS)),
    Keys("data.box_types", one_of(("auto", "yes", "no"))),
    Keys("model.backbone_weights", one_of(("random", "pretrained"))),
    Keys("model.roi_pooling", one_of(("align", "pool"))),
    Keys(
        """data.max_boxes data.max_box_chars data.buckets model.hidden_dim model.ffn_dim model.heads
        model.roi_channels model.pooler_resolution model.learning_dim model.graph_dim model.graph_layers
        model.lstm_dim model.lstm_layers""",
        at_least(1),
    ),
    Keys(
        "data.demo_size model.max_words model.encoder_layers model.eta model.gamma model.graph_loss_weight",
        at_least(0),
    ),
    Keys("model.image_width model.image_height", between(64, 4096)),
    Keys(
        "data.char_dropout data.word_dropout data.box_jitter model.dropout predict.min_confidence", BELOW_ONE
    ),
    Keys("model.pick_resnet", before=False),
    Keys("data.images", effect=Effect.PLACE),
    Keys("data.box_frame", one_of(BOX_FRAMES), before="upright"),
    Keys("data.deskew", before=False),
    Keys("model.neighbour_layers model.link_dim model.text_layers", at_least(0), before=0),
    Keys("model.text_encoder", before="none"),
    Keys("model.text_dropout", BELOW_ONE, before=0.0),
)


def check_config(config: Any) -> None:
    check_keys(config, KEYS)
    check_multiple(config, "model.hidden_dim", "model.heads")
