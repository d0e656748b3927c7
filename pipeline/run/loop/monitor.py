"""Follows one validation metric: the best step, early stopping and the plateau schedule."""

import math
from dataclasses import dataclass

from ml_collections import ConfigDict

from pipeline.core.errors import InputError, did_you_mean
from pipeline.core.task import Task
from pipeline.run.config.building import split_names


@dataclass
class Monitor:
    """Values are merits: the metric, negated if lower is better."""

    best_step: int | None = None
    best: float | None = None
    patience_best: float | None = None
    stale: int = 0
    plateau_best: float | None = None
    plateau_stale: int = 0
    lr_scale: float = 1.0

    def offer(self, step: int, merit: float | None) -> None:
        """Takes the step as the best if it is. A tie is no improvement, and neither is NaN (None)."""
        if _beats(merit, self.best):
            self.best_step, self.best = step, merit

    def count(self, merit: float | None, optim: ConfigDict) -> None:
        """Advances the patience and the plateau by one scheduled evaluation."""
        if _beats(merit, self.patience_best):
            self.patience_best, self.stale = merit, 0
        else:
            self.stale += 1
        # A score of 0 says that learning has yet to show, and a lower rate would not help it to.
        if optim.schedule != "plateau" or merit == 0:
            return
        if _beats(merit, self.plateau_best, optim.plateau_threshold):
            self.plateau_best, self.plateau_stale = merit, 0
        else:
            self.plateau_stale += 1
        if self.plateau_stale > optim.plateau_patience:
            self.lr_scale, self.plateau_stale = max(self.lr_scale * optim.gamma, optim.floor), 0

    def exhausted(self, patience: int) -> bool:
        return 0 < patience <= self.stale


def merit_of(value: float, mode: str) -> float | None:
    return (value if mode == "max" else -value) if math.isfinite(value) else None


def monitored_split(config: ConfigDict, task: Task) -> str | None:
    """The split whose metric is followed, or None if none is."""
    names, wanted = split_names(task, "val"), config.monitor.split
    if not names or config.monitor.metric in ("none", ""):
        if config.optim.schedule == "plateau":
            raise InputError("config.optim.schedule=plateau needs a validation split and a monitor.metric.")
        return None
    if wanted and wanted not in names and f"val/{wanted}" not in names:
        raise InputError(
            f"config.monitor.split={wanted!r} is not a validation split. Choose from {', '.join(names)}."
        )
    return (wanted if wanted in names else f"val/{wanted}") if wanted else names[0]


def require_metric(name: str, available: list[str]) -> None:
    if name not in available:
        raise InputError(
            f"config.monitor.metric={name!r} is not a metric of this task.{did_you_mean(name, available)}\n"
            f"Choose from: {', '.join(available)}; or none."
        )


def _beats(merit: float | None, best: float | None, margin: float = 0.0) -> bool:
    return merit is not None and (best is None or merit > best + abs(best) * margin)
