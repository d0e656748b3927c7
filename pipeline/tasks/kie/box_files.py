"""Tables of OCR boxes, as PICK and SROIE keep them and as spreadsheets save them again."""

import re
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.files import folded
from pipeline.data.records import Tally, located
from pipeline.data.tables import Row, read_table
from pipeline.tasks.kie.documents import Box
from pipeline.tasks.kie.formats import CORNERS, MAX_FILE_BYTES, NO_ENTITY, checked_corners, make_box

_TEXT_COLUMNS = ("transcript", "transcription", "text", "words")
_TYPE_COLUMNS = ("type", "label", "entity", "tag", "class", "kind")
_LINES_TO_SUSPECT_A_COLUMN = 5
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_THOUSANDS = re.compile(r"\s*[1-9]\d?\.\d{3}(,\d+)?\s*")
_STARTS_ROW = re.compile(r'(\W*\d[\d."]*\s*[\t;,]){4}')
# Three digits after a comma may be thousands, so those are refused.
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?!\d{3}\s*$)")


class _Line(NamedTuple):
    number: int
    corners: tuple[float, ...]
    cells: list[str]
    """The transcript, which falls apart at delimiters that are not in quotes, and perhaps a type."""


@dataclass(frozen=True)
class BoxFile:
    path: Path
    delimiter: str
    lines: list[_Line]

    def boxes(self, typed: bool, tally: Tally) -> list[Box]:
        """In the file's order. If `typed`, a line's last cell is its type."""
        boxes: list[Box] = []
        for number, corners, cells in self.lines:
            if typed and len(cells) < 2:
                raise InputError(
                    f"{self.path}, line {number}: the type is missing after the transcript. Add one, such as "
                    "other. For files with no type column, set config.data.box_types=no."
                )
            text = self.delimiter.join(cells[:-1] if typed else cells)
            kind = cells[-1].strip() if typed else None
            boxes.append(make_box(len(boxes), corners, text, kind, f"{self.path.name}:{number}", tally))
        return boxes

    def has_types(self, entities: Collection[str]) -> bool:
        """Whether a PICK file that needs no type column has one all the same."""
        tails = [folded(line.cells[-1].strip()) for line in self.lines if len(line.cells) > 1]
        known = sum(tail in {*map(folded, entities), *NO_ENTITY} - {""} for tail in tails)
        if known and (len(tails) == len(self.lines) or known > len(self.lines) / 2):
            return True
        if len(tails) == len(self.lines) >= _LINES_TO_SUSPECT_A_COLUMN:
            raise InputError(
                f"{self.path}: every line ends in a further field, such as {reprlib.repr(tails[0])}. If that "
                "is a type column, set config.data.box_types=yes; if it belongs to the transcripts, no."
            )
        return False


def read_box_file(path: Path, format: str, tally: Tally) -> BoxFile:
    """A line is a box's eight coordinates and its transcript. In PICK's format, an index comes first."""
    columns = ("index", *CORNERS) if format == "pick" else CORNERS
    table = read_table(path, len(columns) + 1, _STARTS_ROW.match, MAX_FILE_BYTES)
    tally.add("Box files read as CSV, less the quotes around their cells", path.name, table.unquoted)
    first = next((at for at, row in enumerate(table.rows) if not _is_heading(row.cells, len(columns))), 0)
    tally.add("Header lines, skipped", path.name, first)
    rows = table.rows[first:]
    if first:
        with located(f"{path}, line {table.rows[first - 1].number}"):
            rows = _in_usual_order(table.rows[first - 1].cells, rows, columns, tally)
    if table.delimiter == ";":
        _refuse_thousands([cell for row in rows for cell in row.cells[len(columns) - 8 : len(columns)]], path)
    lines = []
    for number, cells in _without_padding(rows, len(columns), path, tally):
        with located(f"{path}, line {number}"):
            try:
                if len(cells) <= len(columns):
                    raise InputError(
                        f"there are {len(cells)} fields in {reprlib.repr(table.delimiter.join(cells))}."
                    )
                written = (_DECIMAL_COMMA.sub(".", cell) for cell in cells)
                values = [records.number(cell, name) for name, cell in zip(columns, written, strict=False)]
            except InputError as error:
                layout = ",".join([*columns, "transcript"])
                raise InputError(f"{error} A line is {layout}, with commas, tabs or semicolons.") from None
            lines.append(_Line(number, checked_corners(values[-8:]), cells[len(columns) :]))
    shifted = format == "sroie" and all(
        len(line.cells) > 1 and _NUMBER.fullmatch(line.cells[0]) for line in lines
    )
    if shifted and len(lines) >= _LINES_TO_SUSPECT_A_COLUMN:
        raise InputError(
            f"{path}: every transcript starts with a number of its own, so the lines have a column too many "
            f"for {','.join(columns)},transcript. If the first is an index, set config.data.format=pick."
        )
    return BoxFile(path, table.delimiter, lines)


def _refuse_thousands(numbers: Sequence[str], path: Path) -> None:
    """Where tables have semicolons, 1.290 is often 1290. Other numbers with a point show that it is not."""
    pointed = [number for number in numbers if "." in number]
    if 0 < len(pointed) < len(numbers) and all(map(_THOUSANDS.fullmatch, pointed)):
        raise InputError(
            f"{path}: the point in {pointed[0]!r} may mark thousands. Save it without such marks."
        )


def _is_heading(cells: Sequence[str], numbers: int) -> bool:
    """A title or a header has words where a box has numbers. pandas may number the columns instead."""
    if len(cells) > numbers and [cell.strip() for cell in cells] == [str(at) for at in range(len(cells))]:
        return True
    numeric = [bool(_NUMBER.fullmatch(cell)) for cell in cells[:numbers]]
    return not numeric[0] and sum(numeric) < 2


def _in_usual_order(header: list[str], rows: list[Row], columns: Sequence[str], tally: Tally) -> list[Row]:
    """A header that names x1 to y4 decides which column is which. Any other header is only skipped."""
    keys = [folded(cell.strip()) for cell in header]
    if not set(CORNERS) <= set(keys):
        return rows
    corners = [keys.index(corner) for corner in CORNERS]
    text = next((keys.index(name) for name in _TEXT_COLUMNS if name in keys), None)
    kind = [keys.index(name) for name in _TYPE_COLUMNS if name in keys and "index" in columns][:1]
    in_place = corners == list(range(len(columns) - len(CORNERS), len(columns)))
    after = [key for key in keys[len(columns) :] if key]
    if in_place and (text is None or (text == len(columns) and len(after) <= 1 + ("index" in columns))):
        return rows
    if text is None:
        raise InputError(f"the columns are in an unusual order, so head the transcripts' {_TEXT_COLUMNS[0]}.")
    for at, key in enumerate(keys):
        tally.add(
            "Columns of box files that are not read",
            key,
            key not in ("", "index") and at not in (*corners, text, *kind),
        )
    ordered = []
    for number, cells in rows:
        if len(cells) < len(keys):
            raise InputError(f"it has {len(keys)} columns, but line {number} has {len(cells)} fields.")
        stop = text + 1 + len(cells) - len(keys)  # Surplus cells are pieces of the transcript.
        single = [*cells[:text], "", *cells[stop:]]
        numbers = ["0"] * ("index" in columns) + [single[at] for at in corners]
        ordered.append(Row(number, [*numbers, *cells[text:stop], *(single[at] for at in kind)]))
    return ordered


def _without_padding(rows: list[Row], numbers: int, path: Path, tally: Tally) -> list[Row]:
    """The rows, less the empty last cells that a spreadsheet adds to make them even."""
    note = "Box files with empty last cells, read without them"
    if len(rows) > 2 and all(len(row.cells) > numbers + 1 and not row.cells[-1].strip() for row in rows):
        tally.add(note, path.name)
        rows = [Row(number, cells[:-1]) for number, cells in rows]
    even = len({len(row.cells) for row in rows}) == 1 and len(rows[0].cells) > numbers + 1
    if even and sum(not row.cells[-1] for row in rows) > max(len(rows) / 2, 2):
        tally.add(note, path.name)
        for _, cells in rows:
            while len(cells) > numbers + 1 and not cells[-1]:
                cells.pop()
    return rows
