"""Schedules: functions from the number of applied updates (a tensor) to a float64 tensor.

Pass one as `lr=`, or leave its value at 1 and pass it as `schedule=` to scale a numeric rate.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.core import host_calls
from pipeline.core.errors import InputError

__all__ = [
    "constant", "linear", "milestones", "one_cycle", "step_decay", "warmup", "warmup_cosine",
    "warmup_stable_decay",
]  # fmt: skip

Schedule = Callable[[Tensor], Tensor | float]


def constant(value: float = 1.0) -> Schedule:
    """`value` at every count."""
    return lambda count: torch.full_like(_time(count), value)


def step_decay(value: float = 1.0, *, every: float, gamma: float) -> Schedule:
    """value * gamma ** floor(count / every)."""
    return lambda count: value * gamma ** torch.floor(_time(count) / every)


def milestones(value: float = 1.0, *, at: Sequence[float], gamma: float) -> Schedule:
    """value * gamma ** (how many of the counts in `at` have been reached)."""

    def schedule(count: Tensor) -> Tensor:
        time = _time(count)
        return value * gamma ** sum((time >= milestone for milestone in at), torch.zeros_like(time))

    return schedule


def warmup(schedule: Schedule, *, steps: int, start: float = 0.0) -> Schedule:
    """`schedule`, times a factor that rises linearly from `start` to 1 over `steps` updates."""
    schedule = on_tensors(schedule)
    if steps == 0:
        return schedule
    return lambda count: schedule(count) * (start + (1 - start) * (_time(count) / steps).clamp(max=1))


def warmup_cosine(
    peak: float = 1.0, *, total_steps: int, warmup_steps: int = 0, start: float = 0.0, floor: float = 0.0
) -> Schedule:
    """A line from `start` to `peak`, then half a cosine that runs from update 0 and ends at `floor`.

    Args:
        total_steps: The count at which the cosine ends.
        warmup_steps: The length of the line.
    """

    def schedule(count: Tensor) -> Tensor:
        time = _time(count)
        rising = (start + (peak - start) * time / max(warmup_steps, 1)).clamp(max=peak)
        falling = floor + (peak - floor) * (1 + torch.cos(math.pi * (time / total_steps).clamp(max=1))) / 2
        return torch.where(time < warmup_steps, rising, falling)

    return schedule


def linear(
    peak: float = 1.0, *, total_steps: int, warmup_steps: int = 0, start: float = 0.0, floor: float = 0.0
) -> Schedule:
    """A line from `start` up to `peak` at `warmup_steps`, then a line down to `floor` at `total_steps`.

    The arguments are those of `warmup_stable_decay`, with no plateau.
    """
    decay_steps = max(total_steps - warmup_steps, 0)
    return warmup_stable_decay(
        peak, total_steps=warmup_steps + decay_steps, warmup_steps=warmup_steps, decay_steps=decay_steps,
        start=start, floor=floor,
    )  # fmt: skip


def warmup_stable_decay(
    peak: float = 1.0,
    *,
    total_steps: int,
    decay_steps: int,
    warmup_steps: int = 0,
    start: float = 0.0,
    floor: float = 0.0,
) -> Schedule:
    """A line up, a plateau, and a line down.

    Args:
        peak: The plateau's value.
        total_steps: The count at which the value reaches `floor`, where it stays.
        decay_steps: The length of the line down.
        warmup_steps: The length of the line up, which begins at `start`.
    """
    if min(warmup_steps, decay_steps) < 0 or warmup_steps + decay_steps > total_steps:
        raise InputError(
            f"warmup_steps={warmup_steps} and decay_steps={decay_steps} do not fit in {total_steps} steps."
        )

    def schedule(count: Tensor) -> Tensor:
        time = _time(count)
        rising = start + (peak - start) * time / max(warmup_steps, 1)
        falling = floor + (peak - floor) * ((total_steps - time) / max(decay_steps, 1)).clamp(0, 1)
        return torch.where(time < warmup_steps, rising, falling)

    return schedule


def one_cycle(
    peak: float = 1.0,
    *,
    total_steps: int,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """The rate of `torch.optim.lr_scheduler.OneCycleLR`: half a cosine up and half a cosine down.

    Momentum is not cycled.

    Args:
        peak: The highest value.
        total_steps: The number of updates. The last of them has the lowest value.
        pct_start: The share of the updates during which the value rises.
        div_factor: The first value is `peak / div_factor`.
        final_div_factor: The last value is the first one divided by this.
    """
    if not 0 <= pct_start <= 1:
        raise InputError(f"pct_start must be a share from 0 to 1, not {pct_start!r}.")
    top, first = pct_start * total_steps - 1, peak / div_factor

    def half_cosine(begin: float, end: float, time: Tensor, length: float) -> Tensor:
        return end + (begin - end) * (1 + torch.cos(math.pi * (time / max(length, 1e-9)).clamp(max=1))) / 2

    def schedule(count: Tensor) -> Tensor:
        time = _time(count)
        falling = half_cosine(peak, first / final_div_factor, time - top, total_steps - 1 - top)
        return torch.where(time < top, half_cosine(first, peak, time, top), falling)

    return schedule


@dataclass(frozen=True)
class HostSchedule:
    """A schedule written in JAX, such as Optax's. Python calls it with an int, also in a compiled step."""

    fn: Callable[[int], Any]

    def __call__(self, count: Tensor) -> Tensor:
        count = torch.as_tensor(count)
        value = torch.zeros_like(count, dtype=torch.float64)
        host_calls.call_(self, [value], [count])
        return value

    def run_(self, written: list[Tensor], read: list[Tensor]) -> None:
        written[0].fill_(float(self.fn(int(read[0]))))


def on_tensors(schedule: Any) -> Any:
    """`schedule`, wrapped if it is written in JAX and so cannot take a tensor. Anything else as it is."""
    if not callable(schedule) or "jax" not in sys.modules:
        return schedule
    with contextlib.suppress(Exception):
        if isinstance(schedule(torch.tensor(0, dtype=torch.int32)), Tensor | float | int):
            return schedule
    with contextlib.suppress(Exception):  # A fault of the schedule's own shows in the first step.
        if isinstance(schedule(0), sys.modules["jax"].Array):
            return HostSchedule(schedule)
    return schedule


def _time(count: Tensor | int) -> Tensor:
    return torch.as_tensor(count).to(torch.float64)
