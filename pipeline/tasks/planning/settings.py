"""Checks of the planning keys of a config, made before any data is read."""

from typing import Any

from pipeline.core.errors import InputError
from pipeline.keys import (
    BELOW_ONE,
    Check,
    Keys,
    Table,
    at_least,
    between,
    check_keys,
    one_of,
)
from pipeline.tasks.planning.sources import FORMATS

KEYS: Table = (
    Keys("data.format", one_of(("auto", *FORMATS))),
    Keys("model.backbone_weights", one_of(("random", "pretrained"))),
    Keys("model.batchnorm", one_of(("frame", "window"))),
    Keys("data.clip_frames data.window_frames model.modes", at_least(1)),
    Keys("model.neck_channels model.hidden_dim model.head_dim", at_least(1)),
    Keys("data.demo_size model.backbone_stages model.regression_weight", at_least(0)),
    Keys(
        """data.frame_rate data.horizon_seconds data.anchor_power data.demo_seconds data.camera.height
        data.camera.view_height""",
        Check("above 0 and at most 1000", lambda value: value is None or 0 < value <= 1000),
    ),
    Keys(
        "data.camera.focal_length data.camera.center_x data.camera.center_y",
        Check("from 1 to 100,000 pixels", lambda value: value is None or 1 <= value <= 1e5),
    ),
    Keys("data.camera.pitch data.camera.yaw", between(-45, 45)),
    Keys("data.anchors", between(2, 1000)),
    Keys("model.image_width model.image_height", between(16, 2048)),
    Keys("model.dropout", BELOW_ONE),
    Keys("model.static_padding model.mirror_average data.mirror", before=False),
    Keys("data.color_jitter data.cutout", BELOW_ONE, before=0.0),
    Keys("model.control_points", between(0, 12), before=0),
)


def check_config(config: Any) -> None:
    check_keys(config, KEYS)
    if config.monitor.metric == "loss":
        raise InputError(
            "config.monitor.metric=loss would score training windows, but validation runs through whole "
            "segments. Their loss is mtp_loss."
        )
