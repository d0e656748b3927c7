"""Paths that the user names."""

import os
import re
from pathlib import Path

from pipeline.core.errors import InputError

PathLike = str | os.PathLike[str]

# pathlib turns the two slashes of a URL into one.
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")


def local_path(path: PathLike, option: str) -> Path:
    """Refuses a URL, which would otherwise become a local folder named after its scheme."""
    if _URL.match(os.fspath(path)):
        raise InputError(
            f"{option}={os.fspath(path)} is a URL, and only paths on a mounted disk can be used. "
            "Mount the bucket, or name a local folder."
        )
    return Path(path).expanduser()
