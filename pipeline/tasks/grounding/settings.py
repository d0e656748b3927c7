"""Checks of the grounding keys of a config, made before any data is read."""

from typing import Any

from pipeline.core.errors import InputError
from pipeline.data.settings import Range, at_least, below_one, between, check_keys, check_multiple
from pipeline.tasks.grounding.anchors import MAX_LEVELS
from pipeline.tasks.grounding.blocks import GROUPS
from pipeline.tasks.grounding.formats import LAYOUTS

_CHOICES = {"data.format": ("auto", *LAYOUTS), "model.backbone_weights": ("pretrained", "random")}
_RANGES: list[Range] = [
    at_least(
        1,
        "data.buckets model.blocks model.text_dim model.text_heads model.fusion_dim model.heads "
        "model.anchor_scale model.head_gain model.candidates model.max_detections",
    ),
    at_least(
        0,
        "data.demo_size data.max_negatives data.preview_rows model.frozen_stride model.mlm_weight",
    ),
    between(32, 4096, "model.image_size model.max_image_size"),
    between(4, 8192, "data.max_tokens"),
    between(2, MAX_LEVELS, "model.levels"),
    between(0.1, 4, "data.min_zoom data.max_zoom"),
    (
        f"a multiple of {GROUPS}, from 32",
        lambda value: value >= 32 and not value % GROUPS,
        "model.hidden_dim",
    ),
    between(0, 1, "model.nms_iou predict.picture_score"),
    below_one(
        "model.dropout model.score_threshold data.class_dropout",
    ),
]


def check_config(config: Any) -> None:
    check_keys(config, _CHOICES, _RANGES)
    check_multiple(config, "model.fusion_dim", "model.heads")
    check_multiple(config, "model.text_dim", "model.text_heads")
    for section, low, high in (("data", "min_zoom", "max_zoom"), ("model", "image_size", "max_image_size")):
        if config[section][low] > config[section][high]:
            raise InputError(
                f"config.{section}.{low}={config[section][low]} should be at most "
                f"config.{section}.{high}={config[section][high]}."
            )
