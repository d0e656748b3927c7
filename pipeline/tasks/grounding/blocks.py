"""One block of the head: fusion of image and text, a Transformer layer on the text, and DyConv."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from pipeline.nn.transformer import Attention, Residual
from pipeline.tasks.grounding.deformable import deformable_conv

GROUPS = 16
_TAPS = 9
_BERT_EPS = 1e-12


def flatten_levels(levels: list[Tensor]) -> Tensor:
    """Maps [b, c, h, w] -> [b, anchors, c]."""
    return torch.cat([rearrange(level, "b c h w -> b (h w) c") for level in levels], dim=1)


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        """`config` is `config.model`."""
        super().__init__()
        width = config.text_dim
        self.fusion = Fusion(config) if config.fusion else None
        if config.fusion:
            self.text_attention = Residual(Attention(width, config.text_heads), width, config.dropout, False)
            expand = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            self.text_feed_forward = Residual(expand, width, config.dropout, False)
            if config.glip_arithmetic:
                self.text_attention.norm.eps = self.text_feed_forward.norm.eps = _BERT_EPS
        self.dynamic = DyConv(config.hidden_dim, config.deformable, as_glip=config.glip_arithmetic)

    def forward(self, levels: list[Tensor], text: Tensor, mask: Tensor) -> tuple[list[Tensor], Tensor]:
        if self.fusion is None:
            return self.dynamic(levels), text
        cells, text = self.fusion(flatten_levels(levels), text, mask)
        parts = cells.split([level.shape[2] * level.shape[3] for level in levels], dim=1)
        levels = [
            rearrange(part.contiguous(), "b (h w) c -> b c h w", h=level.shape[2])
            for part, level in zip(parts, levels, strict=True)
        ]
        return self.dynamic(levels), self.text_feed_forward(self.text_attention(text, mask))


class Fusion(nn.Module):
    """Attention both ways between cells [b, n, hidden_dim] and tokens [b, t, text_dim], by shared scores."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.heads, self.dropout = config.heads, config.dropout
        self.image = _Side(config.hidden_dim, config.fusion_dim, config.blocks)
        self.text = _Side(config.text_dim, config.fusion_dim, config.blocks)

    def forward(self, cells: Tensor, text: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        cells, text = self.image.norm(cells), self.text.norm(text)
        (cell_keys, cell_values), (text_keys, text_values) = (
            [rearrange(layer(x), "b n (h d) -> b h n d", h=self.heads) for layer in (side.key, side.value)]
            for side, x in ((self.image, cells), (self.text, text))
        )
        # The fused kernel computes the scores twice, but never stores them.
        dropout = self.dropout if self.training else 0.0
        to_cells = F.scaled_dot_product_attention(
            cell_keys, text_keys, text_values, mask[:, None, None], dropout
        )
        to_text = F.scaled_dot_product_attention(text_keys, cell_keys, cell_values, None, dropout)
        return self.image.updated(cells, to_cells), self.text.updated(text, to_text)


class _Side(nn.Module):
    def __init__(self, width: int, fusion_width: int, blocks: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.key, self.value = nn.Linear(width, fusion_width), nn.Linear(width, fusion_width)
        self.output = nn.Linear(fusion_width, width)
        self.gain = nn.Parameter(torch.full((width,), 1 / blocks))
        for layer in (self.key, self.value, self.output):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)

    def updated(self, x: Tensor, heard: Tensor) -> Tensor:
        return torch.addcmul(x, self.gain, self.output(rearrange(heard, "b h n d -> b n (h d)")))


class DyConv(nn.Module):
    """Each level becomes a weighted mean of convolutions of itself and its two neighbours, then DyReLU."""

    def __init__(self, width: int, deformable: bool, *, as_glip: bool = False) -> None:
        super().__init__()
        self.as_glip = as_glip
        self.own = _Branch(width, stride=1)
        self.finer, self.coarser = _Branch(width, stride=2), _Branch(width, stride=1)
        self.offsets = nn.Conv2d(width, 3 * _TAPS, 3, padding=1) if deformable else None
        self.weigh = nn.Linear(width, 1)
        self.activation = nn.Sequential(
            nn.Linear(width, width // 4), nn.ReLU(), nn.Linear(width // 4, 4 * width)
        )
        nn.init.normal_(self.weigh.weight, std=0.01)
        nn.init.zeros_(self.weigh.bias)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        results = []
        for i, level in enumerate(levels):
            offsets = self.offsets(level) if self.offsets else None
            branches = [self.own(level, offsets)]
            if i > 0:
                branches.append(self.finer(levels[i - 1], offsets))
            if i + 1 < len(levels):
                shrink = _reread if self.as_glip else _resized
                shrunk = None if offsets is None else shrink(offsets, levels[i + 1])
                branches.append(_resized(self.coarser(levels[i + 1], shrunk), level, self.as_glip))
            results.append(self._mix(branches))
        return results

    def _mix(self, branches: list[Tensor]) -> Tensor:
        means = torch.stack([branch.mean((2, 3)) for branch in branches])
        weights = F.hardsigmoid(self.weigh(means).relu()) / len(branches)  # [branches, b, 1]
        x = branches[0] * weights[0, ..., None, None]
        for branch, weight in zip(branches[1:], weights[1:], strict=True):
            x = torch.addcmul(x, branch, weight[..., None, None])
        u = F.hardsigmoid(self.activation((means * weights).sum(0)))[..., None, None]
        u1, u2, u3, u4 = u.chunk(4, dim=1)
        first, second = torch.addcmul(u2 - 0.5, 2 * u1, x), torch.addcmul(u4 - 0.5, 2 * u3 - 1, x)
        return second + (first - second).relu()  # Their maximum, with a cheaper gradient.


class _Branch(nn.Module):
    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.conv = small_conv(width, width, 3, stride)
        self.norm = nn.GroupNorm(GROUPS, width)

    def forward(self, x: Tensor, offsets: Tensor | None) -> Tensor:
        """`offsets` [b, 27, h, w], on the output's grid, holds each tap's shift and then its weight."""
        if offsets is None:
            return self.norm(self.conv(x))
        shifts, gates = offsets[:, : 2 * _TAPS], offsets[:, 2 * _TAPS :].sigmoid()
        return self.norm(deformable_conv(self.conv, x, shifts, gates))


def small_conv(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, side, stride, side // 2)
    nn.init.normal_(conv.weight, std=0.01)
    assert conv.bias is not None
    nn.init.zeros_(conv.bias)
    return conv


def _resized(x: Tensor, like: Tensor, align_corners: bool = False) -> Tensor:
    return F.interpolate(x, like.shape[2:], mode="bilinear", align_corners=align_corners)


def _reread(offsets: Tensor, like: Tensor) -> Tensor:
    """The first numbers of the shifts, and of the gates, laid out on a smaller map.

    GLIP hands its kernel the larger map's offsets. That scrambles their places, but its weights learned so.
    """
    height, width = like.shape[2:]
    parts = [part.flatten(1)[:, : part.shape[1] * height * width] for part in offsets.split(2 * _TAPS, dim=1)]
    return torch.cat(parts, dim=1).unflatten(1, (-1, height, width))
