"""The run directory: its lock, its JSON files and its stored config."""

import contextlib
import fcntl
import importlib.metadata
import json
import math
import platform
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import pipeline
from pipeline import atomic, keys
from pipeline.core.errors import InputError
from pipeline.run.config import config_files, identity, shared_keys

FORMAT_VERSION = 1
_held: set[Path] = set()


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
    """Owns the directory. A POSIX lock dies with its process, and forked workers do not inherit it."""
    if workdir.is_file():
        raise InputError(f"--workdir={workdir} is a file, not a directory.")
    workdir.mkdir(parents=True, exist_ok=True)
    path = (workdir / ".lock").resolve()
    busy = InputError(f"Another run is using {workdir}. Wait for it, or choose another --workdir.")
    if path in _held:
        raise busy
    with path.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise busy from None
        _held.add(path)
        try:
            yield
        finally:
            _held.remove(path)


def finite_json(value: Any) -> Any:
    """JSON values, with null for NaN and infinity and with lists for arrays."""
    if isinstance(value, Mapping):
        return {str(key): finite_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_json(item) for item in value]
    if hasattr(value, "tolist"):
        return finite_json(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    with atomic.replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def new_record(config: ConfigDict, **decisions: Any) -> dict[str, Any]:
    """The content of config.json."""
    versions = {"purestep": pipeline.__version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in ("torch", "orbax-checkpoint", "numpy")}
    return {
        "format_version": FORMAT_VERSION,
        "config": identity.to_json(config),
        "versions": versions,
        "command": command_line(),
        **decisions,
    }


def read_record(workdir: Path) -> dict[str, Any]:
    path = workdir / "config.json"
    if not path.is_file():
        raise InputError(f"{workdir} is not a run directory: it has no config.json.")
    record = read_json(path)
    if not isinstance(record, dict) or not {"format_version", "config", "data_id"} <= record.keys():
        raise InputError(f"{path} was not written by purestep. Choose another --workdir.")
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{workdir} was written by purestep {record['versions']['purestep']}. Upgrade to open it."
        )
    return record


def read_assets(workdir: Path) -> dict[str, Any]:
    if not (workdir / "assets.json").is_file():
        raise InputError(
            f"{workdir} has lost its assets.json. Running its training command again rewrites it."
        )
    return read_json(workdir / "assets.json")


def stored_config(workdir: Path, template: ConfigDict | None) -> ConfigDict:
    """The run's config. `template`, from --config, supplies the code that a directory never holds."""
    stored = read_record(workdir)["config"]
    if template is None:
        if stored["task"] not in config_files.shipped_names():
            raise InputError(
                f"{workdir} was trained with your own task, {stored['task']}. Add its --config=FILE.py."
            )
        template = config_files.load_config(stored["task"])

    def overlay(section: ConfigDict, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if isinstance(value, Mapping):
                if key not in section:
                    section[key] = ConfigDict()
                overlay(section[key], value)
            elif key not in section or (
                value != identity.to_json(section[key]) and not is_code(section[key], value)
            ):
                section[key] = value if isinstance(section.get(key), list) else config_files.as_tuples(value)

    def is_code(present: Any, value: Any) -> bool:
        return identity.is_placeholder(value) and not isinstance(present, str)

    with template.unlocked(), template.ignore_type():
        overlay(template, stored)
        present = config_files.flatten(template).keys() - config_files.flatten(stored).keys()
        earlier = keys.earlier_values(shared_keys.table_for(template))
        template.update_from_flattened_dict({key: earlier[key] for key in earlier.keys() & present})
    return template.lock()


def program() -> str:
    """How this process was started, up to its flags."""
    script = Path(sys.argv[0])
    if script.name == "__main__.py":
        return f"python -m {script.parent.name}"
    return shlex.join(["python", sys.argv[0]] if script.suffix == ".py" else [script.name])


def command_line() -> str:
    return f"{program()} {shlex.join(sys.argv[1:])}".strip()


def config_flag() -> str:
    """This process's --config flag, for a command that the user is told to run."""
    for index, argument in enumerate(sys.argv):
        if argument.startswith("--config="):
            return shlex.quote(argument)
        if argument == "--config":
            return shlex.join(sys.argv[index : index + 2])
    return "--config=YOUR_CONFIG.py"
