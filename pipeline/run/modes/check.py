"""`--mode=check`: reads all the data, draws samples, and says what the run will need."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from torch.utils.data import IterableDataset

from pipeline.core.errors import InputError
from pipeline.core.task import Request, Table, Task
from pipeline.data import order, streams
from pipeline.run.config import unused_keys
from pipeline.run.feed import loading
from pipeline.run.feed.workers import run_jobs
from pipeline.run.logs import console
from pipeline.run.loop import pictures
from pipeline.run.modes import needs, opening
from pipeline.run.modes.context import run_context

log = logging.getLogger(__name__)

_SHOWN_FAULTS = 10
_STREAM_LIMIT = 10_000


def check(config: ConfigDict, output: Path) -> None:
    """Raises InputError with the first few faults if any example cannot be read."""
    with run_context(config) as context:
        config = context.config
        task = context.build_task(Request("check"))
        for note in task.notes:
            log.info("%s", note)
        unused_keys.check(config, refuse=True)
        rows, faults = [], []
        for name, split in task.splits.items():
            outcomes = _read_all(task, split, config.data.num_workers)
            bad = [f"{name}[{index}]: {fault}" for index, fault in enumerate(outcomes) if fault]
            rows.append((name, len(outcomes), len(bad)))
            faults += bad
        console.show_table(Table("Data", ["split", "examples", "unreadable"], rows))
        if faults:
            raise InputError(
                "\n  ".join([f"{len(faults)} example(s) cannot be read:", *faults[:_SHOWN_FAULTS]])
            )
        if task.draw_fn and config.log.pictures and context.group.is_main:
            opening.say_if_replacing(*sorted(output.glob("pictures/labels_*")))
            for name, split in task.splits.items():
                for index, example in enumerate(pictures.spread_examples(split, config.log.pictures)):
                    pictures.save_picture(
                        task.draw_fn(example, None), output / "pictures", f"labels_{name}_{index}"
                    )
            log.info("\nDrew samples in %s", output / "pictures")
        if task.preview_fn and context.group.is_main:
            output.mkdir(parents=True, exist_ok=True)
            with order.generators_kept():
                task.preview_fn(_examples(task.splits["train"]), output)
        if context.group.is_main:
            with order.generators_kept():
                table, warnings = needs.needs(config, task)
            console.show_table(table)
            for warning in warnings:
                log.warning("%s", warning)


def _examples(split: Any) -> Iterator[Any]:
    if isinstance(split, IterableDataset):
        return iter(streams.fresh(split))
    return (loading.read_example(split, index) for index in range(len(split)))


def _read_all(task: Task, split: Any, workers: int) -> list[str]:
    """For each example, its fault, or ""."""
    if isinstance(split, IterableDataset):
        log.info("A stream may have no end: reading at most %d of its examples.", _STREAM_LIMIT)
        return ["" for _ in zip(range(_STREAM_LIMIT), streams.fresh(split), strict=False)]

    @order.generators_kept()
    def read(index: int) -> str:
        try:
            loading.collate(task, [loading.read_example(split, index)])
        except (InputError, OSError) as error:
            return str(error)
        return ""

    return list(run_jobs(read, range(len(split)), workers))
