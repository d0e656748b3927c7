"""What the user sees: messages, the progress bar and tables. All of it also goes to log.txt."""

import contextlib
import datetime
import errno
import io
import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

import rich.box
import rich.console
import rich.progress
import rich.table
from rich.text import Text

from pipeline.core.task import Table
from pipeline.run.processes import signals

log = logging.getLogger("pipeline")
_terminal = rich.console.Console(highlight=False)


class _Output:
    """Standard output or error. Once its reader is gone, the run saves and stops, and text is discarded."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._surviving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self._stream.flush()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):  # A closed pipe, and a terminal that has hung up.
                raise
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            signals.request_stop()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "file_only", False):
            prefix = "Warning: " if record.levelno == logging.WARNING else ""
            _terminal.print(Text(prefix + record.getMessage(), "yellow" if prefix else ""), soft_wrap=True)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """The console has the message, and the next checkpoint or metric reports the disk's fault."""


class _Backlog(logging.Handler):
    """Keeps what is said before the run has a directory."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []
        self.file: logging.Handler | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.file:
            self.file.handle(record)
        elif len(self.records) < 1000:
            self.records.append(record)


@contextlib.contextmanager
def console_logging(verbosity: str, is_main: bool = True) -> Iterator[Callable[[Path], None]]:
    """Shows the package's messages and warnings. Yields a function that sends them to a file too."""
    level = logging.getLevelNamesMapping()[verbosity.upper()] if is_main else logging.ERROR
    backlog = _Backlog()

    def write_to(path: Path) -> None:
        backlog.file = _LogFile(path, encoding="utf-8")
        backlog.file.setFormatter(
            logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
        )
        for record in backlog.records:
            backlog.file.handle(record)

    previous = log.handlers, log.level, log.propagate, warnings.showwarning
    log.handlers, log.propagate = [_Handler(level), backlog], False
    log.setLevel(min(level, logging.INFO))
    warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
    try:
        with contextlib.redirect_stdout(_Output(sys.stdout)), contextlib.redirect_stderr(_Output(sys.stderr)):  # type: ignore[type-var]
            yield write_to
    finally:
        log.handlers, _, log.propagate, warnings.showwarning = previous
        log.setLevel(previous[1])
        if backlog.file:
            with contextlib.suppress(OSError):  # A full disk has already been reported.
                backlog.file.close()


class ProgressBar:
    """A bar on a terminal, and plain lines anywhere else."""

    def __init__(self, start: int, total: int, enabled: bool) -> None:
        self._total, self._enabled = total, enabled
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=_terminal,
            transient=True,
            refresh_per_second=4,
            disable=not (enabled and _terminal.is_terminal),
        )
        self._task = self._bar.add_task("starting", total=total, completed=start)

    def __enter__(self) -> "ProgressBar":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, step: int) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, completed=step)

    def report(self, step: int, row: Mapping[str, float]) -> None:
        arithmetic = f"{row['flops_per_second'] / 1e9:,.1f} GFLOP/s  " if "flops_per_second" in row else ""
        examples = row["examples_per_second"]
        speed = f"{examples:,.0f}" if examples >= 10 else f"{examples:.2g}"
        text = (
            f"loss {number(row['loss'])}  lr {row['lr']:.2g}  {speed} ex/s  {arithmetic}"
            f"ETA {duration(row['eta_seconds'])}  {row['peak_memory_mb']:,.0f} MB"
        )
        text += f"  {row['skipped_steps']:.0f} skipped" if row["skipped_steps"] else ""
        self._bar.update(self._task, description=text)
        log.info(
            "step %d/%d  %s",
            step,
            self._total,
            text,
            extra={"file_only": not (self._enabled and self._bar.disable)},
        )


def show_table(table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, column in enumerate(table.columns):
        grid.add_column(Text(column), justify="right" if index else "left", no_wrap=True)
    for row in table.rows:
        grid.add_row(*(Text(number(cell)) for cell in row))
    page = io.StringIO()
    rich.console.Console(file=page, width=1000, color_system=None).print(grid)
    text = page.getvalue().rstrip()
    log.info(
        "\n%s\n%s", table.title, text if _terminal.encoding.startswith("utf") else text.replace("─", "-")
    )


def number(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3e}"


def duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
