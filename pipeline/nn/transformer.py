"""Transformer parts whose results do not depend on padding."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from pipeline.nn.packing import Packing


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers through `widths`, each followed by a ReLU."""
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


def attend(queries: Tensor, keys: Tensor, values: Tensor, key_mask: Tensor, heads: int) -> Tensor:
    """Attention of queries [b, q, width] to the keys [b, k, width] where `key_mask` [b, k] is True.

    An example with no key gets finite, meaningless values.
    """
    q, k, v = (rearrange(x, "b n (h d) -> b h n d", h=heads) for x in (queries, keys, values))
    bias = torch.zeros_like(key_mask, dtype=q.dtype).masked_fill(~key_mask, torch.finfo(q.dtype).min / 2)
    mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=bias[:, None, None, :])
    return rearrange(mixed, "b h n d -> b n (h d)")


class Attention(nn.Module):
    """Multi-head attention on a padded grid. An example with no key gets zeros."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor, memory: Tensor | None = None) -> Tensor:
        """`x` [b, q, width] attends to `memory` [b, k, width], or to itself, where `mask` [b, k] is True."""
        keys, values = self.key_value(x if memory is None else memory).chunk(2, dim=-1)
        return self.output(attend(self.query(x), keys, values, mask, self.heads)) * mask.any(1)[:, None, None]


class PackedSelfAttention(nn.Module):
    """Self-attention within each example of packed rows. Only the mixing pays for the grid's empty slots."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, rows: Tensor, packing: Packing) -> Tensor:
        queries, keys, values = packing.to_grid(self.query_key_value(rows)).chunk(3, dim=-1)
        return self.output(packing.to_rows(attend(queries, keys, values, packing.filled, self.heads)))


class Residual(nn.Module):
    """norm(x + f(x)), or with `pre_norm` x + f(norm(x)). Further arguments go to f."""

    def __init__(self, inner: Callable[..., Tensor], width: int, dropout: float, pre_norm: bool) -> None:
        super().__init__()
        self.inner = inner
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.pre_norm = pre_norm

    def forward(self, x: Tensor, *args: object) -> Tensor:
        if self.pre_norm:
            return x + self.dropout(self.inner(self.norm(x), *args))
        return self.norm(x + self.dropout(self.inner(x, *args)))


def feed_forward(width: int, inner_width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, inner_width), nn.ReLU(), nn.Linear(inner_width, width))


class PackedEncoder(nn.Module):
    """Self-attention layers over packed rows [rows, width]."""

    def __init__(
        self, width: int, *, layers: int, heads: int, ffn_width: int, dropout: float, pre_norm: bool
    ) -> None:
        super().__init__()
        self.attention = nn.ModuleList(
            Residual(PackedSelfAttention(width, heads), width, dropout, pre_norm) for _ in range(layers)
        )
        self.feed_forward = nn.ModuleList(
            Residual(feed_forward(width, ffn_width), width, dropout, pre_norm) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width) if pre_norm else nn.Identity()

    def forward(self, rows: Tensor, packing: Packing) -> Tensor:
        for attention, ffn in zip(self.attention, self.feed_forward, strict=True):
            rows = ffn(attention(rows, packing))
        return self.norm(rows)
