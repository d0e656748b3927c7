"""GLIP: each anchor scores every token of the prompt, and refines its box."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn

from pipeline.nn.recomputing import recompute_activations
from pipeline.tasks.grounding.anchors import Grid
from pipeline.tasks.grounding.backbone import Backbone, FeaturePyramid
from pipeline.tasks.grounding.blocks import Block, flatten_levels, small_conv
from pipeline.tasks.grounding.text_encoders import SCRATCH, PretrainedEncoder, ScratchEncoder

_PRIOR = 0.01
PROMPT_PLACES = 1000
"""Rows of `prompt_offsets`, as in GLIP's prompt-tuned files."""


class Outputs(NamedTuple):
    token_logits: Tensor
    """[b, anchors, t]."""
    deltas: Tensor
    """[b, anchors, 4]."""
    centerness: Tensor
    """[b, anchors], as logits."""
    text: Tensor
    """[b, t, text_dim], after fusion."""


class GroundingModel(nn.Module):
    def __init__(self, config: Any, words: int, *, pretrained_backbone: bool) -> None:
        """`config` is `config.model`; `words` is the size of the tokenizer's vocabulary."""
        super().__init__()
        width, text_width = config.hidden_dim, config.text_dim
        self.grid = Grid(config.levels, config.anchor_scale)
        self.backbone = Backbone(config, self.grid, pretrained=pretrained_backbone)
        self.pyramid = FeaturePyramid(self.backbone.channels, width, config.levels, config.drop_block)
        self.text_encoder = (
            ScratchEncoder(words, text_width)
            if config.text_encoder == SCRATCH
            else PretrainedEncoder(config.text_encoder, config.dropout, config.text_weights == "pretrained")
        )
        encoded = self.text_encoder.width
        self.text_projection = nn.Identity() if encoded == text_width else nn.Linear(encoded, text_width)
        self.prompt_offsets = (
            nn.Parameter(torch.zeros(PROMPT_PLACES, text_width)) if config.prompt_tuning else None
        )
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.blocks))
        self.head = Head(width, text_width, config.levels, config.head_gain)
        if config.mlm_weight:
            self.mlm_head = nn.Sequential(
                nn.Linear(text_width, text_width),
                nn.GELU(),
                nn.LayerNorm(text_width),
                nn.Linear(text_width, words),
            )
        if config.activation_checkpointing:
            from transformers.modeling_layers import GradientCheckpointingLayer

            recompute_activations(self, SwinTransformerBlock, GradientCheckpointingLayer, Block)

    def forward(self, images: Tensor, text: Tensor, mask: Tensor) -> Outputs:
        """uint8 images [b, height, width, 3 or 4], `text_encoder`'s output, and its mask [b, t]."""
        return self.ground(self.see(images), text, mask)

    def see(self, images: Tensor) -> list[Tensor]:
        """The part that no prompt changes."""
        return self.pyramid(self.backbone(images))

    def ground(self, levels: list[Tensor], text: Tensor, mask: Tensor) -> Outputs:
        text = self.text_projection(text)
        if self.prompt_offsets is not None:
            text = text + self.prompt_offsets[: text.shape[1]]
        for block in self.blocks:
            levels, text = block(levels, text, mask)
        return self.head(levels, text)


class Head(nn.Module):
    def __init__(self, width: int, text_width: int, levels: int, gain: float) -> None:
        """`gain` is the first factor on the box deltas and on the product of cells and tokens.

        At 1, a short run reaches large logits by turning all words the same way, and cannot tell them apart.
        """
        super().__init__()
        self.box, self.centerness = small_conv(width, 4, 1), small_conv(width, 1, 1)
        self.level_scales = nn.Parameter(torch.full((levels,), gain))
        self.token = nn.Linear(text_width, width)
        self.log_temperature = nn.Parameter(torch.full((1,), -math.log(gain)))
        self.token_bias = nn.Linear(text_width, 1)
        nn.init.zeros_(self.token_bias.weight)
        nn.init.constant_(self.token_bias.bias, math.log(_PRIOR / (1 - _PRIOR)))

    def forward(self, levels: list[Tensor], text: Tensor) -> Outputs:
        deltas = [self.box(level) * scale for level, scale in zip(levels, self.level_scales, strict=True)]
        centerness = flatten_levels([self.centerness(level) for level in levels])[..., 0]
        unit = F.normalize(text, dim=-1)
        keys = self.token(unit / 2) / self.log_temperature.exp()
        logits = flatten_levels(levels) @ keys.mT + self.token_bias(unit).mT
        return Outputs(logits, flatten_levels(deltas), centerness, text)
