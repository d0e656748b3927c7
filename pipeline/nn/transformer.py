"""Transformer parts whose results do not depend on padding."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from pipeline.nn.packing import Packing

# A CPU scores about this many pairs of rows in the time that fused attention takes to start on one example.
_PAIRS_PER_EXAMPLE = 2000


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers through `widths`, each followed by a ReLU."""
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


def attend(queries: Tensor, keys: Tensor, values: Tensor, key_mask: Tensor, heads: int) -> Tensor:
    """Attention of queries [b, q, width] to the keys [b, k, width] where `key_mask` [b, k] is True.

    An example with no key gets finite, meaningless values.
    """
    q, k, v = (rearrange(x, "b n (h d) -> b h n d", h=heads) for x in (queries, keys, values))
    bias = torch.zeros_like(key_mask, dtype=q.dtype).masked_fill(~key_mask, _hidden(q.dtype))
    mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=bias[:, None, None, :])
    return rearrange(mixed, "b h n d -> b n (h d)")


def _hidden(dtype: torch.dtype) -> float:
    """What is added to a score that must not count. It is finite, so a row with no key has no NaN."""
    return torch.finfo(dtype).min / 2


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
    """Self-attention within each example of packed rows.

    Many rows are mixed on the packing's grid. A few are mixed as one sequence in which each sees only its
    own example, which takes two matrix products for each head and moves no rows.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, rows: Tensor, packing: Packing) -> Tensor:
        few = len(rows) ** 2 <= _PAIRS_PER_EXAMPLE * len(packing.filled)
        mix = self._mix_as_one_sequence if few else self._mix_on_grid
        return self.output(mix(self.query_key_value(rows), packing))

    def _mix_on_grid(self, projected: Tensor, packing: Packing) -> Tensor:
        queries, keys, values = packing.to_grid(projected).chunk(3, dim=-1)
        return packing.to_rows(attend(queries, keys, values, packing.filled, self.heads))

    def _mix_as_one_sequence(self, projected: Tensor, packing: Packing) -> Tensor:
        q, k, v = projected.unflatten(1, (3, self.heads, -1)).permute(1, 2, 0, 3).unbind()
        # 1 between rows of different examples and towards padding. Arithmetic is faster here than masks.
        example = packing.example.float()
        apart = (example[:, None] - example.where(packing.real, -1)).abs().clamp(max=1).to(q.dtype)
        scores = torch.baddbmm(apart * _hidden(q.dtype), q, k.mT, alpha=q.shape[-1] ** -0.5)
        return scores.softmax(-1).bmm(v).transpose(0, 1).flatten(1)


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
