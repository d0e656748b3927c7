"""The files of PICK's layout and of raw SROIE: boxes, keys and lists of documents."""

import csv
import json
import re
import reprlib
from collections.abc import Collection
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.files import folded
from pipeline.data.records import Tally, located
from pipeline.data.text import parse_json, read_lines, read_text
from pipeline.tasks.kie.documents import Box

FORMATS = ("pick", "sroie")
NO_ENTITY = ("other", "o", "")
"""Box types that never name an entity."""
MAX_FILE_BYTES = 2**24
MAX_COORDINATE = 10**6

_CORNERS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
_LINES_TO_SUSPECT_A_COLUMN = 5
_LEADING_NUMBER = re.compile(r"-?\d[\d.]* *,")


def read_boxes(path: Path, format: str, tally: Tally) -> list[Box]:
    """The boxes in the file's order. A type column is still part of their text: see `split_types`."""
    columns = ("index", *_CORNERS) if format == "pick" else _CORNERS
    boxes = []
    for place, (number, line) in enumerate(_box_lines(path, len(columns), tally)):
        # The transcript may hold commas.
        cells = line.split(",", len(columns))
        with located(f"{path}, line {number}"):
            try:
                if len(cells) <= len(columns):
                    raise InputError(f"there are {len(cells)} fields in {reprlib.repr(line)}.")
                values = [records.number(cell, name) for cell, name in zip(cells, columns, strict=False)]
            except InputError as error:
                layout = ",".join([*columns, "transcript"])
                raise InputError(f"{error} A line is {layout}, with commas and no header.") from None
            if max(map(abs, values[-8:])) > MAX_COORDINATE:
                raise InputError(f"a corner is beyond {MAX_COORDINATE:,} pixels, the limit.")
        tally.add("Empty transcripts, read as one space", f"{path.name}:{number}", not cells[-1].strip())
        boxes.append(Box(place, tuple(values[-8:]), cells[-1].strip() or " "))
    shifted = format == "sroie" and all(_LEADING_NUMBER.match(box.text) for box in boxes)
    if shifted and len(boxes) >= _LINES_TO_SUSPECT_A_COLUMN:
        raise InputError(
            f"{path}: every transcript starts with a number and a comma, so the lines have a column too many "
            f"for {','.join(columns)},transcript. If the first is an index, set config.data.format=pick."
        )
    return boxes


def _filled_lines(path: Path) -> list[tuple[int, str]]:
    return [(number, line) for number, line in read_lines(path, MAX_FILE_BYTES) if line.strip(", ")]


def _box_lines(path: Path, numbers: int, tally: Tally) -> list[tuple[int, str]]:
    """The lines, without the quotes or the empty last cells that a spreadsheet adds to make rows even."""
    lines = _filled_lines(path)
    if len(lines) > 2 and all(line.endswith(",") and line.count(",") > numbers for _, line in lines):
        tally.add("Box files with a comma at the end of every line, read without it", path.name)
        lines = [(number, line[:-1]) for number, line in lines]
    try:
        rows = [next(csv.reader([line], strict=True)) for _, line in lines]
    except csv.Error:
        return lines
    if len({len(row) for row in rows}) != 1:
        return lines
    # Quotes that a writer did not need are the transcript's own.
    quoted = any(
        line.startswith('"') or any("," in cell or ('"' in cell and cell not in line) for cell in row)
        for (_, line), row in zip(lines, rows, strict=True)
    )
    padded = len(rows[0]) > numbers + 1 and sum(not row[-1] for row in rows) > max(len(rows) / 2, 2)
    if not (quoted or padded):
        return lines
    tally.add("Box files read as a spreadsheet's CSV, less its quotes and empty last cells", path.name)
    for row in rows:
        while padded and len(row) > numbers + 1 and not row[-1]:
            row.pop()
    return [(number, ",".join(row)) for (number, _), row in zip(lines, rows, strict=True)]


def split_types(boxes: list[Box], path: Path, tally: Tally) -> list[Box]:
    """Takes what follows the last comma of each box's text as its type."""
    typed = []
    for box in boxes:
        text, comma, name = box.text.rpartition(",")
        if not comma:
            number = _filled_lines(path)[box.place][0]
            raise InputError(
                f"{path}, line {number}: the type is missing after the transcript. Add one, such as other. "
                "For files with no type column, set config.data.box_types=no."
            )
        tally.add("Empty transcripts, read as one space", path.name, not text.strip())
        typed.append(box._replace(text=text.strip() or " ", type=name.strip()))
    return typed


def has_types(boxes: list[Box], path: Path, entities: Collection[str]) -> bool:
    """Whether a PICK file that needs no type column has one all the same."""
    tails = [folded(box.text.rpartition(",")[2].strip()) for box in boxes if "," in box.text]
    known = sum(tail in {*map(folded, entities), *NO_ENTITY} - {""} for tail in tails)
    if known and (len(tails) == len(boxes) or known > len(boxes) / 2):
        return True
    if len(tails) == len(boxes) >= _LINES_TO_SUSPECT_A_COLUMN:
        raise InputError(
            f"{path}: every line ends in a comma and more text, such as {reprlib.repr(tails[0])}. If that "
            "is a type column, set config.data.box_types=yes; if it belongs to the transcripts, no."
        )
    return False


def read_keys(path: Path, tally: Tally) -> dict[str, str]:
    """Entity -> text, without the empty ones."""
    content = read_text(path, MAX_FILE_BYTES)
    parsed = parse_json(content, str(path))
    keys = {}
    with located(path):
        records.mapping(parsed, "the file")
        # A total written as the number 9.00 has to keep its digits.
        for name, value in json.loads(content, parse_float=str, parse_int=str).items():
            entity = records.text(name, "an entity's name")
            if value is None or (isinstance(value, str) and not value.strip()):
                tally.add("Empty keys, taken as absent", f"{entity} of {path.stem}")
            elif entity in keys:
                raise InputError(f"the entity {entity!r} appears twice. Keep one of them.")
            else:
                keys[entity] = records.text(value, f"the value of {entity!r}")
    return keys


def read_list(path: Path) -> list[tuple[int, str]]:
    """(line number, document name) from PICK's `index,document_type,file_name` or from one name a line."""
    names = []
    for number, line in _filled_lines(path):
        try:
            cells = next(csv.reader([line.rstrip(", ")])) if path.suffix.lower() == ".csv" else [line]
        except csv.Error as error:
            raise InputError(f"{path}, line {number}: {error}.") from None
        if len(cells) not in (1, 3):
            raise InputError(
                f"{path}, line {number}: there are {len(cells)} fields. "
                "A line is index,document_type,file_name."
            )
        names.append((number, cells[-1].strip()))
    return names
