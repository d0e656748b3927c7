"""A page as a text-and-layout encoder reads it: word pieces, each with the rectangle of its box."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from pipeline.tasks.kie import geometry
from pipeline.tasks.kie.documents import Document

_GRID = 1000  # LayoutLM's coordinates are thousandths of the page.
_MARGIN = 80  # The text area is put on that page with a usual sheet's margins.


@dataclass(frozen=True, eq=False)
class Tokens:
    ids: np.ndarray
    """[tokens], with no special tokens."""
    boxes: np.ndarray
    """[tokens, 4]: left, top, right and bottom, from 0 to 1,000."""
    of_characters: np.ndarray
    """[chars]: each character's token. A space has the token before it."""


def tokenize(document: Document, tokenizer: Any) -> Tokens:
    texts = [box.text for box in document.boxes]
    pieces = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids: list[int] = []
    owners, firsts = [], []
    for box, start in enumerate(document.starts[:-1].tolist()):
        own = pieces["input_ids"][box] or [tokenizer.unk_token_id]  # A blank box is still on the page.
        ids += own
        owners += [box] * len(own)
        firsts += [start, *(start + first for first, _ in pieces["offset_mapping"][box][1:])]
    shares = geometry.in_frame(document.level_extents, geometry.frame_of(document.level_extents))
    boxes = (_MARGIN + shares * (_GRID - 2 * _MARGIN)).round().astype(np.int64)
    of_characters = np.searchsorted(firsts, np.arange(document.length), side="right") - 1
    return Tokens(np.array(ids, np.int64), boxes[owners], of_characters)


def windows(count: int, room: int) -> list[tuple[slice, slice]]:
    """(the tokens that a window reads, the part of its output that is kept). The parts tile `count` tokens.

    Windows overlap by a quarter or more and meet in the middle, so that every token has context.
    """
    number = 1 + max(0, -(-(count - room) // (room - room // 4)))
    starts = np.linspace(0, max(count - room, 0), number).round().astype(int).tolist()
    cuts = [0, *((before + room + after) // 2 for before, after in pairwise(starts)), count]
    return [
        (slice(start, start + room), slice(first - start, stop - start))
        for start, (first, stop) in zip(starts, pairwise(cuts), strict=True)
    ]


def framed(tokens: Tokens, window: slice, first_id: int, last_id: int) -> tuple[np.ndarray, np.ndarray]:
    """A window's ids and boxes between the two special tokens, with the boxes that LayoutLM gives those."""
    boxes = np.vstack([np.zeros(4, np.int64), tokens.boxes[window], np.full(4, _GRID)])
    return np.r_[first_id, tokens.ids[window], last_id], boxes
