"""A Hugging Face tokenizer that needs no download, for generated data."""

from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SPECIAL_TOKENS = {name: f"[{name.upper()}]" for name in ("pad", "unk", "bos", "eos", "mask")}


def vocabulary(texts: Iterable[str]) -> list[str]:
    """The lower-cased words and runs of punctuation in `texts`, sorted."""
    splitter = pre_tokenizers.Whitespace()
    words = {word for text in texts for word in text.lower().split(" ")}
    return sorted({piece for word in words for piece, _ in splitter.pre_tokenize_str(word)})


def word_tokenizer(words: Iterable[str], *, wraps: bool) -> Any:
    """One token for each lower-cased word or run of punctuation in `words`, which may be whole sentences.

    With `wraps`, special tokens put the start and end marks around a text, as BERT's do.
    """
    ids = {token: index for index, token in enumerate([*SPECIAL_TOKENS.values(), *vocabulary(words)])}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=SPECIAL_TOKENS["unk"]))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    if wraps:
        start, end = SPECIAL_TOKENS["bos"], SPECIAL_TOKENS["eos"]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{start} $A {end}", special_tokens=[(start, ids[start]), (end, ids[end])]
        )
    named = {f"{name}_token": token for name, token in SPECIAL_TOKENS.items()}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named)
