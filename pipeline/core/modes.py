"""Whether a step is running on real tensors, under `jit`'s tracer, or under a torch.func transform."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor


class UntraceableError(Exception):
    """A graph of this step would not compute what the step computes."""


class Lender(Protocol):
    """What the collectives need of `lending.Lender`, while a model runs on sharded weights."""

    tables: list[Any]
    """The sets of weights that are being served."""

    def meet(self, reason: str) -> None:
        """Serves the other processes' requests for weights until all of them have come here."""

    def combine(self, tensors: Sequence[Tensor], collective: str) -> list[Tensor]:
        """Meets, and then runs a collective of `parallel.start`."""

    def whole(self, share: Tensor) -> Tensor | None:
        """The whole tensor, if `share` belongs to a weight that the other processes serve."""


class Tracer:
    """What a step asks of the tracer, because traced tensors have no values. `jit` has its own subclass."""

    restores_modules = False
    """Whether the tracer itself undoes what a traced call writes into the model's Python attributes."""
    lender: Lender | None = None
    """Set once the traced call has used sharded weights."""

    def stream(self, parts: tuple[Any, ...]) -> contextlib.AbstractContextManager[None]:
        """Marks the draws that an uncompiled step would seed from `parts`."""
        return contextlib.nullcontext()

    def step_number(self, step: Tensor) -> int:
        """The value of `state.step`, which decides the parts that `unfreeze_at` still holds."""
        raise UntraceableError("unfreeze_at changes the step as it goes")


_TRACER: contextvars.ContextVar[Tracer | None] = contextvars.ContextVar("tracer", default=None)
LENDER: contextvars.ContextVar[Lender | None] = contextvars.ContextVar("lender", default=None)


def tracer() -> Tracer | None:
    return _TRACER.get()


def lender() -> Lender | None:
    tracer = _TRACER.get()
    return tracer.lender if tracer else LENDER.get()


def is_tracing() -> bool:
    return _TRACER.get() is not None


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active()


@contextlib.contextmanager
def tracing(tracer: Tracer | None = None) -> Iterator[None]:
    token = _TRACER.set(tracer or Tracer())
    try:
        yield
    finally:
        _TRACER.reset(token)
