"""Checks of a task's own config keys, which are named with dots, as in "model.heads"."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from pipeline.core.errors import InputError, did_you_mean

Range = tuple[str, Callable[[float], bool], str]
"""What a value should be, in words; the test of it; and the keys, with spaces between."""


def at_least(low: int, keys: str) -> Range:
    return f"{low} or more", lambda value: low <= value < math.inf, keys


def between(low: float, high: float, keys: str) -> Range:
    return f"from {low} to {high}", lambda value: low <= value <= high, keys


def below_one(keys: str) -> Range:
    return "at least 0 and below 1", lambda value: 0 <= value < 1, keys


def check_keys(config: Any, choices: Mapping[str, Collection[str]], ranges: Iterable[Range]) -> None:
    for key, names in choices.items():
        if (value := _get(config, key)) not in names:
            raise InputError(
                f"config.{key}={value!r} should be one of {', '.join(names)}.{did_you_mean(value, names)}"
            )
    for wording, allows, keys in ranges:
        for key in keys.split():
            if not allows(_get(config, key)):
                raise InputError(f"config.{key}={_get(config, key)} should be {wording}.")


def check_multiple(config: Any, key: str, divisor: str) -> None:
    if _get(config, key) % _get(config, divisor):
        raise InputError(
            f"config.{key}={_get(config, key)} should be a multiple of "
            f"config.{divisor}={_get(config, divisor)}."
        )


def _get(config: Any, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), config)
