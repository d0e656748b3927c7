"""Captions and class lists as tokens, with the tokens that name each thing."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.tasks.grounding.samples import Phrase, Sample, Span
from pipeline.tasks.grounding.wording import SEPARATOR, Wording, join_classes

UNSCORED = -100
"""In place of a masked-language target."""

_SLACK = 3  # A span's edge may lie on up to two characters that no token holds, such as spaces.
_MASKED_SHARE = 0.15


@dataclass(frozen=True, eq=False)
class Prompt:
    text: str
    tokens: np.ndarray
    """[t] ids."""
    offsets: np.ndarray
    """[t, 2]: each token's characters. A special token has none."""
    labels: np.ndarray
    """[p]: the classes, or the phrases of a caption, that the prompt asks for."""
    positive: np.ndarray
    """bool [p, t]: the positive map. A phrase that was cut off has an empty row."""
    greenlight: np.ndarray
    """[t]: for the masked-language loss, 1 may be corrupted and is scored, 0 is not scored, -1 is left."""
    originals: np.ndarray | None = None
    """[t]: once corrupted, the ids to recover, and `UNSCORED` elsewhere."""


def positive_map(offsets: np.ndarray, phrases: Sequence[Iterable[Span]]) -> np.ndarray:
    """bool [phrases, tokens]: from the token at a span's start to the one at its end, if both are there."""
    holder = {
        char: token for token, span in reversed([*enumerate(offsets.tolist())]) for char in range(*span)
    }
    marked = np.zeros((len(phrases), len(offsets)), bool)
    for row, spans in zip(marked, phrases, strict=True):
        for start, end in spans:
            first = next((holder[char] for char in range(start, start + _SLACK) if char in holder), None)
            last = next(
                (holder[char] for char in range(end - 1, end - 1 - _SLACK, -1) if char in holder), None
            )
            if start >= 0 and first is not None and last is not None:
                row[first : last + 1] = True
    return marked


class Prompter:
    """Makes prompts of at most `max_tokens` tokens. Random choices come from NumPy's global generator."""

    def __init__(
        self, tokenizer: Any, classes: Sequence[Wording], max_tokens: int, shuffles: bool = True
    ) -> None:
        """Without `shuffles`, a training prompt is one of those that evaluation asks."""
        self._shuffles = shuffles
        self.tokenizer, self.classes, self.max_tokens = tokenizer, classes, max_tokens
        self._marks = tokenizer.num_special_tokens_to_add()
        self._room = max_tokens - self._marks
        self._costs = np.array([self._cost(wording) for wording in classes], np.int64)
        self._chunks = functools.lru_cache(maxsize=16)(self._cut_into_chunks)

    def _cost(self, wording: Wording) -> int:
        # A byte-pair tokenizer splits a word differently at the start of a text.
        said = "".join(wording) + SEPARATOR.strip()
        cost = max(len(self.tokenizer.tokenize(text)) for text in (said, f" {said}"))
        if cost > self._room:
            raise InputError(
                f"The class {wording.name[:80]!r} takes {cost + self._marks} tokens, more than "
                f"config.data.max_tokens={self.max_tokens}. Shorten it, or raise the limit."
            )
        return cost

    def encode(self, text: str, phrases: Sequence[Phrase], labels: Iterable[int] | None = None) -> Prompt:
        """With every word green, as suits a real caption. By default, phrases are labelled in order."""
        encoded = self.tokenizer(
            text, truncation=True, max_length=self.max_tokens, return_offsets_mapping=True
        )
        tokens, offsets = np.array(encoded["input_ids"], np.int64), np.array(encoded["offset_mapping"])
        numbers = np.fromiter(range(len(phrases)) if labels is None else labels, np.int64)
        greenlight = np.where(offsets[:, 1] > offsets[:, 0], 1, -1)
        return Prompt(text, tokens, offsets, numbers, positive_map(offsets, phrases), greenlight)

    def class_prompt(self, labels: Sequence[int], present: Iterable[int] = ()) -> Prompt:
        """Only the names of `present` classes are green: nothing in the image could tell the others."""
        text, spans = join_classes([self.classes[label] for label in labels])
        prompt = self.encode(text, [(span,) for span in spans], labels)
        green = prompt.positive[np.isin(prompt.labels, list(present))].any(0)
        return replace(prompt, greenlight=np.minimum(prompt.greenlight, green))

    def for_evaluation(self, sample: Sample) -> Sequence[Prompt]:
        """The caption with its queries, or the class list in order, in as many prompts as it takes."""
        return (
            [self.encode(sample.caption, sample.queries)] if sample.caption else self._chunks(sample.classes)
        )

    def for_training(self, sample: Sample, max_negatives: int, class_dropout: float) -> Prompt:
        """The caption, or the present classes that fit and some absent ones, shuffled."""
        if sample.caption:
            return self.encode(sample.caption, sample.phrases)
        if not self._shuffles:
            return self._in_order(sample)
        present = np.random.permutation(np.unique(sample.labels))
        absent = np.random.permutation(np.setdiff1d(sample.classes, present))[:max_negatives]
        if len(absent) and np.random.random() < 0.5:
            absent = absent[: np.random.randint(len(absent)) + 1]
        wanted = np.concatenate([present, absent])
        asked = wanted[np.random.random(len(wanted)) >= class_dropout]
        if not len(asked):
            asked = np.random.choice(wanted if len(wanted) else sample.classes, 1)
        fitting = asked[self._costs[asked].cumsum() <= self._room]
        return self.class_prompt(np.random.permutation(fitting).tolist(), present)

    def _in_order(self, sample: Sample) -> Prompt:
        """Each class at its place in evaluation. Of several prompts, one that names a present class."""
        chunks = self._chunks(sample.classes)
        chunks = [chunk for chunk in chunks if np.isin(chunk.labels, sample.labels).any()] or chunks
        return self.class_prompt(chunks[np.random.randint(len(chunks))].labels.tolist(), sample.labels)

    def class_tokens(self, labels: Iterable[int]) -> int:
        """The most tokens that a prompt of these classes would take, were there no limit."""
        return self._marks + int(self._costs[list(labels)].sum())

    def corrupted(self, prompt: Prompt) -> Prompt:
        """15% of the words chosen; of those, 80% masked, 10% replaced at random and 10% kept."""
        count = len(prompt.tokens)
        chosen = (np.random.random(count) < _MASKED_SHARE) & (prompt.greenlight >= 0)
        fate, others = np.random.random(count), np.random.randint(len(self.tokenizer), size=count)
        changed = np.select([fate < 0.8, fate < 0.9], [self.tokenizer.mask_token_id, others], prompt.tokens)
        originals = np.where(chosen & (prompt.greenlight == 1), prompt.tokens, UNSCORED)
        return replace(prompt, tokens=np.where(chosen, changed, prompt.tokens), originals=originals)

    def _cut_into_chunks(self, labels: tuple[int, ...]) -> list[Prompt]:
        chunks: list[list[int]] = []
        left = 0
        for label in labels:
            if self._costs[label] > left:
                chunks.append([])
                left = self._room
            chunks[-1].append(label)
            left -= self._costs[label]
        return [self.class_prompt(chunk) for chunk in chunks]
