"""Checks of the scene graph keys of a config, made before any data is read."""

from collections.abc import Collection
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data.settings import Range, at_least, below_one, between, check_keys, check_multiple
from pipeline.tasks.sgg.formats import FORMATS
from pipeline.tasks.sgg.model import HEADS

PROTOCOLS = ("predcls", "sgcls", "sgdet")

_CHOICES: dict[str, Collection[str]] = {
    "model.protocol": PROTOCOLS,
    "model.head": HEADS,
    "data.format": ("auto", *FORMATS),
}
_RANGES: list[Range] = [
    at_least(
        1,
        "model.levels model.pooler_resolution model.roi_channels model.mlp_dim model.geometry_dim "
        "model.embed_dim model.hidden_dim model.ffn_dim model.heads model.num_decoder "
        "data.pairs_per_image data.max_detections data.max_boxes data.buckets data.batch_size "
        "predict.top_k",
    ),
    at_least(
        0,
        "model.map_channels model.sampling_ratio model.object_layers model.edge_layers "
        "model.logit_adjustment model.detector_size data.demo_size data.cache_gb",
    ),
    between(32, 4096, "model.image_size"),
    ("above 0 and at most 1", lambda value: 0 < value <= 1, "model.rho model.beta data.positive_fraction"),
    below_one(
        "model.dropout model.appearance_dropout data.box_jitter data.match_iou data.min_score",
    ),
]


def check_config(config: Any) -> None:
    check_keys(config, _CHOICES, _RANGES)
    check_multiple(config, "model.hidden_dim", "model.heads")
    if config.data.max_detections > config.data.max_boxes:
        raise InputError(
            f"config.data.max_detections={config.data.max_detections} is above the limit "
            f"config.data.max_boxes={config.data.max_boxes}. Lower the first or raise the second."
        )
