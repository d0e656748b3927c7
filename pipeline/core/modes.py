"""Whether a step is running on real tensors, under `jit`'s tracer, or under a torch.func transform."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch

_TRACING = contextvars.ContextVar("tracing", default=False)


class UntraceableError(Exception):
    """A graph of this step would not compute what the step computes."""


def is_tracing() -> bool:
    return _TRACING.get()


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active()


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    token = _TRACING.set(True)
    try:
        yield
    finally:
        _TRACING.reset(token)
