"""Makes Python's cycle collector run less often."""

import contextlib
import gc
from collections.abc import Iterator

_NEW_OBJECTS = 50_000


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """For work that makes many objects that last, such as importing, reading annotations and compiling.

    The collector would search them again and again, which takes a fifth of the time. Steps keep the usual
    setting, since one cycle there may hold a batch's activations.
    """
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _NEW_OBJECTS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
