"""Decides on the device whether an update is applied, and counts those that are not."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.core import precision

REASONS = ("nonfinite", "too_large", "empty", "overflow")


@dataclass(frozen=True)
class Guards:
    """When a step leaves weights, moments, averages and buffers as they were."""

    nonfinite: bool = True
    """The loss or a gradient is NaN or infinite. Always on in fp16."""
    max_loss: float | None = None
    """The loss is above this, from step `max_loss_after` on."""
    max_loss_after: int = 0
    max_empty_share: float | None = None
    """A larger share of the examples has no target, by `Task.empty_fn`."""


def init_counters(device: torch.device) -> dict[str, Tensor]:
    """Skipped steps, in all and by reason. "streak" counts the non-finite or too large ones in a row."""
    return {key: torch.zeros((), dtype=torch.int32, device=device) for key in ("skipped", *REASONS, "streak")}


def should_apply_(
    guards: Guards,
    counters: dict[str, Tensor],
    loss_scale: dict[str, Tensor],
    *,
    step: Callable[[], Tensor],
    loss: Tensor,
    grad_norm: Tensor,
    empty_share: Tensor | None,
) -> Tensor:
    """Returns whether to apply the update; overwrites `counters` and `loss_scale`."""
    apply = torch.ones_like(counters["streak"], dtype=torch.bool)
    faults: dict[str, Tensor] = {}  # A step is counted under the first fault that it has.
    if empty_share is not None:
        faults["empty"] = empty_share > (guards.max_empty_share or 0.0)
    if loss_scale:
        # Finding the largest usable scale takes a few overflows; they say nothing about the run's health.
        faults["overflow"] = loss.isfinite() & ~grad_norm.isfinite() & (loss_scale["scale"] > 1)
    if guards.nonfinite or loss_scale:
        faults["nonfinite"] = ~(loss + grad_norm).isfinite()
    if guards.max_loss is not None:
        faults["too_large"] = (loss > guards.max_loss) & (step() >= guards.max_loss_after)
    if not faults:
        return apply
    streak = counters["streak"]
    for reason, fault in faults.items():
        faults[reason] = counted = fault & apply
        counters[reason].add_(counted)
        apply = apply ^ counted
        if reason in ("nonfinite", "too_large"):
            streak = streak + counted
    skipped = ~apply
    counters["skipped"].add_(skipped)
    counters["streak"].copy_(streak * skipped)
    if loss_scale:
        precision.adjust_loss_scale_(loss_scale, faults["overflow"], apply)
    return apply


def counted_once(before: dict[str, Tensor], after: dict[str, Tensor]) -> dict[str, Tensor]:
    """The counters after a step of several updates, which counts as skipped once if any of them was."""
    skipped = after["skipped"] > before["skipped"]
    counters, uncounted = {"skipped": before["skipped"] + skipped}, skipped
    faults = {reason: after[reason] > before[reason] for reason in REASONS}
    for reason, fault in faults.items():
        counters[reason] = before[reason] + (fault & uncounted)
        uncounted = uncounted & ~fault
    return counters | {"streak": (before["streak"] + (faults["nonfinite"] | faults["too_large"])) * skipped}
