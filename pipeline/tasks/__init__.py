"""The shipped tasks. Each subpackage offers `build_task(config, request)`."""

import importlib
import pkgutil
import sys
from collections.abc import Callable

from pipeline.core import collector
from pipeline.core.errors import InputError
from pipeline.core.task import Task
from pipeline.interop.converting import Converter
from pipeline.keys import Table

EXTRAS = {
    "grounding": ("defusedxml",),
    "planning": ("av",),
    "speech": ("jiwer", "peft", "soundfile", "soxr"),
}
"""The packages that each task's extra brings."""


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def builder(name: str) -> Callable[..., Task]:
    if name not in names():
        raise InputError(
            f"config.task={name!r} is not a shipped task. Use one of {', '.join(names())}, "
            "or set config.task to a function that builds a pipeline.Task from the config."
        )
    try:
        with collector.relaxed():
            return importlib.import_module(f"{__name__}.{name}").build_task
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in EXTRAS.get(name, ()):
            raise
        raise InputError(
            f"The {name} task needs {package}, which comes with an extra: pip install 'purestep[{name}]'"
        ) from None


def converter(task: object) -> Converter | None:
    """The function with which a shipped task reads its reference project's checkpoints, if it has one."""
    if not isinstance(task, str):
        return None
    builder(task)
    return getattr(sys.modules[f"{__name__}.{task}"], "convert_weights", None)


def key_table(task: object) -> Table:
    """A shipped task's own keys. A user's task may wrap shipped ones, so it gets those that are imported."""
    if isinstance(task, str):
        builder(task)
    modules = [
        sys.modules.get(f"{__name__}.{name}.settings") for name in names() if callable(task) or name == task
    ]
    return [row for module in modules if module for row in module.KEYS]
