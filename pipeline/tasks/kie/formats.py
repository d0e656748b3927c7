"""What the formats share: boxes, and the key files of PICK's layout and of raw SROIE."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.records import Tally, located
from pipeline.data.text import parse_json, read_text
from pipeline.tasks.kie.documents import Box, Key

FORMATS = ("pick", "sroie", "funsd", "cord", "segments")
NO_ENTITY = ("other", "o", "")
"""Box types that never name an entity."""
CORNERS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
MAX_FILE_BYTES = 2**24
MAX_COORDINATE = 10**6


def checked_corners(values: Sequence[float]) -> tuple[float, ...]:
    if max(map(abs, values)) > MAX_COORDINATE:
        raise InputError(f"a corner is beyond {MAX_COORDINATE:,} pixels, the limit.")
    return tuple(values)


def upright_corners(box: Sequence[float]) -> tuple[float, ...]:
    left, top, right, bottom = box
    return checked_corners((left, top, right, top, right, bottom, left, bottom))


def text_field(record: Any) -> str:
    """It may be empty."""
    value = records.field(record, "text")
    return value if isinstance(value, str) else records.text(value, "text")


def make_box(
    place: int, corners: tuple[float, ...], text: str, kind: str | None, where: str, tally: Tally
) -> Box:
    tally.add("Empty transcripts, read as one space", where, not text.strip())
    return Box(place, corners, text.strip() or " ", kind)


def read_keys(path: Path, tally: Tally) -> dict[str, Key]:
    """Entity -> its text, or its texts if the file lists several. Empty ones are left out."""
    content = read_text(path, MAX_FILE_BYTES)
    parsed = parse_json(content, str(path))
    keys: dict[str, Key] = {}
    with located(path):
        records.mapping(parsed, "the file")
        # A total written as the number 9.00 has to keep its digits.
        for name, value in json.loads(content, parse_float=str, parse_int=str).items():
            entity = records.text(name, "an entity's name")
            written = value if isinstance(value, list) else [value]
            filled = [one for one in written if one is not None and (not isinstance(one, str) or one.strip())]
            texts = tuple(records.text(one, f"the value of {entity!r}") for one in filled)
            if not texts:
                tally.add("Empty keys, taken as absent", f"{entity} of {path.stem}")
            elif entity in keys:
                raise InputError(f"the entity {entity!r} appears twice. Keep one of them.")
            else:
                keys[entity] = texts[0] if len(texts) == 1 else texts
                tally.add(
                    "Keys with several values, of which one is answered",
                    f"{entity} of {path.stem}",
                    len(texts) > 1,
                )
    return keys
