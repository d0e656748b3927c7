"""Errors that the command line shows as a few lines, without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A user's mistake. The message names the key, or the file and record, and the remedy."""


class RunError(RuntimeError):
    """A run cannot go on: it diverged, the disk is full, another process died."""


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence with a leading space that offers the closest choices, or '' if none is close."""
    close = difflib.get_close_matches(name, list(choices), n=3)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def listed(names: Iterable[object], limit: int = 8) -> str:
    """The first few names, and how many more there are."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more
