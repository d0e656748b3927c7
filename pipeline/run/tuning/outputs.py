"""What a search leaves: trials.csv, TensorBoard's hparams, best.json and the leaderboard."""

import csv
import logging
import shlex
import shutil
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from pipeline import atomic
from pipeline.core.task import Table
from pipeline.run.logs import console
from pipeline.run.store import json_files, records
from pipeline.run.store.rundir import RunDir
from pipeline.run.tuning import overrides
from pipeline.run.tuning.ledger import FAILED, PRUNED, RUNNING, Ledger, Trial

log = logging.getLogger(__name__)

_LEADERS = 10


def announce(ledger: Ledger, trial: Trial) -> None:
    """Brings the files up to date with a trial that has ended, and says how it did."""
    write_csv(ledger)
    write_hparams(ledger, trial)
    settings = " ".join(f"{key}={overrides.as_text(value)}" for key, value in trial.params.items())
    score = f"{ledger.config.monitor.metric} {console.number(ledger.value(trial))}"
    if trial.state == FAILED:
        score = "no score"
    elif trial is ledger.ranking()[0]:
        score += " (the best so far)"
    cause = f"\n  {trial.error}" if trial.error else ""
    log.info(
        "Trial %d %s at step %d, %s: %s%s", trial.number, trial.state, trial.steps, score, settings, cause
    )


def write_csv(ledger: Ledger) -> None:
    path, keys = ledger.workdir / "trials.csv", ledger.space.keys
    with atomic.replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["trial", "state", "steps", "value", *map(_cell, keys)])
        for trial in ledger.trials:
            cells = [_cell(trial.params[key]) if key in trial.params else "" for key in keys]
            table.writerow([trial.number, trial.state, trial.steps, ledger.value(trial), *cells])


def _cell(value: Any) -> str:
    """A spreadsheet would run text that begins like a formula."""
    text = overrides.as_text(value)
    is_formula = isinstance(value, str) and (text.lstrip()[:1] in tuple("=+-@") or text[:1] in ("\t", "\r"))
    return f"'{text}" if is_formula else text


def write_hparams(ledger: Ledger, trial: Trial) -> None:
    """One TensorBoard run for the trial, with the searched keys alone as its columns."""
    if not ledger.config.log.tensorboard or trial.state == RUNNING:
        return
    from torch.utils.tensorboard import SummaryWriter
    from torch.utils.tensorboard.summary import hparams

    folder, metric = ledger.workdir / "tensorboard" / ledger.folder(trial).name, ledger.config.monitor.metric
    shutil.rmtree(folder, ignore_errors=True)
    columns = {
        key: value if isinstance(value, str | int | float) else overrides.as_text(value)
        for key, value in {**trial.params, "state": trial.state}.items()
    }
    with SummaryWriter(str(folder)) as events:
        # Without the first message, TensorBoard gathers the columns of all trials, conditional ones too.
        for message in hparams(columns, {})[1:]:
            events._get_file_writer().add_summary(message)
        for step, value in trial.evaluations:
            if value is not None:
                events.add_scalar(f"val/{metric}", value, step)
        if (best := ledger.value(trial)) is not None:
            events.add_scalar(f"best/{metric}", best, trial.steps)


def write_best(ledger: Ledger, command: str) -> dict[str, Any]:
    """Writes best.json and returns its content. `command` trains the config as given."""
    winner = ledger.ranking()[0]
    value, changes = ledger.value(winner), ledger.space.changes(winner.params)
    best = {
        "trial": winner.number,
        "metric": ledger.config.monitor.metric,
        "mode": ledger.config.monitor.mode,
        "value": value,
        "step": next(step for step, reached in winner.evaluations if reached == value),
        "first_value": ledger.value(ledger.trials[0]),
        "params": winner.params,
        "workdir": str(ledger.folder(winner)),
        "commands": {
            "reproduce": _reproducing_command(ledger, winner, command),
            "train": _with_flags(command, changes),
        },
    }
    best = json_files.finite_json(best)
    json_files.write_json(ledger.workdir / "best.json", best)
    return best


def _reproducing_command(ledger: Ledger, trial: Trial, command: str) -> str:
    values = overrides.budget(ledger.config)
    if trial.state == PRUNED:  # It stops early, on the schedule and in the mode of a whole trial.
        record = records.read_record(RunDir(ledger.folder(trial)))
        values |= {"train.steps": trial.pruned_at, "optim.horizon": record["horizon"]}
        values |= {"compile": "on"} if record["compile_auto"] else {}
    threads = "" if trial.threads == torch.get_num_threads() else f"env OMP_NUM_THREADS={trial.threads} "
    return threads + _with_flags(command, ledger.space.changes({**trial.params, **values}))


def _with_flags(command: str, values: Mapping[str, Any]) -> str:
    flags = [shlex.quote(f"--config.{key}={overrides.as_text(value)}") for key, value in values.items()]
    return " ".join([command, *flags])


def show(ledger: Ledger, best: Mapping[str, Any]) -> None:
    ranking, keys, metric = ledger.ranking(), ledger.space.keys, best["metric"]
    rows = [
        [
            f"{trial.number}{'' if trial.number else ' (as given)'}",
            *(trial.state, str(trial.steps), console.number(ledger.value(trial))),
            *(overrides.as_text(trial.params[key]) if key in trial.params else "-" for key in keys),
        ]
        for place, trial in enumerate(ranking)
        if place < _LEADERS or trial.number == 0
    ]
    console.show_table(Table("Leaderboard", ["trial", "state", "steps", metric, *keys], rows))
    states = Counter(trial.state for trial in ledger.trials)
    # A failed trial is charged the epoch that it did not finish.
    whole = ledger.config.tune.epochs
    spent = sum(min(len(trial.evaluations) + (trial.state == FAILED), whole) for trial in ledger.trials)
    log.info(
        "\n%s: %d steps, and %d of the %d epochs that running every trial out would take (%.0f%%).",
        ", ".join(f"{count} {state}" for state, count in sorted(states.items())),
        sum(trial.steps for trial in ledger.trials),
        *(spent, whole * len(ledger.trials), 100 * spent / (whole * len(ledger.trials))),
    )
    if len(ranking) > 2 and len({trial.evaluations[0][1] for trial in ranking}) == 1:
        log.warning(
            "All trials scored the same in their first epoch. Does this model read %s?", ", ".join(keys)
        )
    log.info(
        "Trial %d is the best, with %s %s; the config as given %s. All results are in %s",
        *(best["trial"], metric, console.number(best["value"])),
        "failed" if best["first_value"] is None else f"has {console.number(best['first_value'])}",
        ledger.workdir,
    )
    log.info("\nTo reproduce it:\n  %s", best["commands"]["reproduce"])
    log.info("To train it at full length:\n  %s", best["commands"]["train"])
