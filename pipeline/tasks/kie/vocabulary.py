"""The characters and words that the model knows, from the training data."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.tasks.kie.documents import Document

UNKNOWN = 0
UNKNOWN_NAME = "<unk>"
KINDS = "?LNPSZ"
"""Unicode's classes: other, letter, number, punctuation, symbol and space."""
EDGES = 9
"""A character starts nothing, a word or a box; and ends nothing, a word or a box."""

_WORD = re.compile(r"[^\W\d_]+|\d+(?:[.,:/-]\d+)*|.", re.DOTALL)
_MIN_WORD_DOCUMENTS = 3


def words_in(text: str) -> list[tuple[str, int]]:
    """(word, its length in the text), covering all of it. Case and digits are folded: 12.50 is 00.00."""
    return [(re.sub(r"\d", "0", word.casefold()), len(word)) for word in _WORD.findall(text)]


@dataclass(frozen=True)
class Vocabulary:
    """Both lists start with the unknown entry."""

    characters: list[str]
    words: list[str]
    fold_case: bool

    @cached_property
    def _character_ids(self) -> dict[str, int]:
        return {char: index for index, char in enumerate(self.characters)}

    @cached_property
    def _word_ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    @classmethod
    def of(cls, documents: Sequence[Document], max_words: int, fold_case: bool) -> "Vocabulary":
        texts = [" ".join(box.text for box in document.boxes) for document in documents]
        characters = {char.casefold() if fold_case else char for char in set().union(*texts)}
        counts = Counter(word for text in texts for word in {word for word, _ in words_in(text)})
        common = sorted((-count, word) for word, count in counts.items() if count >= _MIN_WORD_DOCUMENTS)
        words = [word for _, word in common[:max_words]]
        return cls([UNKNOWN_NAME, *sorted(characters)], [UNKNOWN_NAME, *words], fold_case)

    def character_id(self, char: str) -> int:
        return self._character_ids.get(char.casefold() if self.fold_case else char, UNKNOWN)

    def encode(self, document: Document) -> np.ndarray:
        """[characters, 4]: the ids of each character, of its kind, of its word and of its edges."""
        text = "".join(box.text for box in document.boxes)
        words = [word for box in document.boxes for word in words_in(box.text)]
        word_ids = [self._word_ids.get(word, UNKNOWN) for word, length in words for _ in range(length)]
        kinds = [max(KINDS.find(unicodedata.category(char)[0]), 0) for char in text]
        breaks = np.zeros(len(text) + 1, np.int32)
        breaks[np.cumsum([length for _, length in words])] = 1
        breaks[document.starts] = 2
        edges = 3 * breaks[:-1] + breaks[1:]
        return np.array([list(map(self.character_id, text)), kinds, word_ids, edges], np.int32).T
