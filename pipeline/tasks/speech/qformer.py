"""The Q-Former: learnt queries that sum up one window of audio frames."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

_EPS = 1e-12
_INIT_STD = 0.02


class _Attention(nn.Module):
    """Unmasked, since a window is always full. Dropout acts on the attention weights."""

    def __init__(self, width: int, memory_width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(memory_width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        q = rearrange(self.query(x), "b n (h d) -> b h n d", h=self.heads)
        k, v = rearrange(self.key_value(memory), "b n (two h d) -> two b h n d", two=2, h=self.heads)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout if self.training else 0.0)
        return self.output(rearrange(mixed, "b h n d -> b n (h d)"))


class _Layer(nn.Module):
    def __init__(self, width: int, frame_width: int, heads: int, ffn_width: int, dropout: float) -> None:
        super().__init__()
        self.self_attention = _Attention(width, width, heads, dropout)
        self.cross_attention = _Attention(width, frame_width, heads, dropout)
        self.feed_forward = nn.Sequential(nn.Linear(width, ffn_width), nn.GELU(), nn.Linear(ffn_width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width, _EPS) for _ in range(3))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, frames: Tensor) -> Tensor:
        x = self.norms[0](x + self.dropout(self.self_attention(x, x)))
        x = self.norms[1](x + self.dropout(self.cross_attention(x, frames)))
        return self.norms[2](x + self.dropout(self.feed_forward(x)))


class QFormer(nn.Module):
    def __init__(
        self,
        frame_width: int,
        *,
        queries: int,
        width: int,
        layers: int,
        heads: int,
        ffn_width: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(queries, width) * _INIT_STD)
        self.norm = nn.LayerNorm(width, _EPS)
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.ModuleList(
            _Layer(width, frame_width, heads, ffn_width, dropout) for _ in range(layers)
        )
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=_INIT_STD)
                nn.init.zeros_(module.bias)

    def forward(self, frames: Tensor) -> Tensor:
        """[windows, frames, frame width] -> [windows, queries, width]."""
        x = self.dropout(self.norm(self.queries).expand(len(frames), -1, -1))
        for layer in self.layers:
            x = layer(x, frames)
        return x
