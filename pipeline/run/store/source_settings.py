"""The settings that weights need: `init_from` takes them from its source, and a run hands them on."""

import copy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pipeline import keys
from pipeline.core.errors import InputError
from pipeline.run.config import config_files, identity, shared_keys
from pipeline.run.config.paths import local_path
from pipeline.run.store import claiming, json_files, records, warm_start, weight_sources
from pipeline.run.store.rundir import RunDir

Settings = Mapping[str, Any]


def adopt(config: ConfigDict, workdir: Path | None = None, *, flags: Collection[str] = ()) -> ConfigDict:
    """A copy of the config with the settings that `init_from` needs, whose keys join `weight_keys`.

    Args:
        workdir: A run that has started there keeps the settings that it took, even if their source is gone.
        flags: Keys that the user has set by name. Where the weights need another value, that is refused.
    """
    for key in (*config.init_keep, *config.weight_keys):
        config_files.locate_key(config, key)
    if not config.init_from:
        return config
    config = copy.deepcopy(config)
    return _with_settings(config, _needed(config, workdir), flags)


def _needed(config: ConfigDict, workdir: Path | None) -> Settings:
    continued = [RunDir(workdir)] if workdir else []
    if config.checkpoint.resume_from:
        continued.append(RunDir.holding(Path(config.checkpoint.resume_from).expanduser()))
    for run in continued:
        if run.has_saved():
            return weight_sources.carried_settings(records.read_record(run)["config"])
    try:
        return _of_source(config)
    except InputError:
        settings = None if workdir else _of_earlier_start(config)
        if settings is None:
            raise
        return settings


def _of_source(config: ConfigDict) -> Settings:
    path = local_path(config.init_from, "config.init_from")
    if stored := weight_sources.run_config(path):
        task = stored["task"]
        known: Settings = config_files.flatten(stored)
        settings: Settings = weight_sources.carried_settings(stored)
    else:
        source = warm_start.read_source(config)
        task, known, settings = source.task, source.settings, source.settings
    if not task:  # A converter's settings, or none.
        return settings
    if task != identity.to_json(config.task):
        return {}
    # Weights from before a key existed were trained with the behaviour of that time.
    known = {**keys.earlier_values(shared_keys.table_for(config)), **known}
    present = config_files.flatten(config)
    return {key: known[key] for key in (*config.weight_keys, *settings) if key in known and key in present}


def _of_earlier_start(config: ConfigDict) -> Settings | None:
    """The settings of the latest run in a default directory that started this task from this source."""
    start = identity.to_json(config.task), str(Path(config.init_from).expanduser().absolute())
    for path in sorted(claiming.RUNS.glob("*"), key=lambda path: path.lstat().st_mtime, reverse=True):
        stored = (json_files.read_if_whole(RunDir(path).config) or {}).get("config")
        if isinstance(stored, dict) and (stored.get("task"), stored.get("init_from")) == start:
            return weight_sources.carried_settings(stored)
    return None


def _with_settings(config: ConfigDict, settings: Settings, flags: Collection[str]) -> ConfigDict:
    for key, value in settings.items():
        try:
            section, name = config_files.locate_key(config, key)
        except InputError as error:
            raise InputError(
                f"The weights in {config.init_from} need config.{key}={value!r}. {error}"
            ) from None
        if key in config.init_keep or identity.to_json(section[name]) == identity.to_json(value):
            continue
        if key in flags:
            raise InputError(
                f"The weights in {config.init_from} need config.{key}={value!r}, not {section[name]!r}. "
                f"Leave that flag out, or add --config.init_keep={key} to change it on purpose."
            )
        try:
            section[name] = config_files.as_tuples(value)
        except TypeError:
            raise InputError(
                f"{config.init_from} gives config.{key} the wrong kind of value: {value!r}."
            ) from None
    config.weight_keys = tuple(dict.fromkeys((*config.weight_keys, *settings)))
    return config
