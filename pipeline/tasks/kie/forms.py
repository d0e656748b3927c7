"""The original schemas of FUNSD and CORD: one JSON file a page. Each entity becomes one typed box."""

import re
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.boxes import enclosing
from pipeline.data.coco import entries
from pipeline.data.records import Tally, located
from pipeline.data.text import read_json, read_text
from pipeline.tasks.kie.documents import Box, Grouping, Word
from pipeline.tasks.kie.formats import (
    CORNERS,
    MAX_FILE_BYTES,
    checked_corners,
    make_box,
    text_field,
    upright_corners,
)

ENTITY_LISTS = {"funsd": "form", "cord": "valid_line"}
"""Format -> the key of a page's entities."""
_PAGE_LISTS = ENTITY_LISTS | {"segments": "document"}


def format_of(path: Path) -> str | None:
    """That of a page in JSON, found without parsing the file."""
    text = read_text(path, MAX_FILE_BYTES)
    return next((name for name, key in _PAGE_LISTS.items() if re.search(rf'"{key}"\s*:\s*\[', text)), None)


def read_page(path: Path, format: str, labelled: bool, tally: Tally) -> tuple[list[Box], list[Grouping]]:
    """The boxes in the file's order, and what else it says of each. Without `labelled`, no label is read."""
    page, key = read_json(path, MAX_FILE_BYTES), ENTITY_LISTS[format]
    boxes: list[Box] = []
    groupings = []
    with located(path):
        for place, entity in enumerate(entries(page, key)):
            with located(f"{key}[{place}]"):
                corners, text, grouping = (_funsd_entity if format == "funsd" else _cord_entity)(entity)
                label = "label" if format == "funsd" else "category"
                kind = records.text(records.field(entity, label), label) if labelled else None
                boxes.append(make_box(place, corners, text, kind, f"{path.name}:{key}[{place}]", tally))
                groupings.append(grouping)
        for name in sorted(page.keys() - {key, "meta"}):
            tally.add("Fields that are not read", ascii(name), bool(page[name]))
    if labelled:
        links = {link for grouping in groupings for link in grouping.links}
        tally.add("Links between entities, which are not trained on", count=len(links))
        groups = {grouping.group for grouping in groupings} - {None}
        tally.add("Groups of entities, which are not trained on", count=len(groups))
    return boxes, groupings


def _funsd_entity(entity: Any) -> tuple[tuple[float, ...], str, Grouping]:
    def box_of(record: Any) -> tuple[float, ...]:
        return upright_corners(records.numbers(records.field(record, "box"), "box", 4))

    corners = box_of(entity)
    words = tuple(
        Word(box_of(word), text_field(word)) for word in records.sequence(entity.get("words", []), "words")
    )
    links = []
    for link in records.sequence(entity.get("linking", []), "linking"):
        source, target = (records.identifier(end, "an id") for end in records.sequence(link, "a link", 2))
        links.append((source, target))
    return corners, text_field(entity), Grouping(words, _optional_id(entity, "id"), links=tuple(links))


def _cord_entity(entity: Any) -> tuple[tuple[float, ...], str, Grouping]:
    words = []
    for word in entries(entity, "words"):
        quad = records.field(word, "quad")
        corners = checked_corners([records.number(records.field(quad, name), name) for name in CORNERS])
        words.append(Word(corners, text_field(word), str(word.get("is_key")).lower() in ("1", "1.0", "true")))
    if not words:
        raise InputError("it has no words, and so no place on the page. Remove it.")
    points = [point for word in words for point in zip(word.corners[::2], word.corners[1::2], strict=True)]
    text = " ".join(filter(None, (word.text.strip() for word in words)))
    groups = {name: _optional_id(entity, f"{name}_id") for name in ("group", "sub_group")}
    return (
        upright_corners(enclosing(points)),
        text,
        Grouping(tuple(words), None, groups["group"], groups["sub_group"]),
    )


def _optional_id(record: Any, key: str) -> int | str | None:
    return None if record.get(key) is None else records.identifier(record[key], key)
