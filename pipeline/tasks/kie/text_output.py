"""PICK's own output: a text file for each document, with `entity<TAB>text` for each span or entity."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_FORMULA = re.compile(r"[=@]|[+-](?![\d.,]*$)")


def files_fn(record: Mapping[str, Any]) -> dict[str, str]:
    found = record.get("entities", record["spans"])
    lines = [f"{_cell(one['entity'])}\t{_cell(one['text'])}\n" for one in found]
    return {f"{Path(record['id']).stem}.txt": "".join(lines)}


def _cell(text: str) -> str:
    """One cell of one line, with an apostrophe before what a spreadsheet would run as a formula."""
    text = re.sub(r"[^\S ]", " ", text).strip()
    return f"'{text}" if _FORMULA.match(text.lstrip('"')) else text
