"""Refuses wrong values of the shared config keys before any work starts."""

import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from pipeline.core.errors import InputError
from pipeline.run.config.config_files import flatten

_CHOICES = {
    "precision": ("fp32", "bf16", "fp16"),
    "compile": ("auto", "on", "off"),
    "optim.name": ("sgd", "adam", "amsgrad", "adamw"),
    "optim.schedule": ("constant", "step", "milestones", "cosine", "plateau"),
    "monitor.mode": ("min", "max"),
    "monitor.weights": ("auto", "raw", "ema"),
    "log.verbosity": ("debug", "info", "warning", "error"),
}
_RANGES: Mapping[str, tuple[Callable[[float], bool], str]] = {
    "positive": (
        lambda value: 0 < value < math.inf,
        """data.batch_size data.eval_batch_size train.steps train.epochs train.epoch_steps
        train.epoch_examples train.accum_steps train.log_every optim.lr_batch_size optim.horizon
        optim.step_epochs optim.gamma guard.max_bad_steps parallel.timeout_seconds""",
    ),
    "zero or more": (
        lambda value: 0 <= value < 2**63,
        """seed data.num_workers data.cache_gb train.eval_every train.eval_every_epochs optim.lr optim.eps
        optim.weight_decay optim.clip_norm optim.warmup_steps optim.plateau_patience
        optim.plateau_threshold guard.max_loss_after monitor.patience checkpoint.every
        checkpoint.every_epochs checkpoint.every_minutes checkpoint.keep log.pictures log.profile_steps
        predict.pictures""",
    ),
    "at least 0 and below 1": (lambda value: 0 <= value < 1, "optim.momentum optim.ema_decay model.dropout"),
    "between 0 and 1": (
        lambda value: 0 <= value <= 1,
        "optim.warmup_start optim.floor optim.decay_drop guard.max_empty_share",
    ),
    "above 0 and below 1": (lambda value: 0 < value < 1, "data.val_fraction"),
}


def check_config(config: ConfigDict) -> None:
    values = flatten(config)
    if values["task"] is None:
        raise InputError(
            "config.task is not set. Name a shipped task, or give a function that builds a Task."
        )
    defaults = flatten(importlib.import_module("pipeline.configs.base").get_config())
    for key, default in defaults.items():
        if values[key] is None and default is not None:
            raise InputError(f"config.{key} needs a value, such as {default!r}.")
    for key, choices in _CHOICES.items():
        _require(values[key] in choices, key, f"one of {', '.join(choices)}", values)
    for wording, (holds, keys) in _RANGES.items():
        for key in keys.split():
            _require(values[key] is None or holds(values[key]), key, wording, values)
    _check_sequences(values)
    _check_combinations(config)


def _check_sequences(values: Mapping[str, Any]) -> None:
    betas = values["optim.betas"]
    _require(
        len(betas) == 2 and all(0 <= beta < 1 for beta in betas),
        "optim.betas",
        "two numbers in [0, 1)",
        values,
    )
    positive = all(isinstance(at, int | float) and at > 0 for at in values["optim.milestones"])
    _require(positive, "optim.milestones", "positive numbers", values)
    for key in ("optim.freeze", "optim.no_decay", "init_exclude"):
        _require(all(isinstance(pattern, str) for pattern in values[key]), key, "name patterns", values)
    for group in values["optim.groups"]:
        shaped = isinstance(group, tuple | list) and len(group) in (2, 3) and isinstance(group[0], str)
        scales = shaped and all(isinstance(scale, int | float) and scale >= 0 for scale in group[1:])
        _require(scales, "optim.groups", "like [('encoder', 0.1), ('*.bias', 2, 0)]", values)


def _check_combinations(config: ConfigDict) -> None:
    if config.train.epoch_steps and config.train.epoch_examples:
        raise InputError("Set config.train.epoch_steps or config.train.epoch_examples, not both.")
    if (config.monitor.weights == "ema" or config.monitor.both_weights) and not config.optim.ema_decay:
        raise InputError("Scoring the averaged weights needs config.optim.ema_decay above 0.")
    if config.optim.decay_drop and config.optim.schedule != "milestones":
        raise InputError("config.optim.decay_drop needs config.optim.schedule=milestones.")


def _require(holds: bool, key: str, wording: str, values: Mapping[str, Any]) -> None:
    if not holds:
        raise InputError(f"config.{key} must be {wording}, not {values[key]!r}.")
