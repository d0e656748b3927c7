"""The search's memory: one trial.json in each trial's run directory. Both engines resume from it alone."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ml_collections import ConfigDict

from pipeline.core.errors import InputError
from pipeline.run.config import config_files
from pipeline.run.store import json_files
from pipeline.run.tuning import overrides
from pipeline.run.tuning.space import Point, Space

RUNNING, COMPLETE, PRUNED, FAILED = "running", "complete", "pruned", "failed"
RECORD = "trial.json"


@dataclass
class Trial:
    number: int
    params: Point
    state: str = RUNNING
    evaluations: list[tuple[int, float | None]] = field(default_factory=list)
    """(step, monitored value) for each epoch; None for a value that is not finite."""
    pruned_at: int | None = None
    """The step at which it must stop. The verdict is kept, so a restart cannot reach another."""
    steps: int = 0
    error: str = ""
    threads: int = 0
    crashes: int = 0
    """Starts in a row that ended with the death of the process, and with no new evaluation."""


@dataclass(frozen=True)
class Outcome:
    """How a trial's run ended."""

    steps: int
    threads: int
    error: str = ""


Pruner = Callable[[int, float], bool]
"""(epoch from 1, merit) -> whether to stop. A merit is the monitored value, negated if lower is better."""


class Ledger:
    def __init__(
        self,
        config: ConfigDict,
        space: Space,
        workdir: Path,
        on_finish: Callable[["Ledger", Trial], None],
    ) -> None:
        self.config, self.space, self.workdir, self._on_finish = config, space, workdir, on_finish
        self.sign = 1.0 if config.monitor.mode == "max" else -1.0
        records = (workdir / "trials").glob(f"[0-9]*/{RECORD}")
        self.trials = sorted(map(_read, records), key=lambda trial: trial.number)

    def folder(self, trial: Trial) -> Path:
        return self.workdir / "trials" / f"{trial.number:03d}"

    def config_of(self, trial: Trial) -> ConfigDict:
        return overrides.trial_config(self.config, self.space.changes(trial.params))

    def next_number(self) -> int:
        """The lowest free one, so that a trial whose folder was deleted is replaced."""
        taken = {trial.number for trial in self.trials}
        return next(number for number in itertools.count() if number not in taken)

    def unfinished(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state == RUNNING]

    def has_tried(self, point: Point) -> bool:
        return any(self.space.changes(trial.params) == self.space.changes(point) for trial in self.trials)

    def add(self, point: Point) -> Trial:
        trial = Trial(self.next_number(), point)
        self.trials.insert(trial.number, trial)
        self.folder(trial).mkdir(parents=True, exist_ok=True)
        self.save(trial)
        return trial

    def save(self, trial: Trial) -> None:
        json_files.write_json(self.folder(trial) / RECORD, dataclasses.asdict(trial))

    def evaluated(self, trial: Trial, step: int, value: float, prunes: Pruner) -> bool:
        """Records an evaluation, and says whether the trial stops there."""
        steps, finite = [at for at, _ in trial.evaluations], math.isfinite(value)
        if step in steps:  # The trial went back to a checkpoint, and the pruner has already answered.
            trial.evaluations[steps.index(step)] = step, value if finite else None
        else:
            trial.evaluations.append((step, value if finite else None))
            trial.steps, trial.crashes, epoch = step, 0, len(trial.evaluations)
            settings = self.config.tune
            if epoch < settings.epochs:
                lags = prunes(epoch, self.sign * value) if finite else epoch >= settings.grace_epochs
                # The config as given is the yardstick, so it runs out even if others have overtaken it.
                trial.pruned_at = step if lags and trial.number else None
        self.save(trial)
        return step == trial.pruned_at

    def replay(self, trial: Trial, prunes: Pruner) -> None:
        """Shows a new pruner what the old one saw of the trial."""
        for epoch, (_, value) in enumerate(trial.evaluations[: self.config.tune.epochs - 1], start=1):
            if value is not None:
                prunes(epoch, self.sign * value)

    def finish(self, trial: Trial, outcome: Outcome) -> None:
        trial.steps, trial.threads = max(trial.steps, outcome.steps), outcome.threads
        trial.error = outcome.error
        if not trial.error and all(value is None for _, value in trial.evaluations):
            trial.error = f"{self.config.monitor.metric} was never a finite number."
        trial.state = FAILED if trial.error else PRUNED if trial.pruned_at else COMPLETE
        self.save(trial)
        self._on_finish(self, trial)

    def value(self, trial: Trial) -> float | None:
        """The score of a finished trial: that of its best checkpoint."""
        if trial.state not in (COMPLETE, PRUNED):
            return None
        return self.sign * max(self.sign * value for _, value in trial.evaluations if value is not None)

    def ranking(self) -> list[Trial]:
        """The trials that have a score, best first. Among equals, the earlier one leads."""
        merits = {t.number: self.sign * value for t in self.trials if (value := self.value(t)) is not None}
        return sorted((t for t in self.trials if t.number in merits), key=lambda t: -merits[t.number])


def _read(path: Path) -> Trial:
    try:
        trial = Trial(**json_files.read_json(path))
        trial.params = {key: config_files.as_tuples(value) for key, value in trial.params.items()}
        trial.evaluations = [(step, value) for step, value in trial.evaluations]
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged. Delete {path.parent} to replace that trial.") from error
    return trial
