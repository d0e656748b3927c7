"""Reading the fields of parsed records, with errors that name the file and the record.

with located(f"{path}, annotation {index}"):
    box = numbers(field(record, "bbox"), "bbox", 4)
"""

import math
import re
import reprlib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pipeline.core.errors import InputError, listed
from pipeline.data.files import folded

MAX_MAGNITUDE = 2**63


@contextmanager
def located(where: object) -> Iterator[None]:
    """Puts `where` in front of any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def mapping(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} should be a JSON object, not {reprlib.repr(value)}.")
    return value


def sequence(value: Any, name: str, length: int | None = None) -> list[Any]:
    if not isinstance(value, list) or length not in (None, len(value)):
        wanted = "a list" if length is None else f"a list of {length} values"
        raise InputError(f"{name} should be {wanted}, not {reprlib.repr(value)}.")
    return value


def field(record: Any, key: str) -> Any:
    if key not in mapping(record, "the record"):
        raise InputError(f"{key!r} is missing (the keys are: {listed(record) or 'none'}).")
    return record[key]


def number(value: Any, name: str) -> float:
    """A finite number, which may be written as a string."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) < MAX_MAGNITUDE:
        raise InputError(f"{name} should be a finite number, not {reprlib.repr(value)}.")
    return result


def numbers(value: Any, name: str, length: int | None = None) -> list[float]:
    return [number(item, f"each value of {name}") for item in sequence(value, name, length)]


def integer(value: Any, name: str) -> int:
    """A whole number, which may be written as 3, 3.0 or "3"."""
    result = number(value, name)
    if not result.is_integer():
        raise InputError(f"{name} should be a whole number, not {reprlib.repr(value)}.")
    return value if isinstance(value, int) else int(result)


def index(value: Any, name: str, length: int) -> int:
    """A position, from 0, in a list of `length` items."""
    result = integer(value, name)
    if not 0 <= result < length:
        allowed = (
            f"it should be from 0 to {length - 1}" if length else "the list that it points into is empty"
        )
        raise InputError(f"{name} is {result}, but {allowed}.")
    return result


def text(value: Any, name: str) -> str:
    """A name, stripped and with its accents composed. A number is taken as its digits."""
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise InputError(f"{name} should be some text, not {reprlib.repr(value)}.")
    return unicodedata.normalize("NFC", str(value).strip())


def identifier(value: Any, name: str) -> int | str:
    """An id, such that 7, 7.0 and "7" are the same. Other strings stay strings."""
    if isinstance(value, float):
        return integer(value, name)
    written = text(value, name)
    digits = written.removeprefix("-").removesuffix(".0")
    return int(written.removesuffix(".0")) if digits.isdecimal() and len(digits) < 40 else written


def name_key(name: str) -> str:
    """Labels match whatever their case, and whether words are joined by a space, _ or -."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", folded(name).strip())


def names_by_id(kind: str, named_ids: Iterable[tuple[Any, Any]]) -> dict[int | str, str]:
    """Id -> name, for a `kind` such as "class". Files that were merged repeat entries, which is no fault."""
    names: dict[int | str, str] = {}
    for written_id, written_name in named_ids:
        key = identifier(written_id, f"a {kind} id")
        name = text(written_name, f"the name of {kind} {key}")
        if name_key(names.setdefault(key, name)) != name_key(name):
            raise InputError(f"the {kind} id {key} is given to both {names[key]!r} and {name!r}.")
    return names


class Tally:
    """Counts what was dropped, cut or guessed, to be reported once with a few examples."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = defaultdict(int)
        self._examples: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, what: str, example: object = None, count: int = 1) -> None:
        if count:
            self._counts[what] += count
            if example is not None and len(self._examples[what]) < 3:
                self._examples[what][str(example)] = None

    def lines(self) -> list[str]:
        return [
            f"{what}: {count:,}"
            + (f" (e.g. {', '.join(self._examples[what])})" if self._examples[what] else "")
            for what, count in self._counts.items()
        ]
