"""Epochs as steps."""

import math
from dataclasses import dataclass
from fractions import Fraction

from ml_collections import ConfigDict

from pipeline.core.errors import InputError
from pipeline.core.task import Task
from pipeline.run.config.building import length_of


@dataclass(frozen=True)
class Calendar:
    batches_per_epoch: Fraction | None
    """None for a stream of unknown length."""
    steps_per_batch: int = 1

    @classmethod
    def of(cls, config: ConfigDict, task: Task) -> "Calendar":
        if config.train.epoch_steps:
            return cls(Fraction(config.train.epoch_steps))
        examples = config.train.epoch_examples or length_of(task.splits["train"])
        windows = task.recurrence.windows if task.recurrence else 1
        return cls(Fraction(examples, config.data.batch_size) if examples else None, windows)

    def steps(self, epochs: float | Fraction) -> int:
        """The first step by which this many epochs are complete."""
        return math.ceil(self._batches(epochs)) * self.steps_per_batch

    def mean_steps(self, epochs: float) -> float:
        """Steps in this many epochs, not rounded, so that multiples of it do not drift."""
        return float(self._batches(epochs) * self.steps_per_batch)

    def _batches(self, epochs: float | Fraction) -> Fraction:
        if self.batches_per_epoch is None:
            raise InputError(
                "The training data has no length, so it has no epochs. "
                "Set config.train.steps, or config.train.epoch_steps or epoch_examples."
            )
        return _exact(epochs) * self.batches_per_epoch

    def epochs(self, step: int) -> Fraction:
        """The epochs completed by `step` steps."""
        return (
            (step // self.steps_per_batch) / self.batches_per_epoch if self.batches_per_epoch else Fraction(0)
        )

    def total_steps(self, config: ConfigDict) -> int:
        return config.train.steps or self.steps(config.train.epochs)

    def next_due(self, step: int, every_steps: int, every_epochs: float) -> float:
        """The first step after `step` at which either period ends. A period of 0 never does."""
        due = [math.inf]
        if every_steps:
            due.append((step // every_steps + 1) * every_steps)
        if every_epochs and self.batches_per_epoch:
            period = _exact(every_epochs)
            due.append(self.steps((self.epochs(step) // period + 1) * period))
        return min(due)


def _exact(number: float | Fraction) -> Fraction:
    return Fraction(number).limit_denominator(10**6) or Fraction(1, 10**6)
