"""Turns SIGTERM, SIGINT, SIGUSR1 and SIGHUP into a request to stop at the next step."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
EXIT_TRY_AGAIN = 75  # EX_TEMPFAIL
_REPEAT_SECONDS = 2.0  # A launcher forwards the Ctrl-C that the terminal has already delivered.

_received: list[tuple[int, float]] = []
_at_once = threading.Event()


class Interrupted(SystemExit):
    """The run has saved and stopped on a signal. Uncaught, it ends the process with status 75."""

    def __init__(self) -> None:
        super().__init__(EXIT_TRY_AGAIN)


def stop_requested() -> bool:
    return bool(_received)


def request_stop() -> None:
    """Acts as a signal does, if signals are being deferred."""
    if signal.getsignal(signal.SIGTERM) is _handle:
        _received.append((signal.SIGPIPE, time.monotonic()))


def _handle(number: int, frame: FrameType | None) -> None:
    now = time.monotonic()
    if number == signal.SIGINT and any(n == number and now - then > _REPEAT_SECONDS for n, then in _received):
        raise KeyboardInterrupt
    _received.append((number, now))
    if _at_once.is_set():
        _at_once.clear()
        raise Interrupted


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Records the signals instead of dying of them; a second Ctrl-C still stops at once. It nests."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGTERM) is _handle
    ):
        yield
        return
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    numbers = [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]
    previous = {number: signal.signal(number, _handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _received.clear()


@contextlib.contextmanager
def at_once() -> Iterator[None]:
    """For long work that leaves nothing to save, such as reading data or running a detector into a cache."""
    if _received:
        raise Interrupted
    _at_once.set()
    try:
        yield
    finally:
        _at_once.clear()


@contextlib.contextmanager
def shielding_children() -> Iterator[None]:
    """Processes started in here outlive a signal sent to the whole group: they inherit it as blocked."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
