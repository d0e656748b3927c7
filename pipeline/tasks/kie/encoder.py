"""The character Transformer. Each box is read on its own."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from pipeline.nn.recurrent import take_steps
from pipeline.nn.transformer import Residual, feed_forward
from pipeline.tasks.kie.vocabulary import EDGES, KINDS, Vocabulary


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[...] -> [..., width], with sines on the even channels."""
    channels = torch.arange(width, device=positions.device)
    angles = positions[..., None] * 10_000.0 ** (-(channels - channels % 2) / width)
    return (angles + channels % 2 * (torch.pi / 2)).sin()


class _BoxAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, strips: Tensor, together: Tensor) -> Tensor:
        q, k, v = rearrange(
            self.query_key_value(strips), "s n (part h d) -> part s h n d", part=3, h=self.heads
        )
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=together[:, None])
        return self.output(rearrange(mixed, "s h n d -> s n (h d)"))


class CharacterEncoder(nn.Module):
    def __init__(self, config: Any, vocabulary: Vocabulary) -> None:
        """`config` is `config.model`."""
        super().__init__()
        width, dropout, layers = config.hidden_dim, config.dropout, range(config.encoder_layers)
        self.characters = nn.Embedding(len(vocabulary.characters), width)
        self.kinds = nn.Embedding(len(KINDS), width) if config.max_words else None
        self.words = nn.Embedding(len(vocabulary.words), width) if config.max_words else None
        self.edges = nn.Embedding(EDGES, width) if config.max_words else None
        if self.kinds and self.words and self.edges:
            # Small at first, so that a rare word soon holds more of what was learnt than of its random start.
            for table in (self.characters, self.kinds, self.words, self.edges):
                nn.init.normal_(table.weight, std=0.3)
        self.attention = nn.ModuleList(
            Residual(_BoxAttention(width, config.heads), width, dropout, pre_norm=False) for _ in layers
        )
        self.feed_forward = nn.ModuleList(
            Residual(feed_forward(width, config.ffn_dim), width, dropout, pre_norm=False) for _ in layers
        )
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)

    def forward(self, batch: Mapping[str, Any], boxes: Tensor | None) -> Tensor:
        """[docs, chars, width], arbitrary at padding. `boxes` [docs, boxes, width] is added to the input."""
        characters, kinds, words, edges = batch["ids"].unbind(-1)
        # No box is longer than a strip, so a small table holds every position.
        positions = torch.arange(batch["strip_chars"].shape[-1], device=characters.device)
        table = sinusoids(positions, self.characters.embedding_dim)
        x = self.characters(characters) + F.embedding(batch["positions"], table)
        if self.kinds and self.words and self.edges:
            x = x + self.kinds(kinds) + self.words(words) + self.edges(edges)
        x = self.dropout(x)
        x = x if boxes is None else x + take_steps(boxes, batch["owners"])
        owners = batch["strip_owners"].flatten(0, 1)
        # Empty slots count as one more box, so no softmax is over nothing.
        together = owners[:, :, None] == owners[:, None]
        strips = take_steps(x, batch["strip_chars"].flatten(1)).reshape(*owners.shape, -1)
        for attention, ffn in zip(self.attention, self.feed_forward, strict=True):
            strips = ffn(attention(strips, together))
        return self.dropout(self.norm(take_steps(strips.reshape(len(x), -1, x.shape[-1]), batch["slots"])))
