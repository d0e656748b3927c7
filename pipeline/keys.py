"""The table of config keys: each one's check, and what it means for the identity of a run.

The loop declares the shared keys, and each task its own. Keys are named with dots, as in "model.heads".
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from pipeline.core import patterns
from pipeline.core.errors import InputError, did_you_mean


class Effect(Enum):
    """What a change of the key does to a run that has started."""

    RESULTS = "It makes another run."
    START = "It makes another default directory, but a run that is named resumes with it."
    PLACE = "It says where data lies, and the data is known by content. It is in the directory's name."
    NONE = "It changes nothing."


@dataclass(frozen=True)
class Check:
    wording: str
    """What a value must be, in words."""
    holds: Callable[[Any], bool]
    choices: Collection[str] = ()


ALWAYS_THERE: Any = object()


@dataclass(frozen=True)
class Keys:
    """One row of a table. Several rows may name a key, and then all apply."""

    names: str
    """With spaces between. For `effect`, a section's name covers all that is under it."""
    check: Check | None = None
    effect: Effect = Effect.RESULTS
    is_path: bool = False
    """An existing path is stored as an absolute one, so that the run opens from any folder."""
    before: Any = ALWAYS_THERE
    """For a key added since the first release, the value that gives the behaviour of runs without it."""


Table = Sequence[Keys]


def one_of(choices: Collection[str]) -> Check:
    return Check(f"one of {', '.join(choices)}", lambda value: value in choices, choices)


def at_least(low: int) -> Check:
    return Check(f"{low or 'zero'} or more", lambda value: low <= value < 2**63)


def between(low: float, high: float) -> Check:
    return Check(f"from {low} to {high}", lambda value: low <= value <= high)


POSITIVE = Check("positive", lambda value: 0 < value < math.inf)
BELOW_ONE = Check("at least 0 and below 1", lambda value: 0 <= value < 1)
SHARE = Check("above 0 and at most 1", lambda value: 0 < value <= 1)


def check_keys(config: Any, table: Table, optional: Collection[str] = ()) -> None:
    """Refuses the first value that fails its check. A key in `optional` may also be None."""
    for row in table:
        for key in row.names.split() if row.check else ():
            assert row.check is not None
            value = config[key]
            if value is None and key in optional:
                continue
            try:
                holds = row.check.holds(value)
            except TypeError:
                holds = False
            if not holds:
                hint = did_you_mean(str(value), row.check.choices)
                raise InputError(f"config.{key} must be {row.check.wording}, not {value!r}.{hint}")


def check_multiple(config: Any, key: str, divisor: str) -> None:
    if config[key] % config[divisor]:
        raise InputError(
            f"config.{key}={config[key]} should be a multiple of config.{divisor}={config[divisor]}."
        )


def effect_of(key: str, table: Table) -> Effect:
    special = (row for row in table if row.effect is not Effect.RESULTS)
    return next((row.effect for row in special if patterns.matches(key, row.names.split())), Effect.RESULTS)


def is_path(key: str, table: Table) -> bool:
    return any(row.is_path and key in row.names.split() for row in table)


def earlier_values(table: Table) -> dict[str, Any]:
    """For each key added since the first release, the value that it has in a run stored without it."""
    return {key: row.before for row in table if row.before is not ALWAYS_THERE for key in row.names.split()}
