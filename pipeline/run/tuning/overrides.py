"""A trial's config, as overrides of the given one. The printed commands hold the same overrides."""

import copy
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from pipeline.run.config import config_files


def budget(config: ConfigDict) -> dict[str, Any]:
    """The keys that give every trial one length and one evaluation an epoch."""
    return {
        "train.steps": None,
        "train.epochs": config.tune.epochs,
        "train.epoch_steps": None,
        "train.epoch_examples": config.tune.epoch_examples,
        "train.eval_every": 0,
        "train.eval_every_epochs": 1,
    }


def as_text(value: Any) -> str:
    """The value as `--config.KEY=` takes it."""
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def overridden(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    config = copy.deepcopy(config)
    config_files.apply_overrides(config, [(key, as_text(value)) for key, value in values.items()])
    return config


def trial_config(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    # These change no result: a trial that is killed loses at most an epoch, and says little on screen.
    housekeeping = {
        "checkpoint.every_epochs": 1,
        "checkpoint.keep": 1,
        "log.verbosity": "warning" if config.log.verbosity == "info" else config.log.verbosity,
    }
    return overridden(config, {**budget(config), **housekeeping, **changes})
