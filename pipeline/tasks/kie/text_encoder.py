"""A frozen LayoutLM, whose reading of each page is computed once and cached."""

import hashlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.core.errors import InputError
from pipeline.data.cache import FeatureCache, stage_key
from pipeline.data.padding import pad_to
from pipeline.nn.pretrained import load_hugging_face
from pipeline.tasks.kie.documents import Document
from pipeline.tasks.kie.tokens import Tokens, framed, tokenize, windows

_KEY = "model.text_encoder"
_VERSION = 1  # Raise it when the way from tokens to states changes.
_MEMORY_BYTES = 2**28  # Of states that are also kept in memory.


class TextEncoder(nn.Module):
    def __init__(self, name: str, layers: int) -> None:
        """Keeps the first `layers` layers, or all for 0."""
        from transformers import AutoConfig, AutoModel, AutoTokenizer

        super().__init__()
        sizes = load_hugging_face(AutoConfig, name, _KEY)
        if sizes.model_type != "layoutlm":
            raise InputError(
                f"config.{_KEY}={name!r} is a {sizes.model_type} model. Name one of LayoutLM's first "
                "version, such as microsoft/layoutlm-base-uncased, or none."
            )
        if layers > sizes.num_hidden_layers:
            raise InputError(f"config.model.text_layers={layers}, but {name} has {sizes.num_hidden_layers}.")
        sizes.num_hidden_layers = layers or sizes.num_hidden_layers
        self.net = load_hugging_face(AutoModel, name, _KEY, config=sizes, dtype=torch.float32)
        self.net.pooler = nn.Identity()  # Unused, and random in some checkpoints.
        self.tokenizer = load_hugging_face(AutoTokenizer, name, _KEY)
        self.width: int = sizes.hidden_size
        self.room: int = sizes.max_position_embeddings - 2

    def forward(self, tokens: Tokens) -> Tensor:
        """[tokens, width]. A long page is read in overlapping windows."""
        device, parts = next(self.parameters()).device, []
        for window, kept in windows(len(tokens.ids), self.room):
            inputs = framed(tokens, window, self.tokenizer.cls_token_id, self.tokenizer.sep_token_id)
            ids, boxes = (torch.from_numpy(array)[None].to(device) for array in inputs)
            states = self.net(input_ids=ids, bbox=boxes).last_hidden_state
            parts.append(states[0, 1:-1][kept])
        return torch.cat(parts)


class TextProjection(nn.Module):
    """The trained way from the encoder's states to the characters' width."""

    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(inputs, width), nn.LayerNorm(width)
        # A token's characters share its state, so dropping each one's own channels would hide nothing.
        self.dropout = nn.Dropout1d(dropout)

    def forward(self, text: Tensor) -> Tensor:
        """[docs, chars, inputs] -> [docs, chars, width]."""
        return self.norm(self.linear(self.dropout(text.to(self.linear.weight.dtype).mT).mT))


class TextStore:
    """Adds the encoder's states to batches, from the cache or through the encoder."""

    def __init__(self, folder: Path, budget_gb: float) -> None:
        self._folder, self._budget_gb = folder, budget_gb
        self._cache = FeatureCache(folder, "", budget_gb=0)

    def prepare(self, model: Any) -> None:
        """Opens the cache of the weights that the encoder now has. Until then, nothing is cached."""
        stage = stage_key(model.text_encoder, version=_VERSION)
        self._cache = FeatureCache(self._folder, stage, self._budget_gb, _MEMORY_BYTES)

    def encode(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        """Replaces the batch's `tokens` by `text` [docs, chars, width], in float16."""
        rows = []
        for tokens in batch["tokens"]:
            key = hashlib.sha256(tokens.ids.tobytes() + tokens.boxes.tobytes()).hexdigest()[:32]
            states = self._cache.fetch(key, partial(_states, model.text_encoder, tokens))["states"]
            own = states.index_select(0, torch.from_numpy(tokens.of_characters))
            rows.append(pad_to(own, batch["mask"].shape[1:]))
        return {name: value for name, value in batch.items() if name != "tokens"} | {
            "text": torch.stack(rows)
        }


def needed_bytes(model: Any, documents: Iterable[Document]) -> int:
    """What the cache takes for these documents."""
    encoder = model.text_encoder
    return 2 * encoder.width * sum(len(tokenize(one, encoder.tokenizer).ids) for one in documents)


def _states(encoder: TextEncoder, tokens: Tokens) -> dict[str, Tensor]:
    """One page at a time and in full precision, so that its bits do not depend on its batch."""
    with torch.autocast(next(encoder.parameters()).device.type, enabled=False):
        return {"states": encoder(tokens).half()}
