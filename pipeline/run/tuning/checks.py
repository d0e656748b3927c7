"""Refuses wrong `tune.*` keys, and values of the space that no trial could use, before any trial."""

import itertools
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from pipeline.core.errors import InputError
from pipeline.core.task import Request, Task
from pipeline.data.padding import batch_plan
from pipeline.run.config import building, config_files, identity
from pipeline.run.loop import allocator, monitor, solver
from pipeline.run.processes import launch
from pipeline.run.store import source_settings
from pipeline.run.tuning import overrides, running, sampling
from pipeline.run.tuning.space import Dimension, Point, Space

ENGINES = ("optuna", "ray")
_DEFINE_THE_SCORE = ("task", "monitor.metric", "monitor.mode", "monitor.split", "data.val_fraction")
_COMPANIONS = 12


def check_settings(config: ConfigDict) -> None:
    tune, gpus = config.tune, config.tune.gpus_per_trial
    for name, holds, wording in (
        ("engine", tune.engine in ENGINES, f"one of {', '.join(ENGINES)}"),
        ("sampler", tune.sampler in sampling.SAMPLERS, f"one of {', '.join(sampling.SAMPLERS)}"),
        ("trials", tune.trials >= 1, "1 or more"),
        ("epochs", tune.epochs >= 1, "1 or more"),
        ("grace_epochs", tune.grace_epochs >= 1, "1 or more"),
        ("reduction_factor", tune.reduction_factor >= 2, "2 or more"),
        ("cpus_per_trial", tune.cpus_per_trial >= 1, "1 or more"),
        ("gpus_per_trial", gpus is None or (math.isfinite(gpus) and 0 <= gpus <= 1), "between 0 and 1"),
        ("address", tune.engine == "ray" or not tune.address, "empty unless tune.engine is ray"),
    ):
        if not holds:
            raise InputError(f"config.tune.{name} must be {wording}, not {tune[name]!r}.")
    # For "local" Ray would start with its own settings, and for "ray://" move the driver away.
    if not re.fullmatch(r"|auto|[^/\s]+:\d{1,5}", tune.address):
        raise InputError(
            f"config.tune.address must be HOST:PORT or auto, not {tune.address!r}. "
            "Leave it empty to start Ray on this machine."
        )
    _check_epoch(config)
    if config.checkpoint.mirror:
        raise InputError("A search cannot use config.checkpoint.mirror: a mirror holds one run.")
    if config.checkpoint.resume_from:
        raise InputError("A search cannot use config.checkpoint.resume_from. Use config.init_from.")
    if launch.read_launch(os.environ).group.size > 1:
        raise InputError(
            "A search is started as one process, not under torchrun or srun. "
            "To run trials side by side, use config.tune.engine=ray."
        )


def check_keys(config: ConfigDict, space: Space) -> None:
    for key in space.keys:
        if key in overrides.budget(config):
            reason = "tune.epochs and tune.epoch_examples set every trial's length"
        elif key in _DEFINE_THE_SCORE:
            reason = "the trials' scores could not be compared"
        elif not identity.affects_results(key):
            reason = "it is no setting of the model or of its training"
        else:
            continue
        raise InputError(f"config.tune.spaces: {key} cannot be searched, since {reason}.")


def check_task(config: ConfigDict, task: Task) -> None:
    if config.monitor.metric in ("none", "") or not building.split_names(task, "val"):
        raise InputError(
            "A search compares trials on validation data. "
            "Neither config.monitor.metric nor config.data.val may be none, and the task needs a val split."
        )
    monitor.monitored_split(config, task)


def check_values(config: ConfigDict, space: Space, task: Task) -> None:
    """Tries every choice, and both ends of every range, against the checks of the loop and of the task.

    A value is refused only if it fails alone and in every company tried. One that merely clashes with some
    other values makes those trials fail.
    """
    judge = _Judge(config, space, task)
    for dimension in space.dimensions:
        for index, value in enumerate(dimension.values):
            points = _points_with(space, dimension, index)
            if all(judge.objection(point) for point in points):
                objection = judge.objection(_alone(space, dimension, value))
                raise InputError(f"config.tune.spaces: {dimension.key} cannot be {value!r}. {objection}")


def _points_with(space: Space, dimension: Dimension, index: int) -> Iterator[Point]:
    alone = _alone(space, dimension, dimension.values[index])
    # Building a task may read all its data, so the first point also serves the other keys' values.
    together: Point = {}
    for each in space.dimensions:
        if each.applies({**space.given, **together, **alone}):
            together[each.key] = each.values[min(index, len(each.values) - 1)]
    yield {**together, **alone}
    yield alone
    for point in itertools.islice(sampling.random_points(space, seed=0), _COMPANIONS):
        yield {**point, **alone}


def _alone(space: Space, dimension: Dimension, value: Any) -> Point:
    """The value, with the least change that meets its conditions."""
    unmet = {key: allowed[0] for key, allowed in dimension.when.items() if space.given[key] not in allowed}
    return {**unmet, dimension.key: value}


class _Judge:
    """Builds the task once for each setting of the task's own keys; the shared ones need no task."""

    def __init__(self, config: ConfigDict, space: Space, task: Task) -> None:
        self._config, self._space, self._task = config, space, task
        self._shared = config_files.flatten(config_files.shared_defaults())
        self._objections = {repr([]): ""}

    def objection(self, point: Point) -> str:
        changes = self._space.changes(point)
        try:
            config = building.resolve(overrides.trial_config(self._config, changes))
            config = source_settings.adopt(config, flags=changes)
            _check_epoch(config)
            solver.check_batch_size(batch_plan(config), self._task)
        except InputError as error:
            return str(error)
        own = repr(sorted((key, value) for key, value in changes.items() if key not in self._shared))
        if own not in self._objections:
            self._objections[own] = _objection_of_task(config)
        return self._objections[own]


def _objection_of_task(config: ConfigDict) -> str:
    try:
        building.build_task(config, Request("train"))
    except Exception as error:
        # Memory is the trial's matter: it may run on another machine.
        return "" if allocator.is_out_of_memory(error) else running.describe(error)
    return ""


def _check_epoch(config: ConfigDict) -> None:
    if config.tune.epoch_examples < config.data.batch_size:
        raise InputError(
            f"config.tune.epoch_examples={config.tune.epoch_examples} must be at least "
            f"config.data.batch_size={config.data.batch_size}."
        )
