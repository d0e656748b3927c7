"""Looks at the start of an iterable data set without moving it."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any


def state_of(stream: Any) -> Any:
    """A copy of the stream's position, or None if it cannot tell and restore one."""
    stateful = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
    return copy.deepcopy(stream.state_dict()) if stateful else None


@contextlib.contextmanager
def rewinding(stream: Any) -> Iterator[None]:
    """Afterwards, a stream that keeps a position of its own is back where it was."""
    state = state_of(stream)
    try:
        yield
    finally:
        if state is not None:
            stream.load_state_dict(state)
