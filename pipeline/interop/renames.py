"""Renames from a torch model's dotted names to those of another model or a file."""

import re
from collections.abc import Iterable, Mapping, Sequence

from pipeline.core.errors import InputError, listed


class Renames:
    """{"blocks.*": "layers_*"}: a key covers all names under it, and `*` stands for one part of a name.

    Of the keys that fit a name, the one with most parts wins. The key "" covers the whole model.
    """

    def __init__(self, renames: Mapping[str, str] | None) -> None:
        renames = {} if renames is None else renames
        if not isinstance(renames, Mapping):
            raise InputError(
                f"renames must be a dict from this model's names to the others, not {renames!r}."
            )
        for ours, theirs in renames.items():
            if ours.count("*") != theirs.count("*"):
                raise InputError(f"The rename {ours!r} to {theirs!r} must have as many * on each side.")
        specific_first = sorted(renames, key=lambda key: (not key, -key.count("."), key.count("*")))
        self._rules = [(key, _prefix_pattern(key), renames[key].replace("/", ".")) for key in specific_first]

    def apply(self, *spellings: str) -> str:
        """The first spelling that the best key fits, renamed; with no such key, the first as it is."""
        for _, pattern, target in self._rules:
            for name in spellings:
                if match := pattern.match(name):
                    return _substituted(target, match.groups(), name[match.end() :])
        return spellings[0]

    def require_used(self, names: Iterable[str]) -> None:
        names = list(dict.fromkeys(names))
        for key, pattern, _ in self._rules:
            if not any(map(pattern.match, names)):
                raise InputError(f"The rename of {key!r} matches none of the model's names: {listed(names)}.")


def _prefix_pattern(key: str) -> re.Pattern[str]:
    return re.compile("([^.]+)".join(map(re.escape, key.split("*"))) + r"(?:\.|$)" if key else "")


def _substituted(target: str, wildcards: Sequence[str], rest: str) -> str:
    for text in wildcards:
        target = target.replace("*", text, 1)
    return ".".join(part for part in (target, rest) if part)
