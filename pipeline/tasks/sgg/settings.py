"""Checks of the scene graph keys of a config, made before any data is read."""

from typing import Any

from pipeline.core.errors import InputError
from pipeline.data.images import BOX_FRAMES
from pipeline.keys import (
    BELOW_ONE,
    SHARE,
    Effect,
    Keys,
    Table,
    at_least,
    between,
    check_keys,
    check_multiple,
    one_of,
)
from pipeline.tasks.sgg.formats import FORMATS
from pipeline.tasks.sgg.model import HEADS

PROTOCOLS = ("predcls", "sgcls", "sgdet")

KEYS: Table = (
    Keys("model.protocol", one_of(PROTOCOLS)),
    Keys("model.head", one_of(HEADS)),
    Keys("data.format", one_of(("auto", *FORMATS))),
    Keys(
        """model.levels model.pooler_resolution model.roi_channels model.mlp_dim model.geometry_dim
        model.embed_dim model.hidden_dim model.ffn_dim model.heads model.num_decoder data.pairs_per_image
        data.max_detections data.max_boxes data.buckets predict.top_k""",
        at_least(1),
    ),
    Keys(
        """model.map_channels model.sampling_ratio model.object_layers model.edge_layers
        model.logit_adjustment model.detector_size data.demo_size""",
        at_least(0),
    ),
    Keys("model.image_size", between(32, 4096)),
    Keys("model.rho model.beta data.positive_fraction", SHARE),
    Keys("model.dropout model.appearance_dropout data.box_jitter data.match_iou data.min_score", BELOW_ONE),
    Keys("model.reference_init data.train_all_pairs", before=False),
    Keys("model.position_dropout", BELOW_ONE, before=0.0),
    Keys("data.images data.zero_shot", effect=Effect.PLACE),
    Keys("data.box_frame", one_of(BOX_FRAMES), before="upright"),
    Keys("data.detection_classes", before=""),
    Keys("model.edge_geometry model.inverses model.appearance_gate data.mirror_features", before=False),
    Keys("model.ensemble", between(0, 64), before=0),
    Keys("model.rare_share", BELOW_ONE, before=0.0),
)


def check_config(config: Any) -> None:
    check_keys(config, KEYS)
    check_multiple(config, "model.hidden_dim", "model.heads")
    if config.data.max_detections > config.data.max_boxes:
        raise InputError(
            f"config.data.max_detections={config.data.max_detections} is above the limit "
            f"config.data.max_boxes={config.data.max_boxes}. Lower the first or raise the second."
        )
