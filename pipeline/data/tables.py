"""Tables as programs and spreadsheets save them: with commas, tabs or semicolons, quoted or not."""

import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.data.text import MAX_TEXT_BYTES, numbered_lines, read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_DELIMITERS = "\t;,"
_MOST_LINES_IN_A_CELL = 20

Lines = Sequence[tuple[int, str]]


class Row(NamedTuple):
    number: int
    """Of its first line, from 1."""
    cells: list[str]


class Table(NamedTuple):
    rows: list[Row]
    delimiter: str
    unquoted: bool
    """Whether quotes were removed from any cell."""


def read_table(
    path: Path,
    columns: int = 2,
    starts_row: Callable[[str], object] = bool,
    max_bytes: int = MAX_TEXT_BYTES,
) -> Table:
    """The rows that are not empty, header included. They may differ in length.

    Args:
        columns: The fewest cells of a usual row. The delimiter is the one that gives most rows as many.
        starts_row: Whether a line looks like a new row. Only others can be the rest of a quoted cell.
    """
    lines = [(number, line.strip(" ")) for number, line in numbered_lines(read_text(path, max_bytes))]
    lines = [(number, line) for number, line in lines if line.strip().strip(f'{_DELIMITERS}" ')]
    counts = {mark: sum(line.count(mark) >= columns - 1 for _, line in lines) for mark in _DELIMITERS}
    delimiter = max(counts, key=lambda mark: counts[mark]) if any(counts.values()) else ","
    return _split(_joined(lines, delimiter, starts_row), delimiter)


def _split(lines: Lines, delimiter: str) -> Table:
    """Many tools quote nothing, so quotes are removed only where they show that a CSV writer added them."""
    plain = [line.split(delimiter) for _, line in lines]
    parsed = [_parsed(line, delimiter) for _, line in lines]
    needed = [
        cells is not None and _needs_quotes(line, cells, delimiter)
        for (_, line), cells in zip(lines, parsed, strict=True)
    ]
    quoted = [cells != own for cells, own in zip(parsed, plain, strict=True)]
    # Some writers quote every text, perhaps all but the header.
    always = len(lines) > 1 and all(quoted[len(lines) > 2 :])
    is_csv = None not in parsed and (any(needed) or always)
    rows = [
        Row(number, cells if cells and (is_csv or needs) else own)
        for (number, _), own, cells, needs in zip(lines, plain, parsed, needed, strict=True)
    ]
    return Table(rows, delimiter, is_csv or any(needed))


def _parsed(line: str, delimiter: str) -> list[str] | None:
    """None if the line is not valid CSV."""
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True))
    except csv.Error:
        return None


def _needs_quotes(line: str, cells: list[str], delimiter: str) -> bool:
    special = [cell for cell in cells if delimiter in cell or '"' in cell or "\n" in cell]
    return line.startswith('"') or any('"' + cell.replace('"', '""') + '"' in line for cell in special)


def _joined(lines: Lines, delimiter: str, starts_row: Callable[[str], object]) -> Lines:
    """The lines, with those of a cell that holds line breaks made one."""
    joined, start = [], 0
    while start < len(lines):
        number, line = lines[start]
        start += 1
        longer = line
        following = lines[start : start + _MOST_LINES_IN_A_CELL] if _parsed(line, delimiter) is None else ()
        for count, (_, more) in enumerate(following, start=1):
            if starts_row(more):
                break
            longer += f"\n{more}"
            if _parsed(longer, delimiter) is not None:
                line, start = longer, start + count
                break
        joined.append((number, line))
    return joined
