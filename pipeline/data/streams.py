"""Reads an iterable data set without moving the user's own object."""

import copy
from typing import Any


def is_stateful(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def fresh(stream: Any) -> Any:
    """A copy of a stream that keeps a position or an epoch. Any other stream as it is."""
    if not (is_stateful(stream) or hasattr(stream, "set_epoch")):
        return stream
    try:
        return copy.deepcopy(stream)
    except TypeError:  # It holds something like an open file, which the copy then shares.
        return copy.copy(stream)
