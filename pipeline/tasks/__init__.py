"""The shipped tasks. Each subpackage offers `build_task(config, request)`."""

import importlib
import pkgutil
from collections.abc import Callable

from pipeline.core.errors import InputError
from pipeline.core.task import Task


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def builder(name: str) -> Callable[..., Task]:
    if name not in names():
        raise InputError(
            f"config.task={name!r} is not a shipped task. Use one of {', '.join(names())}, "
            "or set config.task to a function that builds a pipeline.Task from the config."
        )
    return importlib.import_module(f"{__name__}.{name}").build_task
