"""Checks of the planning keys of a config, made before any data is read."""

from typing import Any

from pipeline.core.errors import InputError
from pipeline.data.settings import Range, at_least, below_one, between, check_keys
from pipeline.tasks.planning.sources import FORMATS

_CHOICES = {
    "data.format": ("auto", *FORMATS),
    "model.backbone_weights": ("random", "pretrained"),
    "model.batchnorm": ("frame", "window"),
}
_RANGES: list[Range] = [
    at_least(1, "data.clip_frames data.window_frames model.modes"),
    at_least(1, "model.neck_channels model.hidden_dim model.head_dim"),
    at_least(0, "data.demo_size model.backbone_stages model.regression_weight"),
    (
        "above 0 and at most 1000",
        lambda value: value is None or 0 < value <= 1000,
        "data.frame_rate data.horizon_seconds data.anchor_power data.demo_seconds data.camera.height "
        "data.camera.view_height",
    ),
    (
        "from 1 to 100,000 pixels",
        lambda value: value is None or 1 <= value <= 1e5,
        "data.camera.focal_length data.camera.center_x data.camera.center_y",
    ),
    between(-45, 45, "data.camera.pitch data.camera.yaw"),
    between(2, 1000, "data.anchors"),
    between(16, 2048, "model.image_width model.image_height"),
    below_one("model.dropout"),
]


def check_config(config: Any) -> None:
    check_keys(config, _CHOICES, _RANGES)
    if config.monitor.metric == "loss":
        raise InputError(
            "config.monitor.metric=loss would score training windows, but validation runs through whole "
            "segments. Their loss is mtp_loss."
        )
