"""Runs code that cannot be traced, such as another library's optimizer, as one node of a compiled step."""

import itertools
import weakref
from typing import Protocol

from torch import Tensor

from pipeline.core import modes
from pipeline.core.errors import InputError
from pipeline.core.kernels import operator


class HostCall(Protocol):
    def run_(self, written: list[Tensor], read: list[Tensor]) -> None:
        """Overwrites `written`. It may read any tensor's value."""


# An operator takes no Python objects, so a graph finds its callee by number. A jitted step keeps the
# callee alive, because it keeps the optimizer and the settings that it was traced for.
_CALLEES: "weakref.WeakValueDictionary[int, HostCall]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def call_(callee: HostCall, written: list[Tensor], read: list[Tensor]) -> None:
    if modes.is_transformed():
        raise InputError(
            "torch.func cannot transform an optimizer or a schedule of another library. Use optim.sgd, adam "
            "or adamw, and pipeline.schedules."
        )
    if not modes.is_tracing():
        return callee.run_(written, read)
    known = (number for number, other in _CALLEES.items() if other is callee)
    number = next(itertools.chain(known, _NUMBERS))
    _CALLEES[number] = callee
    return host_call_(number, written, read)


def callee(number: int) -> HostCall:
    """What a graph's `host_call_` node with this first argument calls."""
    return _CALLEES[number]


@operator("written", on_host=True)
def host_call_(number: int, written: list[Tensor], read: list[Tensor]) -> None:
    callee(number).run_(written, read)
