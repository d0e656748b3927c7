"""From a config to a task with its splits."""

import contextlib
import copy
import dataclasses
import inspect
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from pipeline import keys, tasks
from pipeline.core import collector
from pipeline.core.errors import InputError
from pipeline.core.task import Hook, Request, Task
from pipeline.data import order
from pipeline.data.splits import kind_of
from pipeline.run.config import config_files, shared_keys
from pipeline.run.config.paths import local_path

_LOCAL_ONLY = ("init_from", "checkpoint.resume_from", "data.cache_dir")  # A task may read data from a URL.


def resolve(config: ConfigDict) -> ConfigDict:
    """A checked copy with every shared key, and with paths that hold from any folder."""
    if not isinstance(config, ConfigDict):
        raise InputError(f"The config must be an ml_collections.ConfigDict, not a {type(config).__name__}.")
    config = config_files.with_defaults(copy.deepcopy(config))
    shared_keys.check_config(config)
    if isinstance(
        config.task, str
    ):  # A copy of a shipped config lacks the keys that its task has gained since.
        earlier, present = keys.earlier_values(tasks.key_table(config.task)), config_files.flatten(config)
        with config.unlocked():
            config.update_from_flattened_dict({key: earlier[key] for key in earlier if key not in present})
    for key, value in config_files.flatten(config).items():
        if isinstance(value, str) and key in _LOCAL_ONLY:
            local_path(value, f"config.{key}")
        if isinstance(value, str) and value and _is_path(key, value):
            section, name = config_files.locate_key(config, key)
            section[name] = str(Path(value).expanduser().absolute())
    return config


def _is_path(key: str, value: str) -> bool:
    # A run keeps its default directory, and resumes, after the weights it started from are gone.
    if key == "init_from":
        return True
    if key.startswith("model."):  # A file of weights, or a Hugging Face model's folder.
        with contextlib.suppress(OSError, RuntimeError):  # It may be any text, such as a long prompt.
            path = Path(value).expanduser()
            return (path / "config.json").is_file() or (bool(path.suffix) and path.is_file())
    return keys.is_path(key, shared_keys.SHARED) and Path(value).expanduser().exists()


def build_task(config: ConfigDict, request: Request) -> Task:
    builder = config.task if callable(config.task) else tasks.builder(config.task)
    takes_request = len(inspect.signature(builder).parameters) > 1
    if request.data and not takes_request:
        config = copy.deepcopy(config)
        config.data.root = str(request.data)
    with order.generators_seeded("build", config.seed), collector.relaxed():
        task = builder(config, request) if takes_request else builder(config)
    if not isinstance(task, Task):
        raise InputError(f"config.task must return a pipeline.Task, not a {type(task).__name__}.")
    _check_fields(task)
    if request.split == "all" and "all" not in task.splits and task.splits:
        return dataclasses.replace(task, splits={"all": ConcatDataset(list(task.splits.values()))})
    if request.mode in ("train", "check"):
        _check_splits(task)
    return _with_validation(task, config)


def split_names(task: Task, kind: str) -> list[str]:
    """The splits called `kind` or `kind/NAME`."""
    return [name for name in task.splits if kind_of(name) == kind]


def length_of(split: object) -> int | None:
    return len(split) if hasattr(split, "__len__") else None


def _check_fields(task: Task) -> None:
    for name, split in task.splits.items():
        if isinstance(split, DataLoader):
            raise InputError(
                f"The split {name!r} is a DataLoader. Pass its .dataset, since the loop makes the batches: "
                "set config.data.batch_size and config.data.num_workers, and give the Task the loader's "
                "collate_fn, and its sampler's weights as sample_weights."
            )
    if not all(isinstance(hook, Hook) for hook in task.hooks):
        raise InputError("Task.hooks must hold pipeline.Hook(fn, every=...) objects.")
    if not all(map(callable, task.writers)):
        raise InputError(
            "Task.writers must hold classes or functions that make a writer from the run's path."
        )
    if not hasattr(task.metrics, "items") or not all(hasattr(m, "compute") for _, m in task.metrics.items()):
        raise InputError("Task.metrics must be a dict of torchmetrics objects, or a MetricCollection.")
    if task.metrics and not task.eval_fn:
        raise InputError("Task.metrics needs an eval_fn, whose outputs they are updated with.")


def _check_splits(task: Task) -> None:
    if "train" not in task.splits:
        raise InputError("The task has no training data. Give it splits={'train': dataset, ...}.")
    for name, split in task.splits.items():
        if name != "train" and kind_of(name) not in ("val", "test", "predict"):
            raise InputError(f"The task has a split {name!r}. Use train, val, val/NAME, test or test/NAME.")
        if length_of(split) == 0:
            raise InputError(
                f"The split {name!r} has no examples. Check config.data.root and its split files."
            )
    if task.sizes is not None and len(task.sizes) != length_of(task.splits["train"]):
        raise InputError("Task.sizes must hold one number for each training example.")
    if task.sample_weights is not None:
        weights, train = np.asarray(task.sample_weights, np.float64), task.splits["train"]
        if isinstance(train, IterableDataset) or weights.shape != (len(train),):
            raise InputError(
                "Task.sample_weights must hold one number for each example of an indexed train split."
            )
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.sum() > 0):
            raise InputError("Task.sample_weights must be finite and zero or more, and not all zero.")


def _with_validation(task: Task, config: ConfigDict) -> Task:
    """Drops validation if the config says "none"; otherwise carves a split from train if there is none."""
    if config.data.val == "none":
        kept = {name: split for name, split in task.splits.items() if name not in split_names(task, "val")}
        return dataclasses.replace(task, splits=kept)
    train = task.splits.get("train")
    if split_names(task, "val") or train is None or isinstance(train, IterableDataset) or len(train) < 2:
        return task
    # The seed is fixed, so that runs with different seeds are scored on the same examples.
    shuffled = torch.randperm(len(train), generator=torch.Generator().manual_seed(0)).tolist()
    held = min(max(round(len(train) * config.data.val_fraction), 1), len(train) - 1)
    val, rest = sorted(shuffled[:held]), sorted(shuffled[held:])
    return dataclasses.replace(
        task,
        splits={**task.splits, "train": Subset(train, rest), "val": Subset(train, val)},
        sizes=None if task.sizes is None else [task.sizes[index] for index in rest],
        sample_weights=None
        if task.sample_weights is None
        else np.asarray(task.sample_weights)[rest].tolist(),
        notes=[
            *task.notes,
            f"There is no validation split: {held} of {len(train)} training examples are held out.",
        ],
    )
