"""Schedules: functions from the number of applied updates (a tensor) to a float64 tensor.

Pass one as `lr=`, or leave its value at 1 and pass it as `schedule=` to scale a numeric rate.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

__all__ = ["constant", "milestones", "step_decay", "warmup", "warmup_cosine"]

Schedule = Callable[[Tensor], Tensor | float]


def constant(value: float = 1.0) -> Schedule:
    return lambda count: torch.full_like(_time(count), value)


def step_decay(value: float = 1.0, *, every: float, gamma: float) -> Schedule:
    """value * gamma ** floor(count / every)."""
    return lambda count: value * gamma ** torch.floor(_time(count) / every)


def milestones(value: float = 1.0, *, at: Sequence[float], gamma: float) -> Schedule:
    """value * gamma ** (the number of milestones that the count has reached)."""

    def schedule(count: Tensor) -> Tensor:
        time = _time(count)
        return value * gamma ** sum((time >= milestone for milestone in at), torch.zeros_like(time))

    return schedule


def warmup(schedule: Schedule, *, steps: int, start: float = 0.0) -> Schedule:
    """`schedule`, times a factor that rises linearly from `start` to 1 over `steps` updates."""
    if steps == 0:
        return schedule
    return lambda count: schedule(count) * (start + (1 - start) * (_time(count) / steps).clamp(max=1))


def warmup_cosine(
    peak: float = 1.0, *, total_steps: int, warmup_steps: int = 0, start: float = 0.0, floor: float = 0.0
) -> Schedule:
    """A line from `start` to `peak`, then half a cosine that runs from update 0 and ends at `floor`."""

    def schedule(count: Tensor) -> Tensor:
        time = _time(count)
        rising = (start + (peak - start) * time / max(warmup_steps, 1)).clamp(max=peak)
        falling = floor + (peak - floor) * (1 + torch.cos(math.pi * (time / total_steps).clamp(max=1))) / 2
        return torch.where(time < warmup_steps, rising, falling)

    return schedule


def _time(count: Tensor | int) -> Tensor:
    return torch.as_tensor(count).to(torch.float64)
