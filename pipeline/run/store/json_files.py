"""A run's JSON files."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline import atomic
from pipeline.core.errors import InputError


def finite_json(value: Any) -> Any:
    """JSON values, with null for NaN and infinity and with lists for arrays."""
    if isinstance(value, Mapping):
        return {str(key): finite_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_json(item) for item in value]
    if hasattr(value, "tolist"):
        return finite_json(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    with atomic.replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def read_if_whole(path: Path) -> dict[str, Any] | None:
    """The file's JSON object, or None if the file is missing or holds anything else."""
    try:
        value = read_json(path)
    except (FileNotFoundError, NotADirectoryError, InputError):
        return None
    return value if isinstance(value, dict) else None
