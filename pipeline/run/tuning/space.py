"""The search space: which keys vary, over what, and under which conditions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import optuna
from ml_collections import ConfigDict
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from pipeline.core.errors import InputError, did_you_mean
from pipeline.run.config import config_files, identity

Point = dict[str, Any]
"""Dotted key -> value, for the keys whose conditions hold."""

KINDS = ("choice", "int", "uniform", "log_uniform")
_SHAPES = (
    "('optim.name', 'choice', ['sgd', 'adamw']) or ('optim.momentum', 'uniform', 0.5, 0.95), "
    "with an optional condition at the end: {'optim.name': 'sgd'}"
)
_DIGITS = 4  # Of a drawn number, so that a command that holds it stays readable.


@dataclass(frozen=True)
class Dimension:
    key: str
    kind: str
    values: tuple[Any, ...]
    """The choices, or the two ends of the range."""
    when: Mapping[str, tuple[Any, ...]]
    """Each of these keys must have one of its values."""

    @property
    def name(self) -> str:
        """Tells apart the ranges that one key has under different conditions."""
        conditions = [f"{key}={'|'.join(map(str, values))}" for key, values in self.when.items()]
        return f"{self.key} ({', '.join(conditions)})" if conditions else self.key

    @property
    def distribution(self) -> BaseDistribution:
        if self.kind == "choice":  # By position, since Optuna takes no tuples.
            return CategoricalDistribution(range(len(self.values)))
        if self.kind == "int":
            return IntDistribution(self.values[0], self.values[1])
        return FloatDistribution(self.values[0], self.values[1], log=self.kind == "log_uniform")

    def applies(self, values: Mapping[str, Any]) -> bool:
        return all(values[key] in allowed for key, allowed in self.when.items())

    def holds(self, value: Any) -> bool:
        if self.kind == "choice":
            return value in self.values
        whole = self.kind != "int" or (_is_number(value) and value == int(value))
        return _is_number(value) and whole and self.values[0] <= value <= self.values[1]

    def draw(self, trial: optuna.Trial) -> Any:
        if self.kind == "choice":
            return self.values[trial.suggest_categorical(self.name, range(len(self.values)))]
        low, high = self.values
        if self.kind == "int":
            return trial.suggest_int(self.name, low, high)
        drawn = trial.suggest_float(self.name, low, high, log=self.kind == "log_uniform")
        scale = min(abs(drawn), high - low) or high - low
        return min(max(round(drawn, _DIGITS - 1 - math.floor(math.log10(scale))), low), high)


@dataclass(frozen=True)
class Space:
    dimensions: Sequence[Dimension]
    given: Mapping[str, Any]
    """The config's own values, by dotted key."""

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(dimension.key for dimension in self.dimensions))

    def draw(self, trial: optuna.Trial) -> Point:
        point: Point = {}
        for dimension in self.dimensions:
            if dimension.applies({**self.given, **point}):
                point[dimension.key] = dimension.draw(trial)
        return point

    def given_point(self) -> Point:
        """The config as given. It may lie outside the ranges."""
        return {each.key: self.given[each.key] for each in self.dimensions if each.applies(self.given)}

    def changes(self, point: Point) -> Point:
        return {key: value for key, value in point.items() if value != self.given[key]}

    def as_optuna(self, point: Point) -> tuple[dict[str, Any], dict[str, BaseDistribution]] | None:
        """Optuna's parameters and distributions for the point, or None if it lies outside the space."""
        active = [each for each in self.dimensions if each.applies({**self.given, **point})]
        if not all(each.holds(point[each.key]) for each in active):
            return None
        params = {
            each.name: each.values.index(point[each.key]) if each.kind == "choice" else point[each.key]
            for each in active
        }
        return params, {each.name: each.distribution for each in active}


def read_space(config: ConfigDict) -> Space:
    """The spaces that `tune.space` names, joined."""
    given = config_files.flatten(identity.to_json(config))
    declared, dimensions = config.tune.spaces, []
    for name in dict.fromkeys(name.strip() for name in config.tune.space.split(",")):
        if name not in list(declared):
            raise InputError(
                f"config.tune.space={name!r} is not in config.tune.spaces.{did_you_mean(name, declared)} "
                f"Choose one, or several with commas, from: {', '.join(declared)}."
            )
        place = f"config.tune.spaces.{name}"
        if not isinstance(declared[name], tuple | list) or not declared[name]:
            raise InputError(f"{place} must be a list of entries like {_SHAPES}.")
        for entry in declared[name]:
            try:
                dimensions.append(_read_dimension(config_files.as_tuples(entry), config))
            except InputError as error:
                raise InputError(f"{place}, entry {entry!r}: {error}") from None
    space = Space(dimensions, {key: config_files.as_tuples(value) for key, value in given.items()})
    for index in range(len(dimensions)):
        _check_conditions(space, index)
    return space


def _read_dimension(entry: Any, config: ConfigDict) -> Dimension:
    if not (isinstance(entry, tuple) and len(entry) > 2 and all(isinstance(part, str) for part in entry[:2])):
        raise InputError(f"Write it like {_SHAPES}.")
    key, kind, *rest = entry
    when = rest.pop() if isinstance(rest[-1], Mapping) else {}
    for condition_key in when:
        config_files.locate_key(config, str(condition_key))
    section, name = config_files.locate_key(config, key)
    if kind not in KINDS:
        raise InputError(f"The kind must be one of {', '.join(KINDS)}.{did_you_mean(kind, KINDS)}")
    held = section.get_type(name)
    values = _read_choices(key, rest, held) if kind == "choice" else _read_range(key, kind, rest, held)
    allowed = {other: config_files.as_tuples(value) for other, value in when.items()}
    return Dimension(key, kind, values, {k: v if isinstance(v, tuple) else (v,) for k, v in allowed.items()})


def _read_choices(key: str, rest: Sequence[Any], held: type) -> tuple[Any, ...]:
    if len(rest) != 1 or not isinstance(rest[0], tuple) or not rest[0]:
        raise InputError(f"A choice takes one list of values: ({key!r}, 'choice', [...]).")
    fitting: Any = {float: (int, float), list: tuple, object: object}.get(held, held)
    for index, value in enumerate(rest[0]):
        if not _is_plain(value):
            raise InputError("A choice must be text, a finite number, a bool, None or a list of those.")
        if not (isinstance(value, fitting) or (value is None and held not in (str, tuple, list))) or (
            isinstance(value, bool) and held in (int, float)
        ):
            raise InputError(f"config.{key} holds values of type {held.__name__}, which {value!r} is not.")
        if value in rest[0][:index]:
            raise InputError(f"{value!r} is listed twice.")
    return rest[0]


def _read_range(key: str, kind: str, ends: Sequence[Any], held: type) -> tuple[Any, ...]:
    if len(ends) != 2 or not all(map(_is_number, ends)) or ends[0] >= ends[1]:
        raise InputError("A range takes two finite numbers, the lower one first.")
    if held not in ((int, float, object) if kind == "int" else (float, object)):
        advice = "'int' or 'choice'" if held is int else "'choice'"
        raise InputError(f"config.{key} holds values of type {held.__name__}. Use {advice}.")
    if kind == "int" and not all(isinstance(end, int) for end in ends):
        raise InputError("The ends of an 'int' range must be whole numbers.")
    if kind == "log_uniform" and ends[0] <= 0:
        raise InputError("A 'log_uniform' range must start above 0.")
    return tuple(ends)


def _check_conditions(space: Space, index: int) -> None:
    dimension, earlier = space.dimensions[index], space.dimensions[:index]
    for key, allowed in dimension.when.items():
        if any(later.key == key for later in space.dimensions[index:]):
            raise InputError(f"config.tune.spaces: {dimension.name} must come after the entries for {key}.")
        sources = [each for each in earlier if each.key == key]
        if any(each.kind in ("uniform", "log_uniform") for each in sources):
            raise InputError(f"config.tune.spaces: {dimension.name} cannot depend on a continuous range.")
        may_stay = all(each.when for each in sources) and space.given[key] in allowed
        if not may_stay and not any(each.holds(value) for each in sources for value in allowed):
            raise InputError(
                f"config.tune.spaces: {dimension.name} would never be searched, "
                f"since no trial gives {key} that value."
            )
    for twin in (each for each in earlier if each.key == dimension.key):
        shared = [key for key in dimension.when if key in twin.when]
        if all(any(value in twin.when[key] for value in dimension.when[key]) for key in shared):
            raise InputError(
                f"config.tune.spaces: {dimension.key} is searched twice. "
                "Keep one entry, or give them conditions that exclude each other."
            )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | bool) or _is_number(value)
