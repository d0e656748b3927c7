"""A run's log: metrics.jsonl, and the writers that get the same numbers and the pictures."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pipeline.core.errors import InputError
from pipeline.run.logs.writers import Media, TensorBoardWriter, WandbWriter
from pipeline.run.store.json_files import finite_json
from pipeline.run.store.rundir import RunDir

log = logging.getLogger(__name__)


def warn_of_lost_rows(run: RunDir, expected: int) -> None:
    """`expected` is the number of rows that a checkpoint counted."""
    found = 0
    if run.metrics.exists():
        with run.metrics.open("rb") as file:
            found = sum(line.endswith(b"\n") for line in file)
    if found < expected:
        log.warning(
            "%s has lost %d of its %d rows. They cannot be made again.",
            run.metrics,
            expected - found,
            expected,
        )


class Logbook:
    """On opening, it forgets the rows that came after the checkpoint from which the run goes on."""

    def __init__(
        self,
        run: RunDir,
        config: ConfigDict,
        own_writers: Sequence[Callable[[Path], Any]],
        *,
        step: int,
        rows: int,
        redoes_step: bool,
    ) -> None:
        """The checkpoint at `step` counted `rows`; `redoes_step` if its evaluation is still to come."""
        run.metrics.touch()
        self._file = run.metrics.open("r+b")
        self.rows, end, at_step = 0, 0, []
        for line in self._file:
            if self.rows == rows or not line.endswith(b"\n"):
                break
            self.rows, end = self.rows + 1, end + len(line)
            if redoes_step and line.startswith(b'{"step": %d,' % step):
                at_step.append(json.loads(line))
        self._file.seek(end)
        self._file.truncate()

        self._writers: list[Any] = []
        if config.log.tensorboard:
            board = TensorBoardWriter(run, config, step if redoes_step or not step else step + 1)
            for row in at_step:
                board.scalars(
                    row.pop("step"), row.pop("split"), {k: v for k, v in row.items() if v is not None}
                )
            self._writers.append(board)
        if config.log.wandb_project:
            self._writers.append(WandbWriter(run, config))
        for make in own_writers:
            self._writers.append(writer := make(run.path))
            if not hasattr(writer, "scalars"):
                raise InputError(
                    f"A writer needs a method scalars(step, split, values), and {writer!r} has none."
                )

    def scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        row = finite_json({"step": step, "split": split, **values} | {"step": step, "split": split})
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        self.rows += 1
        self._tell("scalars", step, split, values)

    def media(self, step: int, name: str, item: Media) -> None:
        self._tell("media", step, name, item)

    def summary(self, step: int, values: Mapping[str, float]) -> None:
        self._tell("summary", step, values)

    def flush(self) -> None:
        """Makes the rows so far outlast a crash, as the checkpoint that counts them will."""
        os.fsync(self._file.fileno())
        self._tell("flush")

    def close(self) -> None:
        self._tell("close")
        self._file.close()

    def _tell(self, method: str, *arguments: Any) -> None:
        for writer in self._writers:
            if hasattr(writer, method):
                getattr(writer, method)(*arguments)
