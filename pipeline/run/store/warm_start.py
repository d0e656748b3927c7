"""`init_from` and `load_weights`: a model's first weights from a run, a checkpoint or a file."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict
from torch import Tensor, nn

from pipeline import tasks
from pipeline.core import patterns
from pipeline.core.errors import InputError
from pipeline.core.task import Task
from pipeline.interop import converting, transfer
from pipeline.interop.transfer import LoadReport
from pipeline.interop.weight_files import Weights
from pipeline.run.store import checksums, weight_sources

log = logging.getLogger(__name__)


def load_weights(
    model: nn.Module | Task,
    path: str | os.PathLike[str],
    *,
    exclude: Sequence[str] = (),
    renames: Mapping[str, str] | None = None,
    part: str = "",
) -> LoadReport:
    """Overwrites the module's weights, as `config.init_from` does. Call it before `init_state`.

    Weights on the meta device stay there until `init_state`, which reads each process's share of them.

    Args:
        model: Given a task, class-indexed rows are matched by label name.
        path: A run directory, one of its checkpoints, an Orbax checkpoint, a safetensors or a .pth file,
            or a folder that Hugging Face's `save_pretrained` wrote, in one file or in shards.
        exclude: Patterns of names, on either side, that are not loaded and may differ.
        renames: This model's module or weight -> its name in the source, such as {"head": "fc"}.
        part: Where in the source the weights are, such as "ema".

    Raises:
        InputError: A name, shape or dtype differs and is not excluded. The module is then unchanged.
    """
    if not isinstance(model, nn.Module | Task):
        raise InputError(f"load_weights takes a module or a Task, not a {type(model).__name__}.")
    task = model if isinstance(model, Task) else Task(model, loss_fn=lambda *_: {})
    source = weight_sources.read_weights(Path(path).expanduser(), part)
    return _load(task, source, patterns.as_patterns(exclude), renames, option="")


def read_source(config: ConfigDict) -> Weights:
    """The weights that `config.init_from` names, converted if they are another project's."""
    converter = config.init_converter or tasks.converter(config.task)
    try:
        source = weight_sources.read_weights(Path(config.init_from).expanduser(), config.init_part)
        return converting.convert(source, converter, config) if converter and not source.task else source
    except InputError as error:
        raise InputError(f"config.init_from: {error}") from error


def warm_start(config: ConfigDict, task: Task, source: Weights | None = None) -> None:
    """Puts the weights that `config.init_from` names, if any, into the task's model."""
    if not config.init_from:
        if unused := [key for key in ("init_exclude", "init_renames", "init_part") if config[key]]:
            raise InputError(f"config.{unused[0]} has no effect without config.init_from.")
        return
    renames = _parse_renames(config.init_renames)
    log.info("%s", _load(task, source or read_source(config), config.init_exclude, renames, "config.init_"))


def _load(
    task: Task, source: Weights, exclude: Sequence[str], renames: Mapping[str, str] | None, option: str
) -> LoadReport:
    def is_pretrained(name: str, weight: Tensor) -> bool:
        return checksums.describe(weight) == source.unstored[name]

    return transfer.transfer(task, source, exclude, renames, is_pretrained, option)


def _parse_renames(entries: Sequence[str]) -> dict[str, str]:
    renames = {}
    for entry in entries:
        if not isinstance(entry, str) or entry.count(":") != 1:
            raise InputError(f"config.init_renames must be like head:fc,blocks.*:layer*, not {entry!r}.")
        ours, theirs = (side.strip() for side in entry.split(":"))
        if ours in renames:
            raise InputError(f"config.init_renames renames {ours!r} twice.")
        renames[ours] = theirs
    return renames
