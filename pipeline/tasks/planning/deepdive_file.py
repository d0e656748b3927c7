"""Openpilot-Deepdive's checkpoints, as weights and settings of `Planner`."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.interop.converting import Converted, Rules, renamed

_STAGES = (2, 3, 3, 4, 4, 5, 2)  # Blocks in each stage of EfficientNet-B2.
_PLACES = [f"{stage}.{block}" for stage, blocks in enumerate(_STAGES) for block in range(blocks)]
_GATES = {"_se_reduce": "se.conv_reduce", "_se_expand": "se.conv_expand", "_depthwise_conv": "conv_dw"}
_FIRST_STAGE = _GATES | {"_bn1": "bn1", "_project_conv": "conv_pw", "_bn2": "bn2"}
_LATER_STAGES = _GATES | {
    "_expand_conv": "conv_pw",
    "_bn0": "bn1",
    "_bn1": "bn2",
    "_project_conv": "conv_pwl",
    "_bn2": "bn3",
}
_USUAL_OUTPUT = {"model.modes": 5, "data.anchors": 33, "data.horizon_seconds": 10.0, "data.anchor_power": 2.0}


def _block_layer(match: re.Match[str]) -> str:
    number, layer = int(match[1]), match[2]
    layers = _FIRST_STAGE if number < _STAGES[0] else _LATER_STAGES
    return f"backbone.blocks.{_PLACES[number]}.{layers[layer]}"


_RULES: Rules = (
    (r"^net\.", ""),
    (r"^backbone\._fc\.", None),  # ImageNet's classifier is never called.
    (r"^backbone\._blocks\.(\d+)\.(\w+)", _block_layer),
    (r"^backbone\._bn0", "backbone.bn1"),
    (r"^backbone\._bn1", "backbone.bn2"),
    (r"^backbone\._", "backbone."),
    (r"^plan_head\.", "neck."),
    (r"^gru\.(\w+_l0)$", r"gru.0.\1"),
    (r"^gru\.(\w+_l0)_reverse$", r"gru.1.\1"),  # Given one frame at a time, this cell runs forward too.
    (r"^plan_head_tip\.2\.", "head."),
    (r"^plan_head_tip\.4\.", "output."),
)


def convert_weights(tensors: dict[str, Tensor], saved: Mapping[str, Any], config: Any) -> Converted | None:
    if not {"net.backbone._conv_stem.weight", "net.plan_head_tip.4.weight"} <= tensors.keys():
        return None
    weights = renamed(tensors, _RULES)
    settings = {
        "model.backbone": "tf_efficientnet_b2.aa_in1k",
        "model.backbone_weights": "random",  # The file has them, so nothing is downloaded.
        "model.backbone_stages": 0,
        "model.static_padding": True,
        "model.control_points": 0,
        "model.mirror_average": False,
        "model.image_width": 256,
        "model.image_height": 128,
        "model.neck_channels": len(weights["neck.1.weight"]),
        "model.hidden_dim": weights["gru.0.weight_hh_l0"].shape[1],
        "model.head_dim": len(weights["head.weight"]),
        **_output_settings(len(weights["output.weight"]), config),
    }
    return Converted(weights, settings=settings, notes=["It is a checkpoint of Openpilot-Deepdive."])


def _output_settings(rows: int, config: Any) -> Mapping[str, Any]:
    """The number of rows does not settle both the modes and the points, so the config's come first."""

    def fits(values: Any) -> bool:
        return rows == values["model.modes"] * (3 * values["data.anchors"] + 1)

    own = {key: config[key] for key in _USUAL_OUTPUT}
    if fits(_USUAL_OUTPUT) and (not fits(own) or own["model.modes"] == _USUAL_OUTPUT["model.modes"]):
        return _USUAL_OUTPUT
    if fits(own):
        return own
    raise InputError(
        f"This checkpoint of Openpilot-Deepdive has {rows} outputs, which are modes x (3 x points + 1). Set "
        "config.model.modes and config.data.anchors to the M and num_pts that it was trained with."
    )
