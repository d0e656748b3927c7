"""What a run stores about itself: config.json, with its config and first decisions, and assets.json."""

import contextlib
import copy
import importlib.metadata
import logging
import platform
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

import pipeline
from pipeline import keys
from pipeline.core.errors import InputError
from pipeline.run.config import command_line, config_files, identity, shared_keys
from pipeline.run.config.paths import PathLike, local_path
from pipeline.run.store import json_files, orbax_io
from pipeline.run.store.rundir import RunDir

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
Record = dict[str, Any]


def new_record(config: ConfigDict, **decisions: Any) -> Record:
    """The content of config.json."""
    versions = {"purestep": pipeline.__version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in ("torch", "orbax-checkpoint", "numpy")}
    stored = identity.to_json(config)
    stored["checkpoint"]["accept_changed_data"] = False  # The consent is for one start.
    return {
        "format_version": FORMAT_VERSION,
        "config": stored,
        "versions": versions,
        "command": command_line.whole(),
        **decisions,
    }


def read_record(run: RunDir) -> Record:
    """config.json, or if that is lost the copy that each checkpoint holds."""
    record = json_files.read_if_whole(run.config)
    if record is None or not {"format_version", "config", "data_id"} <= record.keys():
        record = _from_checkpoints(run)
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{run} was written by purestep {record['versions']['purestep']}. Upgrade to open it."
        )
    return record


def _from_checkpoints(run: RunDir) -> Record:
    for step in reversed(run.steps()):
        with contextlib.suppress(orbax_io.DamagedCheckpointError):
            if record := orbax_io.read_meta(run.checkpoint(step)).get("run"):
                return record
            raise InputError(
                f"{run.config} is lost or damaged. Put it back, or start from the run's weights in a new "
                f"--workdir with --config.init_from={run.checkpoint(step)}."
            )
    if run.config.exists():
        raise InputError(f"{run.config} was not written by purestep. Choose another --workdir.")
    raise InputError(f"{run} is not a run directory: it has no {run.config.name}. Choose another --workdir.")


def read_assets(run: RunDir) -> dict[str, Any]:
    assets = json_files.read_if_whole(run.assets)
    if assets is None:
        raise InputError(
            f"{run.assets} is lost or damaged. Running the training command again rewrites it, also if the "
            "run is finished."
        )
    return assets


def stored_config(workdir: PathLike, config: ConfigDict | None = None) -> ConfigDict:
    """The config that a run was trained with, to change and to pass on to `train`, `evaluate` or `predict`.

    Args:
        workdir: The run directory.
        config: Only for a task of your own. It supplies the code, which a run directory never holds.
    """
    run = RunDir(local_path(workdir, "--workdir"))
    stored = read_record(run)["config"]
    if config is not None:
        template = config_files.with_defaults(copy.deepcopy(config))
    elif stored["task"] in config_files.shipped_names():
        template = config_files.load_config(stored["task"])
    else:
        raise InputError(f"{run} was trained with your own task, {stored['task']}. Add its --config=FILE.py.")
    with template.unlocked(), template.ignore_type():
        _overlay(template, stored)
        added = config_files.flatten(template).keys() - config_files.flatten(stored).keys()
        earlier = keys.earlier_values(shared_keys.table_for(template))
        template.update_from_flattened_dict({key: earlier[key] for key in earlier.keys() & added})
    return template.lock()


def _overlay(section: ConfigDict, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, Mapping):
            if key not in section:
                section[key] = ConfigDict()
            _overlay(section[key], value)
        elif key not in section or (
            value != identity.to_json(section[key]) and not _is_code(section[key], value)
        ):
            section[key] = value if isinstance(section.get(key), list) else config_files.as_tuples(value)


def _is_code(present: Any, stored: Any) -> bool:
    return identity.is_placeholder(stored) and not isinstance(present, str)
