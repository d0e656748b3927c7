"""Split lists: files that name a split's examples, one a line."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.files import children, folded, list_files, portable
from pipeline.data.records import Tally, name_key
from pipeline.data.splits import is_trainval, role_of, split_of
from pipeline.data.tables import TABLE_SUFFIXES, Row, read_table
from pipeline.data.text import read_lines

Item = TypeVar("Item", bound=Hashable)

_NAME_COLUMNS = ("file name", "filename", "file", "path", "image", "segment", "name")
_MOST_NAMES_FOR_A_HINT = 10_000


def is_list(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()


def layout_folder(root: Path, holds_data: Callable[[Path], object]) -> Path:
    """`root`, or if it holds no data itself, the only folder in it that does. Lists may lie beside that."""
    if holds_data(root):
        return root
    inner = [child for child in children(root) if child.is_dir() and holds_data(child)]
    return inner[0] if len(inner) == 1 else root


def find_lists(
    root: Path, folders: Sequence[Path | None], suffixes: Collection[str], *, plain_names: bool = False
) -> list[Path]:
    """The lists in the first of `folders` that has any, or else those beside `root` that start with its name.

    With `plain_names`, a list in the folders is called just train.txt or the like, and not cat_train.txt.
    """
    for folder in filter(None, folders):
        if found := [path for path in _lists_in(folder, suffixes) if path.stem.isalpha() or not plain_names]:
            return found
    root = root.resolve()
    own = re.compile(re.escape(folded(root.name)) + r"[\W_]+(train|val|dev|test)")
    try:
        return [path for path in _lists_in(root.parent, suffixes) if own.match(folded(path.name))]
    except InputError:  # On a shared machine, the folder above may be closed to this user.
        return []


def find_image_lists(root: Path, folders: Sequence[Path | None], annotations: Iterable[Path]) -> list[Path]:
    """Text files, or else tables. Beside annotations named after their splits, a table is no list."""
    lists = find_lists(root, folders, [".txt"], plain_names=True)
    if lists or any(role_of(path, root) for path in annotations):
        return lists
    return find_lists(root, folders, TABLE_SUFFIXES, plain_names=True)


def _lists_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    return [path for path in list_files(folder, suffixes) if split_of(path.stem) or is_trainval(path.stem)]


def listed_items(
    path: Path, find_fn: Callable[[str], Sequence[Item]], known: Collection[str], tally: Tally, thing: str
) -> list[Item]:
    """The items that a list names, in its order.

    Args:
        path: One name a line, or a table with the names in a column.
        find_fn: A name -> the items that it may mean.
        known: Names to suggest in place of a wrong one.
        tally: Counts headers and repeated lines.
        thing: What an item is called in errors, such as "annotated image".
    """
    lines = read_lines(path)
    if not all(find_fn(line) for _, line in lines):
        lines = _name_column(path, find_fn, tally)
    selected: dict[Item, None] = {}
    for number, line in lines:
        matches = find_fn(line)
        if not matches:
            wanted = line if any("/" in name for name in known) else portable(line).stem
            hint = did_you_mean(wanted[:200], known) if len(known) < _MOST_NAMES_FOR_A_HINT else ""
            raise InputError(f"{path}, line {number}: no {thing} is called {line[:200]!r}.{hint}")
        if len(matches) > 1:
            raise InputError(
                f"{path}, line {number}: {len(matches)} {thing}s are called {line!r}. Give its folder too."
            )
        tally.add(f"Repeated lines in {path.name}, used once", line, int(matches[0] in selected))
        selected[matches[0]] = None
    if not selected:
        raise InputError(f"{path} is empty. List one {thing} a line, or remove the file.")
    return list(selected)


def _name_column(path: Path, find_fn: Callable[[str], object], tally: Tally) -> list[tuple[int, str]]:
    """(line number, name). With no header, a row of several cells has an index first and the name last."""
    table = read_table(path)
    rows = [Row(number, _trimmed(cells)) for number, cells in table.rows]

    def names_nothing(row: Row) -> bool:
        return not any(cell and find_fn(cell) for cell in row.cells)

    # Titles are narrower than the table, and a header is as wide but has no digit.
    first = len(
        list(takewhile(lambda row: len(row.cells) < len(rows[-1].cells) and names_nothing(row), rows))
    )
    column = None
    if (
        first + 1 < len(rows)
        and names_nothing(rows[first])
        and not re.search(r"\d", "".join(rows[first].cells))
    ):
        header = [name_key(cell) for cell in rows[first].cells]
        column = next((header.index(name) for name in _NAME_COLUMNS if name in header), None)
        first += 1
    for row in rows[:first]:
        tally.add("Header lines, skipped", f"{path.name}: {row.cells[-1][:40]}")
    rows = rows[first:]
    names = []
    for number, cells in rows:
        if (
            len(rows[0].cells) == 1 or len(rows[-1].cells) == 1
        ):  # In a plain list, a comma belongs to the name.
            names.append((number, table.delimiter.join(cells)))
        elif column is not None and column < len(cells):
            names.append((number, cells[column]))
        elif len(cells) <= 3 and (len(cells) == 1 or cells[0].isdecimal() or not find_fn(cells[0])):
            names.append((number, cells[-1]))
        else:
            raise InputError(
                f"{path}, line {number}: there are {len(cells)} fields. A line is a name, or "
                "index,document_type,file_name. In any other table, head the names' column file_name."
            )
    return names


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while len(cells) > 1 and not cells[-1]:
        cells.pop()
    return cells
