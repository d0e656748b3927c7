"""Text and JSON files as people save them: with a BOM, in UTF-16, with CRLF or blank lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data.files import read_bytes

MAX_TEXT_BYTES = 2 * 2**30
_JSON_LINES = re.compile(r"\s*\{[^\r\n]*\}\s*?([\r\n]\s*\{|\Z)")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text, from UTF-8, UTF-16 or UTF-32. Line ends are left as they are."""
    content = read_bytes(path, max_bytes)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    # Not `splitlines`, which also splits at separators that may stand inside a JSON string.
    return enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1)


def read_lines(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> list[tuple[int, str]]:
    """(line number from 1, stripped text) for each line that is not blank."""
    return _filled(numbered_lines(read_text(path, max_bytes)))


def _filled(lines: Iterator[tuple[int, str]]) -> list[tuple[int, str]]:
    return [(number, line.strip()) for number, line in lines if line.strip()]


def _json_lines(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """(the file and line, for messages; the line's value) for each line that is not blank."""
    for number, line in _filled(numbered_lines(text)):
        where = f"{path}, line {number}"
        try:
            yield where, parse_json(line, where)
        except InputError as error:
            message = str(error).replace(f"{where}, line 1,", f"{where},")
            raise InputError(f"{message} Each line should hold one whole JSON object.") from None


def starts_json_lines(text: str) -> bool:
    """Whether the first line is a whole object, and no more of the same value follows it."""
    return _JSON_LINES.match(text) is not None


def read_json_records(path: Path) -> list[tuple[str, Any]]:
    """(the file and place, for messages; the record), from a JSON list or from JSON Lines."""
    text = read_text(path)
    if not text.lstrip().startswith("["):
        return list(_json_lines(text, path))
    return [
        (f"{path}, record {number}", one) for number, one in enumerate(parse_json(text, str(path)), start=1)
    ]


def read_json(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> Any:
    return parse_json(read_text(path, max_bytes), str(path))


def parse_json(text: str, where: str) -> Any:
    """Parses JSON, refusing repeated keys and nesting beyond Python's recursion limit."""
    if not text or text.isspace():
        raise InputError(f"{where} is empty; it should hold JSON.")
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
        if _SURROGATE.search(text):  # Half of a pair could be read, but never printed or saved.
            json.dumps(value, ensure_ascii=False).encode()
        return value
    except UnicodeEncodeError as error:
        nearby = error.object[max(error.start - 20, 0) : error.end + 20]
        raise InputError(f"{where}: half of a character's escape stands in {nearby!a}. Remove it.") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
        ) from None
    except RecursionError:
        raise InputError(
            f"{where}: the JSON is nested too deeply (the limit is about 1,000 levels)."
        ) from None
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in one object. Keep one of them.")
    return result
