"""Hands the current state to a loss that asks for it with a keyword-only `state`."""

import contextlib
import contextvars
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal

from torch import nn

_ASKS: "weakref.WeakKeyDictionary[Callable[..., Any], bool]" = weakref.WeakKeyDictionary()
_RUNNING = contextvars.ContextVar("the kind of loss that is running", default="")


@contextlib.contextmanager
def running(kind: Literal["training", "evaluation"]) -> Iterator[None]:
    """Marks the call of a loss, inside which `apply_model` goes on with the loss's own random stream."""
    token = _RUNNING.set(kind)
    try:
        yield
    finally:
        _RUNNING.reset(token)


def is_running() -> bool:
    return bool(_RUNNING.get())


def is_training() -> bool:
    return _RUNNING.get() == "training"


def with_state(fn: Callable[..., Any], state: Any) -> Callable[..., Any]:
    try:
        asks = _ASKS.get(fn)
        if asks is None:  # Reading a signature at each step would take as long as a small layer does.
            asks = _ASKS[fn] = _asks_for_state(fn)
    except TypeError:  # It has no hash or no weak reference.
        asks = _asks_for_state(fn)
    return functools.partial(fn, state=state) if asks else fn


def _asks_for_state(fn: Callable[..., Any]) -> bool:
    if isinstance(fn, functools.partial) and "state" in fn.keywords:
        return False
    try:
        argument = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters.get("state")
    except ValueError:  # Some built-in functions have no signature.
        return False
    return argument is not None and argument.kind is argument.KEYWORD_ONLY
