"""`--mode=predict`: one JSON file of records in the input's order, and pictures."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pipeline import atomic
from pipeline.core.errors import InputError
from pipeline.core.sharding import evaluating
from pipeline.core.state import TrainState
from pipeline.core.task import Request, Task
from pipeline.run.config.paths import PathLike, local_path
from pipeline.run.feed import loading
from pipeline.run.feed.evaluation import evaluation_batches
from pipeline.run.loop import pictures
from pipeline.run.modes import opening
from pipeline.run.modes.context import Context, run_context
from pipeline.run.processes import exchange
from pipeline.run.store import json_files
from pipeline.run.store.claiming import RUNS
from pipeline.run.store.rundir import RunDir

log = logging.getLogger(__name__)

_FILE = "predictions.json"


def predict(
    config: ConfigDict | None = None,
    workdir: PathLike | None = None,
    data: PathLike | None = None,
    *,
    checkpoint: str | int = "best",
    output: PathLike | None = None,
) -> Path:
    """Writes predictions.json and pictures/ under `output`, and returns the file's path.

    Args:
        config: By default, the run's. To change a key, or for a task of your own, start from `stored_config`.
        workdir: The run directory. Without one, the weights are those of `config.init_from`.
        data: The inputs, which the task's builder gets as `Request.data`.
        checkpoint: "best", "last" or a step.
        output: By default, predictions/ in the run directory.
    """
    config, run = opening.choose_source(config, workdir)
    folder = local_path(output, "--output") if output else (run or RunDir(RUNS)).predictions
    with run_context(config, run) as context:
        request = Request("predict", data=local_path(data, "--data") if data else None)
        state = opening.open_weights(context, run, str(checkpoint), request)
        if state.task.predict_fn is None or "predict" not in state.task.splits:
            raise InputError("To predict, the task needs a predict_fn and a split named 'predict'.")
        loading.prepare(state)
        with evaluating(state) as readable:
            results = _results(context, readable)
            if context.group.is_main:
                _write(results, state.task, folder)
            else:
                for _ in results:
                    pass
    return folder / _FILE


def _write(results: Iterator[tuple[dict[str, Any], Any]], task: Task, folder: Path) -> None:
    opening.say_if_replacing(folder / _FILE, folder / "pictures", folder / "files")
    count, drawn, names = 0, 0, set[str]()
    entries_of, separator = task.entries_fn or (lambda record: [record]), "\n"
    with atomic.replacing(folder / _FILE) as partial, partial.open("w", encoding="utf-8") as file:
        file.write("[")
        for count, (record, picture) in enumerate(results, start=1):
            for entry in entries_of(record):
                file.write(separator + json.dumps(entry, ensure_ascii=False))
                separator = ",\n"
            if task.files_fn:
                _write_files(task.files_fn(record), folder / "files", names)
            if picture is not None:
                label = Path(str(record.get("id", ""))).stem
                pictures.save_picture(picture, folder / "pictures", f"{count - 1:05d}_{label}")
                drawn += 1
        file.write("\n]\n")
    more = " (predict.pictures sets how many)" if 0 < drawn < count else ""
    log.info("Wrote %d predictions to %s, and %d pictures beside it%s.", count, folder / _FILE, drawn, more)
    if names:
        log.info("Wrote %d more files to %s.", len(names), folder / "files")


def _write_files(contents: Mapping[str, str | Callable[[Path], None]], folder: Path, taken: set[str]) -> None:
    """Names come from the data, so none may leave the folder or replace another record's file."""
    folder.mkdir(exist_ok=True)
    for wanted, content in contents.items():
        name = re.sub(r"[/\\:\0]", "_", wanted).lstrip(".") or "_"
        if name.casefold() in taken:
            raise InputError(f"Two predictions would both be written to {folder / name}. Rename one input.")
        taken.add(name.casefold())
        if callable(content):
            content(folder / name)
        else:
            (folder / name).write_text(content, encoding="utf-8", newline="")


def _results(context: Context, state: TrainState) -> Iterator[tuple[dict[str, Any], Any]]:
    """Each example's record, and its picture or None, from all processes in the input's order."""
    config, group, task = context.config, context.group, state.task
    batches = evaluation_batches(state, task.splits["predict"], context.feed, with_examples=True)
    done = 0
    with contextlib.closing(batches):
        for item in batches:
            own = []
            if item:
                records = pictures.predict_records(state, item, context.scorer.ema)
                wanted = config.predict.pictures - done - group.rank * context.feed.eval_batch_size
                for place, (example, record) in enumerate(zip(item.examples, records, strict=True)):
                    picture = task.draw_fn(example, record) if task.draw_fn and place < wanted else None
                    own.append((json_files.finite_json(record), picture))
            for results in exchange.gather(group, own):
                done += len(results)
                yield from results
