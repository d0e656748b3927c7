"""Starts searches of `searched.py`, and reads what they leave."""

import csv
import json
import shlex
from pathlib import Path

import pipeline
from pipeline import cli
from tests import runs
from tests.run.tuning import searched

CONFIG = f"--config={Path(searched.__file__)}"


def configured(space=None, settings=None):
    spaces = {"tune.spaces.optimizer": space} if space is not None else {}
    return runs.configured({**spaces, **(settings or {})}, searched.get_config())


def tune(workdir, space=None, settings=None):
    return pipeline.tune(configured(space, settings), workdir, flags=[CONFIG])


def arguments(workdir, settings=None):
    return ["--mode=tune", CONFIG, f"--workdir={workdir}", *runs.flags(settings or {})]


def table(workdir):
    with (workdir / "trials.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def folder(workdir, number):
    return workdir / "trials" / f"{int(number):03d}"


def read(path):
    return json.loads(path.read_text())


def run_printed(command, workdir):
    """Runs the flags of a command from best.json, and returns results.json."""
    assert (
        cli.run([*(word for word in shlex.split(command) if word.startswith("--")), f"--workdir={workdir}"])
        == 0
    )
    return read(workdir / "results.json")


def gate(tmp_path, workdir, number):
    """A file that holds a trial after its first epoch, and the variables that tell the task of it."""
    path = tmp_path / "gate"
    path.touch()
    return path, {"GATE": str(path), "GATE_AFTER": str(folder(workdir, number) / "trial.json")}


def has_saved(workdir, number):
    return (folder(workdir, number) / "checkpoints" / str(searched.EPOCH_STEPS)).exists()


def stamps(workdir, number):
    return {path: path.stat().st_mtime_ns for path in folder(workdir, number).rglob("*")}
