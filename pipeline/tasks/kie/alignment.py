"""Finds a key's value in the OCR text."""

import itertools
import re
import string
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

ALIGNMENTS = ("literal", "pick")
LITERAL, LOOSE, APPROXIMATE = "literally", "loosely", "approximately"

_MIN_APPROXIMATE_LENGTH = 12  # A shorter value with one character changed is another date or amount.
_MAX_ERROR_SHARE = 0.15
_MAX_EDGE_SHIFT = 12
_PICK_DROPS = frozenset(string.punctuation + string.whitespace)
_INSIDE_NUMBER = re.compile(r"(?<=\d)(?=[.,]?\d)|(?<=\d[.,])(?=\d)")

Match = tuple[int, int]
"""First and last character, inclusive."""


class _View(NamedTuple):
    """Some of a text's characters, perhaps changed, and where each came from."""

    text: str
    sources: list[int]


class Finder:
    """Searches the texts of boxes. Positions count their characters with no separator."""

    def __init__(self, texts: Sequence[str], alignment: str) -> None:
        self._text, self._alignment = " ".join(texts), alignment
        self._positions = [0, *itertools.accumulate(
            offset < len(text) for text in texts for offset in range(len(text) + 1)
        )]  # fmt: skip

    def find(self, value: str) -> tuple[list[Match], str | None]:
        """Every occurrence by the strictest way that finds any, and that way; ([], None) if none does."""
        ways: list[tuple[str, Callable[[str], Iterator[Match]]]] = [
            (LITERAL, self._literal),
            (LOOSE, self._without_spaces),
            (LOOSE, self._without_punctuation),
            (APPROXIMATE, self._approximate),
        ]
        for way, search in [(LOOSE, self._as_pick)] if self._alignment == "pick" else ways:
            if found := [(self._positions[first], self._positions[last]) for first, last in search(value)]:
                return found, way
        return [], None

    @cached_property
    def _unspaced(self) -> _View:
        return _unspaced(self._text)

    def _literal(self, value: str) -> Iterator[Match]:
        for first, last in _occurrences(_View(self._text, list(range(len(self._text)))), value.strip()):
            if not any(self._in_word(edge) or self._in_number(edge) for edge in (first, last + 1)):
                yield first, last

    def _without_spaces(self, value: str) -> Iterator[Match]:
        # This may end inside a word, since some scripts have no spaces.
        return filter(self._keeps_numbers, _occurrences(self._unspaced, _unspaced(value).text))

    def _without_punctuation(self, value: str) -> Iterator[Match]:
        bare = _bare(value)
        for first, last in filter(self._keeps_numbers, _occurrences(_bare(self._text), bare.text)):
            # Punctuation at the value's edges is taken back in where the page has it too.
            before, after = value[: bare.sources[0]].strip(), value[bare.sources[-1] + 1 :].strip()
            yield (
                first - len(before) * self._text.endswith(before, 0, first),
                last + len(after) * self._text.startswith(after, last + 1),
            )

    def _approximate(self, value: str) -> Iterator[Match]:
        wanted, (text, sources) = _unspaced(value).text, self._unspaced
        if sum(map(str.isalpha, wanted)) < _MIN_APPROXIMATE_LENGTH or not text:
            return
        allowed = int(_MAX_ERROR_SHARE * len(wanted))
        window = fuzz.partial_ratio_alignment(wanted, text)
        assert window is not None
        # The window is as long as the value, so each edge is then moved to where it fits best.
        shifts = range(-min(allowed, _MAX_EDGE_SHIFT), min(allowed, _MAX_EDGE_SHIFT) + 1)
        candidates = [
            (
                Levenshtein.distance(wanted, text[start:stop], score_cutoff=allowed),
                self._in_word(sources[start]) + self._in_word(sources[stop - 1] + 1),
                start - stop,
                (sources[start], sources[stop - 1]),
            )
            for start in (window.dest_start + shift for shift in shifts)
            for stop in (window.dest_end + shift for shift in shifts)
            if 0 <= start < stop <= len(text)
        ]
        if candidates and min(candidates)[0] <= allowed:
            yield min(candidates)[-1]

    def _as_pick(self, value: str) -> Iterator[Match]:
        text, wanted = (
            _view(source, lambda _, char: "" if char in _PICK_DROPS else char)
            for source in (self._text, value)
        )
        return _occurrences(text, wanted.text)

    def _in_word(self, edge: int) -> bool:
        return 0 < edge < len(self._text) and self._text[edge - 1 : edge + 1].isalpha()

    def _in_number(self, edge: int) -> bool:
        return _INSIDE_NUMBER.match(self._text, edge) is not None

    def _keeps_numbers(self, match: Match) -> bool:
        return not (self._in_number(match[0]) or self._in_number(match[1] + 1))


def _view(text: str, change: Callable[[int, str], str]) -> _View:
    kept = [(new, source) for source, char in enumerate(text) for new in change(source, char)]
    return _View("".join(new for new, _ in kept), [source for _, source in kept])


def _folded(char: str) -> str:
    return unicodedata.normalize("NFKD", char).casefold()


def _unspaced(text: str) -> _View:
    return _view(text, lambda _, char: "" if char.isspace() else _folded(char))


def _bare(text: str) -> _View:
    """Letters and digits. A mark between two digits stays, as a point, so that 9.00 is not 900."""

    def change(position: int, char: str) -> str:
        if char.isalnum():
            return _folded(char)
        between_digits = (
            text[position - 1 : position].isdigit() and text[position + 1 : position + 2].isdigit()
        )
        return "." if between_digits and not char.isspace() else ""

    return _view(text, change)


def _occurrences(view: _View, value: str) -> Iterator[Match]:
    start = view.text.find(value) if value else -1
    while start >= 0:
        yield view.sources[start], view.sources[start + len(value) - 1]
        start = view.text.find(value, start + 1)
