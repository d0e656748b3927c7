"""Finds keys of a config that nothing reads, such as `optim.learning_rate` for `optim.lr`.

A user's config may have keys of its own anywhere. So a key counts as read if the source files around the
task's builder mention its name as an attribute that is loaded, or as a string.
"""

import ast
import difflib
import inspect
import logging
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from ml_collections import ConfigDict

from pipeline.core.errors import InputError, listed
from pipeline.run.config import config_files

log = logging.getLogger(__name__)

_LOOP_SECTIONS = ("optim", "train", "guard", "monitor", "checkpoint", "log", "parallel", "tune", "find_lr")
_NAMES_ELSEWHERE = {
    "optim.lr": "learning_rate base_lr",
    "optim.name": "optimizer",
    "optim.schedule": "scheduler lr_scheduler lr_schedule lr_scheduler_type",
    "optim.weight_decay": "wd",
    "optim.clip_norm": "grad_clip max_grad_norm gradient_clip_val clip_grad_norm",
    "train.epochs": "max_epochs num_epochs num_train_epochs",
    "train.steps": "max_steps num_steps num_train_steps",
    "train.accum_steps": "gradient_accumulation_steps accumulate_grad_batches",
}


def check(config: ConfigDict, *, refuse: bool) -> None:
    """Warns of unread keys. With `refuse`, one that seems meant for a known key is an error."""
    shipped = isinstance(config.task, str)
    known = config_files.load_config(config.task) if shipped else config_files.shared_defaults()
    names = list(config_files.flatten(known))
    sections = {key.rpartition(".")[0] for key in names} - {"tune.spaces"} - (set() if shipped else {"model"})
    extra = [key for key in config_files.flatten(config) if key not in names]
    for key in _unread(config, [key for key in extra if key.rpartition(".")[0] in sections]):
        meant = _meant_by(key, names)
        if meant and config[meant] == config[key]:
            continue  # The config file has copied it to where it belongs.
        message = f"Nothing reads config.{key}.{f' Did you mean {meant}?' if meant else ''}"
        if meant and refuse:
            raise InputError(f"{message} A key of your own belongs in a section of your own.")
        if meant or shipped or key.partition(".")[0] in _LOOP_SECTIONS:
            log.warning("%s", message)


def warn_if_replaced(config: ConfigDict, replaced: Iterable[str], by: str) -> None:
    """Warns of those among the `replaced` keys that were changed and that the task does not read."""
    usual = config_files.shared_defaults()
    if ignored := _unread(config, [key for key in replaced if config[key] != usual[key]]):
        log.warning("The task has %s, so these keys have no effect: %s.", by, listed(ignored))


def _meant_by(key: str, known: Collection[str]) -> str | None:
    section, _, name = key.rpartition(".")
    neighbours = {other.rpartition(".")[2]: other for other in known if other.rpartition(".")[0] == section}
    candidates = [neighbours[close] for close in difflib.get_close_matches(name, neighbours, cutoff=0.8)]
    if section in ("", *_LOOP_SECTIONS):
        candidates += [other for other, names in _NAMES_ELSEWHERE.items() if name in names.split()]
        candidates += [other for other in known if other.rpartition(".")[2] == name]
    return next(iter(candidates), None)


def _unread(config: ConfigDict, keys: list[str]) -> list[str]:
    if not keys or isinstance(config.task, str):
        return keys
    source = getattr(inspect.getmodule(getattr(config.task, "func", config.task)), "__file__", None)
    if source is None:  # A notebook's code cannot be looked at.
        return []
    folder, mentioned = Path(source).parent, set()
    for module in list(sys.modules.values()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        is_own = path.is_relative_to(folder) and "site-packages" not in path.relative_to(folder).parts
        if is_own and path.suffix == ".py" and path.is_file() and not module.__name__.startswith("pipeline."):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                    mentioned.add(node.attr)
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    mentioned.add(node.value.rpartition(".")[2])
    return [key for key in keys if key.rpartition(".")[2] not in mentioned]
