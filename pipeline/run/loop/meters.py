"""Means of the steps' metrics, read from the device only when they are logged."""

import contextlib
import math
import resource
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipeline.compiler import flops
from pipeline.compiler.jit import Jitted

_LATEST = ("lr", "weight_decay", "loss_scale")
_MAX_UNREAD = 256


@dataclass
class Means:
    """Sums over the steps that were applied. It is JSON, so that a resumed run logs the same numbers."""

    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)

    def add(self, metrics: Mapping[str, float]) -> None:
        applied = not metrics["skipped"]
        for name, value in metrics.items():
            if name in _LATEST:
                self.latest[name] = value
            elif name != "skipped":
                self.sums[name] = self.sums.get(name, 0.0) + (value if applied else 0.0)
                self.counts[name] = self.counts.get(name, 0) + applied

    def take(self) -> dict[str, float]:
        means = {
            name: total / self.counts[name] if self.counts[name] else math.nan
            for name, total in self.sums.items()
        }
        self.sums, self.counts = {}, {}
        return {**means, **self.latest}


class MetricBuffer:
    """Holds the steps' metric tensors until somebody needs their values."""

    def __init__(self, *sinks: Means) -> None:
        self._sinks = sinks
        self._steps: list[Mapping[str, Tensor]] = []

    def append(self, metrics: Mapping[str, Tensor]) -> None:
        self._steps.append(metrics)
        if len(self._steps) >= _MAX_UNREAD:
            self.read()

    def read(self) -> None:
        tensors = [value for metrics in self._steps for value in metrics.values()]
        values = iter(torch.stack(tensors).tolist() if tensors else [])
        for metrics in self._steps:
            row = {name: next(values) for name in metrics}
            for sink in self._sinks:
                sink.add(row)
        self._steps = []


@dataclass
class Arithmetic:
    """The mean of the steps' floating-point operations on this process. It is JSON, as `Means` is."""

    total: int = 0
    steps: int = 0

    @contextlib.contextmanager
    def observing(self, step_fn: Jitted, number: int) -> Iterator[None]:
        """A graph knows its own. Counting an uncompiled step slows it, so only steps 1, 4, 16... are."""
        power_of_four = number.bit_count() == 1 and number.bit_length() % 2
        due = power_of_four and not (step_fn.compiles or torch.autograd._profiler_enabled())
        counter = flops.Counter() if due else None
        with counter or contextlib.nullcontext():
            yield
        if (counted := counter.flops if counter else step_fn.graph_flops) is not None:
            self.total, self.steps = self.total + counted, self.steps + 1

    def mean(self) -> float | None:
        return self.total / self.steps if self.steps else None


def peak_memory(device: torch.device) -> dict[str, float]:
    if device.type == "cuda":  # A CUDA graph's pool counts only as reserved.
        peaks = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        return {"peak_memory_mb": peaks[0] / 2**20, "peak_reserved_mb": peaks[1] / 2**20}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"peak_memory_mb": peak / (2**20 if sys.platform == "darwin" else 2**10)}
