"""`--mode=predict`: one JSON file of records in the input's order, and pictures."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pipeline.core.errors import InputError
from pipeline.core.state import TrainState
from pipeline.core.task import Request
from pipeline.run.feed import loading
from pipeline.run.loop import pictures, scoring
from pipeline.run.modes import opening
from pipeline.run.modes.context import Context, entered
from pipeline.run.store import rundir

log = logging.getLogger(__name__)


def predict(
    config: ConfigDict, workdir: Path, data: Path, *, checkpoint: str = "best", output: Path | None = None
) -> Path:
    """Writes predictions.json and pictures/ under `output`, and returns the file's path."""
    output = output or workdir / "predictions"
    path = output / "predictions.json"
    with entered(config) as context:
        state = opening.open_state(context, workdir, checkpoint, Request("predict", data=data))
        if state.task.predict_fn is None or "predict" not in state.task.splits:
            raise InputError("To predict, the task needs a predict_fn and a split named 'predict'.")
        loading.prepare(state)
        results = _results(context, state)
        if not context.team.leads:
            for _ in results:
                pass
            return path
        output.mkdir(parents=True, exist_ok=True)
        partial, count, drawn = output / ".predictions.json.partial", 0, 0
        names: set[str] = set()
        entries_of, separator = state.task.entries_fn or (lambda record: [record]), "\n"
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.write("[")
                for count, (record, picture) in enumerate(results, start=1):
                    for entry in entries_of(record):
                        file.write(separator + json.dumps(entry, ensure_ascii=False))
                        separator = ",\n"
                    if state.task.files_fn:
                        _write_files(state.task.files_fn(record), output / "files", names)
                    if picture is not None:
                        label = Path(str(record.get("id", ""))).stem
                        pictures.save_picture(picture, output / "pictures", f"{count - 1:05d}_{label}")
                        drawn += 1
                file.write("\n]\n")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        more = " (predict.pictures sets how many)" if 0 < drawn < count else ""
        log.info("Wrote %d predictions to %s, and %d pictures beside it%s.", count, path, drawn, more)
        if names:
            log.info("Wrote %d more files to %s.", len(names), output / "files")
    return path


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
    config, team, task = context.config, context.team, state.task
    batches = loading.evaluation_batches(state, task.splits["predict"], config, team, with_examples=True)
    done = 0
    with contextlib.closing(batches):
        for item in batches:
            own = []
            if item:
                records = pictures.predict_records(state, *item, ema=scoring.uses_ema(config))
                wanted = config.predict.pictures - done - team.rank * loading.evaluation_batch_size(config)
                for place, (example, record) in enumerate(zip(item[0], records, strict=True)):
                    picture = task.draw_fn(example, record) if task.draw_fn and place < wanted else None
                    own.append((rundir.finite_json(record), picture))
            for results in team.gather(own):
                done += len(results)
                yield from results
