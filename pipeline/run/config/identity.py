"""What makes two runs the same run: the keys that affect results."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from pipeline import keys
from pipeline.keys import Effect
from pipeline.run.config import shared_keys
from pipeline.run.config.config_files import flatten


def to_json(value: Any) -> Any:
    """A config as JSON values. Code and other objects become "<their name>"; they are never loaded back."""
    if isinstance(value, ConfigDict | Mapping):
        return {str(key): to_json(value[key]) for key in value}
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    name = getattr(getattr(value, "func", value), "__qualname__", None)
    return f"<{name or (type(value).__qualname__ if ' at 0x' in repr(value) else repr(value))}>"


def is_placeholder(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(is_placeholder, value))
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")


def run_hash(config: ConfigDict, data_id: str, places_of: Mapping[str, Any] | None = None) -> str:
    """With `places_of`, a stored config, it is the hash of `config` with that config's data paths."""
    named, table = settings(config), shared_keys.table_for(config)
    for key, value in flatten(places_of or {}).items():
        if keys.effect_of(key, table) is Effect.PLACE:
            named[key] = value
    return hashlib.sha256(json.dumps([named, data_id], sort_keys=True).encode()).hexdigest()[:8]


def affects_results(key: str) -> bool:
    return keys.effect_of(key, shared_keys.SHARED) is not Effect.NONE


def settings(config: ConfigDict) -> dict[str, Any]:
    """What names a run. A key added since the first release counts only if it changes the behaviour."""
    table = shared_keys.table_for(config)
    earlier = to_json(keys.earlier_values(table))
    return {
        key: value
        for key, value in flatten(to_json(config)).items()
        if keys.effect_of(key, table) is not Effect.NONE and (key not in earlier or value != earlier[key])
    }


def differences(stored: Mapping[str, Any], config: ConfigDict) -> list[str]:
    """Each key that affects results and has another value in a stored config, as "key (old -> new)"."""
    table, new = shared_keys.table_for(config), flatten(to_json(config))
    earlier = {key: value for key, value in to_json(keys.earlier_values(table)).items() if key in new}
    return [
        f"{key} ({old!r} -> {new.get(key)!r})"
        for key, old in {**earlier, **flatten(stored)}.items()
        if old != new.get(key) and keys.effect_of(key, table) is Effect.RESULTS
    ]
