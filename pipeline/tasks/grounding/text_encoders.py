"""Tokens [b, t] and their mask -> a vector for each token, [b, t, width]."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.core.errors import InputError
from pipeline.nn.pretrained import load_hugging_face

SCRATCH = "scratch"
_KEY = "model.text_encoder"
_REMEMBERED_TOKENS = 20_000


def load_tokenizer(config: Any, words: Sequence[str]) -> Any:
    """`config` is the whole config. `words` is the vocabulary of an encoder that starts from scratch."""
    from transformers import AutoTokenizer

    from pipeline.data.tokenizers import SPECIAL_TOKENS, word_tokenizer

    name = config.model.text_encoder
    if name == SCRATCH:
        return word_tokenizer(set(words) - set(SPECIAL_TOKENS.values()), wraps=True)
    tokenizer = load_hugging_face(AutoTokenizer, name, _KEY)
    if not getattr(tokenizer, "is_fast", False):
        raise InputError(
            f"config.{_KEY}={name!r} has no fast tokenizer, so its tokens cannot be tied to spans."
        )
    if config.data.max_tokens > tokenizer.model_max_length:
        raise InputError(
            f"config.data.max_tokens={config.data.max_tokens}, but {name} reads at most "
            f"{tokenizer.model_max_length} tokens."
        )
    if config.model.mlm_weight and tokenizer.mask_token_id is None:
        raise InputError(f"config.model.mlm_weight needs a mask token, and {name} has none. Set it to 0.")
    return tokenizer


class PretrainedEncoder(nn.Module):
    """The last layer of a Hugging Face encoder such as BERT."""

    def __init__(self, name: str, dropout: float, load_weights: bool = True) -> None:
        from transformers import AutoConfig, AutoModel

        super().__init__()
        if load_weights:
            self.net = load_hugging_face(AutoModel, name, _KEY, dtype=torch.float32)
        else:
            sizes = load_hugging_face(AutoConfig, name, _KEY)
            self.net = AutoModel.from_config(sizes, dtype=torch.float32, trust_remote_code=False)
        if self.net.config.is_encoder_decoder or not hasattr(self.net.config, "hidden_size"):
            raise InputError(
                f"config.{_KEY}={name!r} is not a text encoder. Use one such as BERT or RoBERTa."
            )
        if getattr(self.net, "pooler", None) is not None and self.net.config.model_type != "albert":
            self.net.pooler = None  # Unused, and random in some checkpoints.
        for module in self.net.modules():
            if isinstance(module, nn.Dropout):
                module.p = dropout
        self.width: int = self.net.config.hidden_size

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.net(input_ids=tokens, attention_mask=mask).last_hidden_state


class ScratchEncoder(nn.Module):
    """Word embeddings, each mixed with its neighbours'. It needs no download, and knows no other words."""

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.embedding = nn.Embedding(words, width)
        self.mix = nn.Sequential(
            nn.Conv1d(width, 2 * width, 3, padding=1), nn.GELU(), nn.Conv1d(2 * width, width, 1)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        words = self.embedding(tokens) * mask[..., None]
        return self.norm(words + self.mix(words.mT).mT)


class TextMemo:
    """Remembers a frozen encoder's output for the latest prompts.

    Each prompt is encoded alone and in full precision, so a hit and a miss give the same bits.
    """

    def __init__(self) -> None:
        self._known: OrderedDict[tuple[int, ...], Tensor] = OrderedDict()
        self._tokens = 0

    def forget(self, model: Any = None) -> None:
        self._known.clear()
        self._tokens = 0

    def encode(self, model: Any, tokens: Sequence[int]) -> Tensor:
        """[t, width], on the encoder's device."""
        key = tuple(tokens)
        if key not in self._known:
            device = next(model.text_encoder.parameters()).device
            ids = torch.tensor([key], device=device)
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                self._known[key] = model.text_encoder(ids, torch.ones_like(ids, dtype=torch.bool))[0]
            self._tokens += len(key)
            while self._tokens > _REMEMBERED_TOKENS and len(self._known) > 1:
                self._tokens -= len(self._known.popitem(last=False)[0])
        self._known.move_to_end(key)
        return self._known[key]

    def encode_batch(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        tokens, mask = batch["tokens"], batch["token_mask"]
        rows = [self.encode(model, ids[real].tolist()) for ids, real in zip(tokens, mask, strict=True)]
        padded = [nn.functional.pad(row, (0, 0, 0, tokens.shape[1] - len(row))) for row in rows]
        return batch | {"text": torch.stack(padded)}
