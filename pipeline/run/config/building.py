"""From a config to a task with its splits."""

import contextlib
import copy
import dataclasses
import inspect
from pathlib import Path

import torch
from ml_collections import ConfigDict
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from pipeline import keys, tasks
from pipeline.core.errors import InputError
from pipeline.core.task import Request, Task
from pipeline.data import order
from pipeline.data.splits import kind_of
from pipeline.run.config import config_files, identity, shared_keys


def resolve(config: ConfigDict) -> ConfigDict:
    """A checked copy with every shared key, and with paths that hold from any folder."""
    if not isinstance(config, ConfigDict):
        raise InputError(f"The config must be an ml_collections.ConfigDict, not a {type(config).__name__}.")
    config = config_files.with_defaults(copy.deepcopy(config))
    shared_keys.check_config(config)
    for key, value in config_files.flatten(config).items():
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
    with order.generators_kept():
        order.seed_generators("build", config.seed)
        task = builder(config, request) if takes_request else builder(config)
    if not isinstance(task, Task):
        raise InputError(f"config.task must return a pipeline.Task, not a {type(task).__name__}.")
    if request.split == "all" and "all" not in task.splits and task.splits:
        return dataclasses.replace(task, splits={"all": ConcatDataset(list(task.splits.values()))})
    if request.mode in ("train", "check"):
        _check_splits(task)
    return _with_validation(task, config)


def data_id(task: Task) -> str:
    return task.data_id or identity.sample_digest(task.splits)


def split_names(task: Task, kind: str) -> list[str]:
    """The splits called `kind` or `kind/NAME`."""
    return [name for name in task.splits if kind_of(name) == kind]


def length_of(split: object) -> int | None:
    return len(split) if hasattr(split, "__len__") else None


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
        notes=[
            *task.notes,
            f"There is no validation split: {held} of {len(train)} training examples are held out.",
        ],
    )
