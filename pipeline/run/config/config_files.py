"""Loads a config from its file, and applies `--config.KEY=VALUE` overrides."""

import ast
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pipeline import configs
from pipeline.core import collector
from pipeline.core.errors import InputError, did_you_mean

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def shipped_names() -> list[str]:
    return sorted(path.stem for path in configs.DIRECTORY.glob("[!_]*.py") if path.stem != "base")


def config_name(spec: str) -> str:
    return _locate(spec)[0].stem


def load_config(spec: str) -> ConfigDict:
    """The config that "FILE.py[:preset]" or "SHIPPED_NAME[:preset]" names."""
    path, preset = _locate(spec)
    module_name = f"purestep_config_{path.stem}"
    module_spec = importlib.util.spec_from_file_location(module_name, path)
    assert module_spec is not None
    assert module_spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(module_spec)
    if path.parent != configs.DIRECTORY and str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # A user's config may import the files beside it.
    try:
        with collector.relaxed():  # A user's config imports their libraries.
            module_spec.loader.exec_module(module)
        if not callable(getattr(module, "get_config", None)):
            raise InputError(f"{path} must define get_config().")
        if preset and not inspect.signature(module.get_config).parameters:
            raise InputError(f"{path} has no presets, so leave out ':{preset}'.")
        config = module.get_config(preset) if preset else module.get_config()
    except InputError:
        raise
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"The config {place}, failed with {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict):
        raise InputError(f"get_config() in {path} must return an ml_collections.ConfigDict.")
    return with_defaults(config)


def shared_defaults() -> ConfigDict:
    return importlib.import_module("pipeline.configs.base").get_config()


def with_defaults(config: ConfigDict) -> ConfigDict:
    """Adds the shared keys that `config` lacks, and locks it."""

    def fill(section: ConfigDict, defaults: ConfigDict) -> None:
        for key in defaults:
            if key not in section:
                section[key] = defaults.get_ref(key) if defaults[key] is None else defaults[key]
            elif isinstance(defaults[key], ConfigDict):
                fill(section[key], defaults[key])

    with config.unlocked():
        fill(config, shared_defaults())
    return config.lock()


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    return dict(_items(config, ""))


def _items(section: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for key in section:
        if isinstance(section[key], ConfigDict | Mapping):
            yield from _items(section[key], f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", section[key]


def apply_overrides(config: ConfigDict, overrides: Iterable[tuple[str, str | None]]) -> None:
    """Sets each dotted key from its text, read as the key's type. None is a flag given without a value."""
    for key, text in overrides:
        section, name = locate_key(config, key)
        kind = section.get_type(name)
        if text is None and kind is not bool:
            raise InputError(f"--config.{key} needs a value: --config.{key}=VALUE.")
        section[name] = True if text is None else _parse(key, text, kind, section[name])


def locate_key(config: ConfigDict, key: str) -> tuple[ConfigDict, str]:
    """The section that holds a dotted key, and the key's last part."""
    known = flatten(config)
    if key not in known:
        children = [name for name in known if name.startswith(f"{key}.")]
        namesakes = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
        hint = did_you_mean(key, known) or (f" Did you mean {' or '.join(namesakes)}?" if namesakes else "")
        if children:
            raise InputError(f"config.{key} is a section. Set one of its keys: {', '.join(children)}.")
        raise InputError(f"The config has no key {key}.{hint} --print_config lists all keys.")
    *parents, name = key.split(".")
    for parent in parents:
        config = config[parent]
    return config, name


def _parse(key: str, text: str, kind: type, present: Any) -> Any:
    if kind is str or (kind is object and (isinstance(present, str) or key == "task")):
        return text
    if kind in (tuple, list):
        return kind(_parse_sequence(key, text, present or ()))
    if text.lower() == "none":
        return None  # The checks refuse it for a key that needs a value.
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise InputError(f"--config.{key} must be true or false, not {text!r}.")
        return _BOOLEANS[text.lower()]
    if kind not in (int, float):
        return _literal(text)
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise InputError(
            f"--config.{key} must be a {'whole' if kind is int else 'finite'} number, not {text!r}."
        )
    return kind(text if text.isdigit() else number)


def _parse_sequence(key: str, text: str, present: Any) -> tuple[Any, ...]:
    """Takes "a,b", "(1, 2)", "[1, 2]", a single item, or "" for none."""
    value = _literal(text)
    numeric = bool(present) and all(isinstance(item, int | float) for item in present)
    if isinstance(value, tuple | list) and (numeric or text.strip()[0] in "(["):
        items = as_tuples(value)
    else:
        inner = text.strip()[1:-1] if text.strip()[:1] + text.strip()[-1:] in ("()", "[]") else text
        words = [word.strip() for word in inner.split(",") if word.strip()]
        items = tuple(map(_literal, words) if numeric else words)
    if numeric and not all(isinstance(item, int | float) and math.isfinite(item) for item in items):
        raise InputError(f"--config.{key} must be numbers with commas between them, not {text!r}.")
    return items


def as_tuples(value: Any) -> Any:
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _locate(spec: str) -> tuple[Path, str]:
    file, colon, preset = spec.rpartition(":")
    if not colon or spec.endswith(".py"):
        file, preset = spec, ""
    path = configs.DIRECTORY / f"{file}.py" if file in shipped_names() else Path(file).expanduser()
    if not path.is_file() or path.suffix != ".py":
        raise InputError(
            f"--config={spec}: there is no Python file {file}. "
            f"Give a path to one, or the name of a shipped config: {', '.join(shipped_names())}."
        )
    return path.resolve(), preset
