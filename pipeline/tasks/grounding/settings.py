"""Checks of the grounding keys of a config, made before any data is read."""

from typing import Any

from pipeline.core.errors import InputError
from pipeline.data.images import BOX_FRAMES
from pipeline.keys import (
    BELOW_ONE,
    Check,
    Effect,
    Keys,
    Table,
    at_least,
    between,
    check_keys,
    check_multiple,
    one_of,
)
from pipeline.tasks.grounding.anchors import MAX_LEVELS
from pipeline.tasks.grounding.blocks import GROUPS
from pipeline.tasks.grounding.formats import LAYOUTS
from pipeline.tasks.grounding.model import PROMPT_PLACES


def _are_options(pairs: Any) -> bool:
    return all(
        isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) for pair in pairs
    )


KEYS: Table = (
    Keys("data.format", one_of(("auto", *LAYOUTS))),
    Keys("model.backbone_weights", one_of(("pretrained", "random"))),
    Keys(
        """data.buckets model.blocks model.text_dim model.text_heads model.fusion_dim model.heads
        model.anchor_scale model.head_gain model.candidates model.max_detections""",
        at_least(1),
    ),
    Keys(
        "data.demo_size data.max_negatives data.preview_rows model.frozen_stride model.mlm_weight",
        at_least(0),
    ),
    Keys("model.image_size model.max_image_size", between(32, 4096)),
    Keys("data.max_tokens", between(4, 8192)),
    Keys("model.levels", between(2, MAX_LEVELS)),
    Keys("data.min_zoom data.max_zoom", between(0.1, 4)),
    Keys(
        "model.hidden_dim",
        Check(f"a multiple of {GROUPS}, from 32", lambda value: value >= 32 and not value % GROUPS),
    ),
    Keys("model.nms_iou predict.picture_score", between(0, 1)),
    Keys("model.dropout model.score_threshold data.class_dropout", BELOW_ONE),
    Keys("model.glip_arithmetic model.prompt_tuning", before=False),
    Keys("model.fusion data.shuffle_classes", before=True),
    Keys("model.drop_path model.drop_block", BELOW_ONE, before=0.0),
    Keys("model.text_weights", one_of(("pretrained", "random")), before="pretrained"),
    Keys("model.backbone_options", Check("like [('window_size', 12)]", _are_options), before=()),
    Keys("model.activation_checkpointing", effect=Effect.NONE, before=False),
    Keys("data.images data.class_prompts", effect=Effect.PLACE),
    Keys("data.box_frame", one_of(BOX_FRAMES), before="upright"),
)


def check_config(config: Any) -> None:
    check_keys(config, KEYS)
    check_multiple(config, "model.fusion_dim", "model.heads")
    check_multiple(config, "model.text_dim", "model.text_heads")
    if config.model.prompt_tuning and config.data.max_tokens > PROMPT_PLACES:
        raise InputError(
            f"config.model.prompt_tuning needs config.data.max_tokens to be at most {PROMPT_PLACES}."
        )
    for section, low, high in (("data", "min_zoom", "max_zoom"), ("model", "image_size", "max_image_size")):
        if config[section][low] > config[section][high]:
            raise InputError(
                f"config.{section}.{low}={config[section][low]} should be at most "
                f"config.{section}.{high}={config[section][high]}."
            )
