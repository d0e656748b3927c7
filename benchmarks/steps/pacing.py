"""Interleaves the rounds of routes that each own their loop and their process.

A route calls `Pacer.tick` before every batch. At a round's end the tick reports, and waits for the next turn.
"""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Round:
    seconds: float
    cpu_seconds: float
    first_step_seconds: float
    """Of the route's very first step, with whatever it compiles."""
    peak_mb: float
    loss: float
    """The mean; NaN if the route reports none."""


class Finished(BaseException):
    """Ends a route from inside its loop."""


class Pacer:
    def __init__(self, connection: Connection, batches: int) -> None:
        self._connection, self._batches = connection, batches
        self._ticks, self._first_step = 0, 0.0
        self._losses: list[Any] = []
        self._started = self._cpu_started = 0.0
        self.wait_for_device: Callable[[], object] = _wait_for_cuda

    def ready(self) -> None:
        """Waits for the turn, and starts the clock."""
        if not self._connection.recv():
            raise Finished
        _reset_peak()
        self._losses.clear()
        self._started, self._cpu_started = time.perf_counter(), time.process_time()

    def tick(self) -> None:
        if self._ticks < 2:
            self.wait_for_device()
            self._first_step = time.perf_counter() - self._first_step
        if self._ticks and self._ticks % self._batches == 0:
            self.wait_for_device()
            seconds, cpu_seconds = (
                time.perf_counter() - self._started,
                time.process_time() - self._cpu_started,
            )
            loss = sum(map(float, self._losses)) / len(self._losses) if self._losses else float("nan")
            self._connection.send(Round(seconds, cpu_seconds, self._first_step, _peak_mb(), loss))
            self.ready()
        self._ticks += 1

    def record(self, loss: Any) -> None:
        self._losses.append(loss)


@dataclass(frozen=True)
class Job:
    train: Callable[[Pacer], None]
    batches: int
    """Steps in a round."""
    folder: Path
    """For the compiler's cache, and for what the job prints."""


def interleave(jobs: Mapping[str, Job], rounds: int) -> dict[str, list[Round]]:
    """Each job's warm-up round and `rounds` more. One that fails is reported and left out."""
    results: dict[str, list[Round]] = {label: [] for label in jobs}
    runners: dict[str, _Runner] = {}

    def take_turn(label: str) -> None:
        try:
            results[label].append(runners[label].round())
        except RuntimeError as error:
            print(f"{label} failed: {error}", file=sys.stderr)
            del runners[label], results[label]

    with contextlib.ExitStack() as stack:
        for label, job in jobs.items():
            runners[label] = stack.enter_context(contextlib.closing(_Runner(job)))
            take_turn(label)  # Before the next process competes for the cores.
        for number in range(rounds):
            for label in list(runners)[:: -1 if number % 2 else 1]:
                take_turn(label)
    return results


class _Runner:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs))
        self._process.start()
        theirs.close()

    def round(self) -> Round:
        """Raises RuntimeError with the route's traceback if it failed."""
        try:
            self._connection.send(True)
            result = self._connection.recv()
        except (EOFError, OSError):
            result = "Its process ended."
        if isinstance(result, str):
            raise RuntimeError(result)
        return result

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(False)
        self._process.join(60)
        self._process.kill()


def _serve(job: Job, connection: Connection) -> None:
    job.folder.mkdir(parents=True, exist_ok=True)
    # Inductor keeps its precompiled headers under TMPDIR.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = tempfile.tempdir = str(job.folder)
    descriptor = os.open(job.folder / "output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    try:
        job.train(Pacer(connection, job.batches))
    except Finished:
        pass
    except Exception:
        connection.send(traceback.format_exc())
        connection.recv()


def _wait_for_cuda() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()


def _peak_mb() -> float:
    """On a GPU, what torch has reserved; otherwise the process's resident memory."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved() / 1e6
    [line] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")]
    return int(line.split()[1]) * 1024 / 1e6
