"""Optuna's view of the search: a study in memory, rebuilt from the ledger, and its proposals."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator

import optuna
from optuna.samplers import BaseSampler, GPSampler, RandomSampler, TPESampler

from pipeline.core.rng import derive_seed
from pipeline.run.tuning.ledger import RUNNING, Ledger, Trial
from pipeline.run.tuning.space import Point, Space

SAMPLERS: dict[str, Callable[[int], BaseSampler]] = {
    "tpe": lambda seed: TPESampler(seed=seed),
    "random": lambda seed: RandomSampler(seed=seed),
    # The process models only the keys that every trial has; TPE draws the conditional ones.
    "gp": lambda seed: GPSampler(seed=seed, independent_sampler=TPESampler(seed=seed)),
}
_DRAWS_FOR_A_NEW_POINT = 2000


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    previous = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(previous)


def study_of(ledger: Ledger, storage: optuna.storages.BaseStorage | None = None) -> optuna.Study:
    """A study of the finished trials. Its seed follows from the next trial's number, as after a restart."""
    sampler = SAMPLERS[ledger.config.tune.sampler](_seed(ledger))
    study = optuna.create_study(storage=storage, sampler=sampler, direction="maximize")
    for trial in ledger.trials:
        teach(study, ledger, trial)
    return study


def teach(study: optuna.Study, ledger: Ledger, trial: Trial) -> None:
    merit, placed = merit_for_sampler(ledger, trial), ledger.space.as_optuna(trial.params)
    if merit is not None and placed is not None:
        study.add_trial(optuna.trial.create_trial(params=placed[0], distributions=placed[1], value=merit))


def merit_for_sampler(ledger: Ledger, trial: Trial) -> float | None:
    """A pruned trial counts with the score it reached, and a failed one as the worst, so both are avoided."""
    if trial.state == RUNNING or not (ranking := ledger.ranking()):
        return None
    value = ledger.value(trial if trial in ranking else ranking[-1])
    return None if value is None else ledger.sign * value


def untried(ledger: Ledger, proposed: Point) -> Point | None:
    """The point, or a random one if a trial has had it: the same config would give the same score."""
    others = itertools.islice(random_points(ledger.space, _seed(ledger)), _DRAWS_FOR_A_NEW_POINT)
    return next((point for point in itertools.chain([proposed], others) if not ledger.has_tried(point)), None)


def random_points(space: Space, seed: int) -> Iterator[Point]:
    sampler = RandomSampler(seed=seed)
    while True:
        yield space.draw(optuna.create_study(sampler=sampler).ask())


def _seed(ledger: Ledger) -> int:
    return derive_seed(ledger.config.seed, "tune", ledger.next_number()) % 2**32
