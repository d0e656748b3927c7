"""Schedules: functions from the number of applied updates to a rate, or to a factor on one."""

from pipeline.core.schedules import (
    constant,
    linear,
    milestones,
    one_cycle,
    step_decay,
    warmup,
    warmup_cosine,
    warmup_stable_decay,
)

__all__ = [
    "constant",
    "linear",
    "milestones",
    "one_cycle",
    "step_decay",
    "warmup",
    "warmup_cosine",
    "warmup_stable_decay",
]
