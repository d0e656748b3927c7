"""Examples padded into batches. Every tensor starts with the documents' axis, and padding is 0.

    ids           [chars, 4]          of the character, its kind, its word and its edges
    owners        [chars]             the character's box
    positions     [chars]             in that box
    tags          [chars]
    mask          bool [chars]        False for padding
    boxes         [boxes, 4]          left, top, right, bottom, as shares of the image
    box_mask      bool [boxes]
    relations     [boxes, boxes, r]
    layout        [boxes, f]          with model.layout_features
    neighbours    [boxes, 4]          with model.neighbour_layers: the nearest box on each side + 1, or 0
    neighbour_gaps [boxes, 4, g]      where those lie
    link_relations [boxes, boxes, l]  with links
    links         [boxes, 2]          gold: the box in which an entity goes on + 1, and that it comes from
    text          [chars, t]          with a text encoder; `encode_fn` makes it of a list, `tokens`
    image         uint8 [3, h, w]     with a backbone
    strip_chars   [strips, width]     the character in each slot
    strip_owners  [strips, width]     its box + 1; 0 in an empty slot
    slots         [chars]             the character's place among the flattened strips

A box's characters attend only to each other. Padding each box to the longest would make most of that work
padding, so boxes are packed side by side into strips as wide as the longest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pipeline.data.order import Order
from pipeline.data.padding import Buckets, choose_buckets, pad_alike, pad_to, round_up
from pipeline.tasks.kie.documents import Document
from pipeline.tasks.kie.examples import Example

Batch = dict[str, Any]

_MIN_WIDTH = 16
_CHAR_MULTIPLE = 16  # The fused LSTM keeps a plan for each length that it has seen.


@dataclass(frozen=True)
class Layout:
    """The shapes of training batches."""

    width: int
    buckets: Buckets
    """Of (boxes, strips, characters)."""


def sizes_of(documents: Sequence[Document]) -> list[int]:
    """One number that bounds both the characters and the boxes, so that similar sizes pad little."""
    per_box = sum(d.length for d in documents) / sum(len(d.boxes) for d in documents)
    return [max(document.length, round(per_box * len(document.boxes))) for document in documents]


def plan_layout(documents: Sequence[Document], batch_size: int, buckets: int) -> Layout:
    width, sizes = _strip_width(documents), sizes_of(documents)
    shapes = np.array(
        [
            (len(document.boxes), _strip_count(_slots(document, width), width), document.length, size)
            for document, size in zip(documents, sizes, strict=True)
        ]
    )
    order = Order(len(documents), batch_size, seed=0, sizes=sizes)
    passes = range(max(500, len(documents) // batch_size + 1))
    largest = np.array([shapes[order.batch(number)].max(0) for number in passes])
    # A rung holds every document up to its size, whichever of them share a batch.
    tops = [shape[-1] for shape in choose_buckets(largest, buckets, multiple=1).shapes[:-1]]
    rungs = {tuple(shapes[shapes[:, -1] <= top, :-1].max(0).tolist()) for top in [*tops, max(sizes)]}
    return Layout(width, Buckets(tuple(sorted(rungs))))


def collate(examples: list[Example], layout: Layout | None = None) -> Batch:
    """Training examples are padded to `layout`, if there is one."""
    documents = [example.document for example in examples]
    layout = layout if examples[0].training else None
    width = layout.width if layout else _strip_width(documents)
    slots = [_slots(document, width) for document in documents]
    boxes, chars = max(len(d.boxes) for d in documents), max(d.length for d in documents)
    strips = max(_strip_count(own, width) for own in slots)
    if layout:
        boxes, strips, chars = layout.buckets.fit(boxes, strips, chars)
    chars = round_up(chars, _CHAR_MULTIPLE)
    room: dict[str, tuple[int, ...]] = dict.fromkeys(("image", "strip_chars", "strip_owners"), ())
    room |= dict.fromkeys(("relations", "link_relations"), (boxes, boxes))
    room |= dict.fromkeys(("boxes", "box_mask", "layout", "neighbours", "neighbour_gaps", "links"), (boxes,))

    rows = []
    for example, own in zip(examples, slots, strict=True):
        filled = np.zeros((2, strips * width), np.int64)
        filled[:, own] = np.arange(len(own)), example.arrays["owners"] + 1
        arrays = example.arrays | {
            "mask": np.ones(len(own), bool),
            "box_mask": np.ones(len(example.document.boxes), bool),
            "strip_chars": filled[0].reshape(strips, width),
            "strip_owners": filled[1].reshape(strips, width),
            "slots": own,
        }
        rows.append({key: pad_to(torch.from_numpy(a), room.get(key, (chars,))) for key, a in arrays.items()})
    batch: Batch = {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
    return batch | {"tokens": [example.tokens for example in examples]} if examples[0].tokens else batch


def align(batches: Sequence[Batch]) -> list[Batch]:
    """Pads micro-batches alike, but adds no document: the CNN's BatchNorm would see its blank page."""
    counts = dict.fromkeys(len(batch["mask"]) for batch in batches)
    return [padded for n in counts for padded in pad_alike([b for b in batches if len(b["mask"]) == n])]


def _strip_width(documents: Sequence[Document]) -> int:
    return max(_MIN_WIDTH, *(int(np.diff(document.starts).max()) for document in documents))


def _strip_count(slots: np.ndarray, width: int) -> int:
    return int(slots.max()) // width + 1


def _slots(document: Document, width: int) -> np.ndarray:
    """[chars]: longest first, each box goes into the first strip that has room."""
    lengths = np.diff(document.starts)
    firsts, used = np.zeros_like(lengths), [0] * len(lengths)
    for box in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[box])
        strip = next(strip for strip, taken in enumerate(used) if taken + length <= width)
        firsts[box] = strip * width + used[strip]
        used[strip] += length
    return np.arange(document.length) + np.repeat(firsts - document.starts[:-1], lengths)
