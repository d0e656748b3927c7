"""Runs one trial with the ordinary loop, and tells a trial's failure from the search's."""

import gc
import json
import traceback
from pathlib import Path

import torch
from ml_collections import ConfigDict

from pipeline.core.errors import InputError, RunError
from pipeline.run.loop.allocator import is_out_of_memory
from pipeline.run.loop.divergence import DivergedError
from pipeline.run.loop.loop import OnEvaluation
from pipeline.run.modes import train
from pipeline.run.store.rundir import RunDir
from pipeline.run.tuning.ledger import Outcome


def run_trial(config: ConfigDict, folder: Path, on_evaluation: OnEvaluation, as_given: bool) -> Outcome:
    """Trains, or resumes. Raises only what would stop the other trials too.

    That is a full disk or the like, and any fault of the config `as_given` but divergence and lack of memory.
    """
    cause = ""
    try:
        train.train(config, folder, on_evaluation=on_evaluation, val_only=True)
    except Exception as error:
        expected = isinstance(error, DivergedError) or is_out_of_memory(error)
        if not expected and (as_given or isinstance(error, OSError | RunError)):
            raise
        cause = describe(error)
        (folder / "error.txt").write_text(traceback.format_exc(), encoding="utf-8")
    gc.collect()  # A traceback's cycles hold the state, and the next trial needs that memory.
    torch.cuda.empty_cache()
    return Outcome(_last_logged_step(folder), torch.get_num_threads(), cause)


def describe(error: Exception) -> str:
    """The cause, in one line."""
    text = str(error).strip().partition("\n")[0]
    if is_out_of_memory(error):
        return f"Out of memory. {text}".strip()
    if isinstance(error, DivergedError):
        return f"Diverged. {text}"
    return text if isinstance(error, InputError) else f"{type(error).__name__}: {text}"


def _last_logged_step(folder: Path) -> int:
    path = RunDir(folder).metrics
    rows = path.read_bytes().splitlines() if path.exists() else []
    return json.loads(rows[-1])["step"] if rows else 0
