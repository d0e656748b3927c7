"""The schema of CORD-r and EC-FUNSD: OCR segments, and entities that list the ids of their words.

A segment is a box. Its "words" are words in EC-FUNSD and characters in CORD-r.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.coco import entries, id_field
from pipeline.data.files import folded
from pipeline.data.records import Tally, located
from pipeline.data.text import read_json
from pipeline.tasks.kie.documents import Box, Entity, Piece
from pipeline.tasks.kie.entities import entity_from
from pipeline.tasks.kie.formats import (
    MAX_FILE_BYTES,
    NO_ENTITY,
    checked_corners,
    make_box,
    text_field,
    upright_corners,
)

Words = dict[int | str, Piece]
"""A word's id -> where it stands."""


def read_page(path: Path, labelled: bool, tally: Tally) -> tuple[list[Box], list[Entity] | None]:
    """The boxes in the file's order, and with `labelled` the entities. A box's type is its main label."""
    page, boxes = read_json(path, MAX_FILE_BYTES), []
    words: Words = {}
    with located(path):
        for place, segment in enumerate(entries(page, "document")):
            with located(f"document[{place}]"):
                where = f"{path.name}:document[{place}]"
                text, written = text_field(segment), _words(segment, labelled)
                parts = [text_field(word) for word in written]
                if written and _without_spaces(text) != _without_spaces("".join(parts)):
                    tally.add("Segments whose text differs from their words, read as their words", where)
                    text = ("" if max(map(len, parts)) == 1 else " ").join(parts)
                boxes.append(make_box(place, _corners(segment), text, None, where, tally))
                if labelled:
                    _locate(written, boxes[-1], words)
        if not labelled:
            return boxes, None
        entities = _entities(page, words, {box.place: box.text for box in boxes}, path.name, tally)
        for name in sorted(page.keys() - {"document", "label_entities", "img", "uid"}):
            tally.add("Fields that are not read", ascii(name), bool(page[name]))
    return _typed(boxes, entities), entities


def _words(segment: Any, needed: bool) -> list[Any]:
    return entries(segment, "words") if needed or "words" in segment else []


def _corners(segment: Any) -> tuple[float, ...]:
    if segment.get("bndbox") is None:
        return upright_corners(records.numbers(records.field(segment, "box"), "box", 4))
    corners = records.sequence(segment["bndbox"], "bndbox", 4)
    return checked_corners([x for one in corners for x in records.numbers(one, "a corner of bndbox", 2)])


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _locate(written: Sequence[Any], box: Box, words: Words) -> None:
    """Adds a segment's words, which spell its text but for the spaces."""
    filled, done = [at for at, char in enumerate(box.text) if not char.isspace()], 0
    for word in written:
        key, length = id_field(word, "id"), len(_without_spaces(text_field(word)))
        if key in words:
            raise InputError(f"the word id {key!r} is used twice. Each word of a page needs its own.")
        start, stop = (filled[done], filled[done + length - 1] + 1) if length else (0, 0)
        words[key], done = Piece(box.place, start, stop), done + length


def _entities(page: Any, words: Words, texts: Mapping[int, str], name: str, tally: Tally) -> list[Entity]:
    if "label_entities" not in page:
        raise InputError("'label_entities' is missing. Add the page's labels; --mode=predict needs none.")
    entities = []
    for index, record in enumerate(entries(page, "label_entities")):
        with located(f"label_entities[{index}]"):
            label = records.text(records.field(record, "label"), "label")
            keys = [records.identifier(key, "each value of word_idx") for key in entries(record, "word_idx")]
            if unknown := [key for key in keys if key not in words]:
                raise InputError(f"word_idx has {unknown[0]!r}, but no word of the page has that id.")
        entity, where = entity_from(label, (words[key] for key in keys), texts), f"{name}:{index}"
        if folded(label) in NO_ENTITY:
            tally.add("Entities labelled as other text, tagged O", where)
        else:
            tally.add("Entities with no text, scored as missed", where, not entity.pieces)
            entities.append(entity)
    return entities


def _typed(boxes: Sequence[Box], entities: Sequence[Entity]) -> list[Box]:
    """Each box with the label of most of its characters, spaces aside; None if most have no label."""
    labels: list[dict[int, str]] = [{} for _ in boxes]
    for label, pieces in entities:
        for place, start, stop in pieces:
            labels[place] |= dict.fromkeys(range(start, stop), label)
    votes = (
        Counter(own.get(at) for at, char in enumerate(box.text) if not char.isspace())
        for box, own in zip(boxes, labels, strict=True)
    )
    return [
        box._replace(type=max(count, key=count.__getitem__, default=None))
        for box, count in zip(boxes, votes, strict=True)
    ]
