"""Shell-style patterns over dotted weight names."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from pipeline.core.errors import InputError, listed


def as_patterns(patterns: str | Iterable[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern fits the name, or the name of a module above it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def require_matches(patterns: Iterable[str], names: Collection[str], purpose: str) -> None:
    """Refuses a pattern that selects nothing: it is nearly always a typo."""
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            raise InputError(f"The {purpose} pattern {pattern!r} matches none of: {listed(names)}.")
