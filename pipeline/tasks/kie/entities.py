"""Entities as sets of characters, which may lie in several boxes or share one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np

from pipeline.tasks.kie.documents import Document, Entity, Piece, Span


def entity_from(label: str, pieces: Iterable[Piece], texts: Mapping[int, str]) -> Entity:
    """The entity in its one spelling: no piece starts or ends with a space, and no two could be one.

    `texts` has each box's text by its place. The boxes keep the order in which `pieces` first names them.
    """
    owned: dict[int, set[int]] = defaultdict(set)
    for place, start, stop in pieces:
        owned[place].update(range(start, stop))
    runs = []
    for place, own in owned.items():
        marks = "".join(" " if char.isspace() else "-x"[at in own] for at, char in enumerate(texts[place]))
        runs += [Piece(place, *run.span()) for run in re.finditer("x([x ]*x)?", marks)]
    return Entity(label, tuple(runs))


def entity_of(spans: Sequence[Span], document: Document) -> Entity:
    """The entity that spans of one label make up."""
    parts = [(document.boxes[box], ends) for span in spans for box, *ends in document.pieces(span)]
    pieces = [Piece(box.place, *ends) for box, ends in parts]
    return entity_from(spans[0].entity, pieces, {box.place: box.text for box, _ in parts})


def gold_entities(document: Document) -> Sequence[Entity]:
    """Those that the file lists. In other formats, each gold span is one."""
    if document.entities is None:
        return [entity_of([span], document) for span in document.spans]
    return document.entities


def spans_in(entity: Entity, document: Document) -> list[Span]:
    """A span for each piece, less what the limits on boxes and characters have cut."""
    spans = []
    for place, start, stop in entity.pieces:
        if (box := document.box_at.get(place)) is not None:
            first, end = document.starts[box : box + 2].tolist()
            spans.append(Span(entity.label, first + start, min(first + stop, end) - 1))
    return [span for span in spans if span.first <= span.last]


def gold_links(document: Document, labels: Sequence[str]) -> np.ndarray:
    """[boxes, 2]: the box in which an entity of this box goes on, and that from which one comes.

    Boxes count from 1 here, and 0 is none.
    """
    links = np.zeros((len(document.boxes), 2), np.int64)
    for label, pieces in document.entities or ():
        boxes = dict.fromkeys(document.box_at[one.place] for one in pieces if one.place in document.box_at)
        for source, target in pairwise(boxes if label in labels else ()):
            links[source, 0], links[target, 1] = target + 1, source + 1
    return links
