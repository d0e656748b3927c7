"""What makes two runs the same run: the keys that affect results, and the data's content."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch.utils import _pytree as pytree
from torch.utils.data import IterableDataset

from pipeline import keys
from pipeline.core.errors import InputError
from pipeline.core.raw import raw_bytes
from pipeline.data import order
from pipeline.keys import Effect
from pipeline.run.config import shared_keys
from pipeline.run.config.config_files import flatten

_SAMPLED_EXAMPLES = 16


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


def run_hash(config: ConfigDict, data_id: str) -> str:
    return hashlib.sha256(json.dumps([settings(config), data_id], sort_keys=True).encode()).hexdigest()[:8]


def require_resumable(stored: Mapping[str, Any], config: ConfigDict, data_id: str, place: object) -> None:
    """Refuses to continue the run whose config.json is `stored` with anything that changes its results."""
    changes = differences(stored["config"], config)
    if stored["data_id"] != data_id:
        changes.append("the content of the data (data.root, data.train, data.val, data.test)")
    if changes:
        raise InputError(
            f"{place} holds a run with other settings: {', '.join(changes)}.\n"
            f"Undo the change to resume it, or start from its weights in a new --workdir with "
            f"--config.init_from={place}."
        )


def sample_digest(splits: Mapping[str, Any]) -> str:
    """A digest of each split's length and of a few of its examples, for a task that gives no `data_id`."""
    sized = {name: split for name, split in sorted(splits.items()) if not isinstance(split, IterableDataset)}
    lengths = repr([(name, len(split)) for name, split in sized.items()])

    def digest() -> str:
        content = hashlib.sha256(lengths.encode())
        for split in sized.values():
            for index in np.unique(
                np.linspace(0, len(split) - 1, min(len(split), _SAMPLED_EXAMPLES), dtype=int)
            ):
                order.seed_generators("digest", int(index))
                for leaf in pytree.tree_leaves(split[int(index)]):
                    content.update(_content_of(leaf))
        return content.hexdigest()

    with order.generators_kept():
        first, second = digest(), digest()
    # A data set with a generator of its own never repeats itself, and is known by its lengths alone.
    return first if first == second else hashlib.sha256(lengths.encode()).hexdigest()


def _content_of(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        return bytes(raw_bytes(leaf))
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
        return leaf.tobytes()
    return repr(leaf).encode() if isinstance(leaf, int | float) else b""  # Text may be a path, and may move.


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


def differences(
    stored: Mapping[str, Any], config: ConfigDict, effects: Collection[Effect] = (Effect.RESULTS,)
) -> list[str]:
    """Each key with one of `effects` that has another value in a stored config, as "key (old -> new)"."""
    table, new = shared_keys.table_for(config), flatten(to_json(config))
    earlier = {key: value for key, value in to_json(keys.earlier_values(table)).items() if key in new}
    return [
        f"{key} ({old!r} -> {new.get(key)!r})"
        for key, old in {**earlier, **flatten(stored)}.items()
        if old != new.get(key) and keys.effect_of(key, table) in effects
    ]
