"""What makes two runs the same run: the keys that affect results, and the data's content."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch.utils import _pytree as pytree
from torch.utils.data import IterableDataset

from pipeline.core import patterns
from pipeline.core.errors import InputError
from pipeline.core.raw import raw_bytes
from pipeline.data import order
from pipeline.run.config.config_files import flatten

PATH_KEYS = ("data.root", "data.detections", "data.cache_dir", "checkpoint.resume_from")
_NO_EFFECT = (
    *("device", "compile", "deterministic", "log", "train.log_every", "checkpoint", "predict", "tune"),
    *("data.num_workers", "data.cache_dir", "data.cache_gb", "data.eval_batch_size"),
    *("guard.detect_anomaly", "guard.max_bad_steps", "parallel.shard_optimizer", "parallel.timeout_seconds"),
    *(
        "data.root",
        "data.format",
        "data.train",
        "data.val",
        "data.test",
        "data.detections",
    ),  # Known by content.
)
_FREE_ON_RESUME = ("train.steps", "train.epochs", "optim.horizon", "init_*")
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
    return hashlib.sha256(
        json.dumps([_effective(to_json(config)), data_id], sort_keys=True).encode()
    ).hexdigest()[:8]


def require_resumable(stored: Mapping[str, Any], config: ConfigDict, data_id: str, place: object) -> None:
    """Refuses to continue the run whose config.json is `stored` with anything that changes its results."""
    old, new = _effective(stored["config"]), _effective(to_json(config))
    # A key that a later release added is absent from the stored config, and is no change.
    changes = [
        f"{key} ({old[key]!r} -> {new.get(key)!r})"
        for key in old
        if old[key] != new.get(key) and not patterns.matches(key, _FREE_ON_RESUME)
    ]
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
    return not patterns.matches(key, _NO_EFFECT)


def _effective(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flatten(config).items() if affects_results(key)}
