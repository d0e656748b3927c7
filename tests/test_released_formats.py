"""A run directory that a release wrote opens in every later one. Never regenerate these fixtures."""

import json
import shutil

import pytest

import pipeline
from pipeline import cli, tasks
from tests.runs import ROOT, column, configured

RUNS = sorted((ROOT / "tests" / "fixtures").glob("format_*/*"))


@pytest.fixture(params=RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")
def released(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "copy")


def test_every_task_has_one():
    assert {path.name for path in RUNS} == set(tasks.names())


def test_it_scores_as_it_did(released):
    run = released / "run"
    assert cli.run(["--mode=eval", f"--workdir={run}", f"--data={released / 'data'}", "--split=test"]) == 0
    then, now = (json.loads((folder / "results.json").read_text())["test"] for folder in (run, run / "eval"))
    then = {name: value for name, value in then.items() if value is not None}
    assert any(then.values())
    assert {name: now[name] for name in then} == pytest.approx(then, rel=1e-3, abs=1e-4)


def test_it_trains_on_from_where_it_was(released):
    run = released / "run"
    config = pipeline.stored_config(run)
    steps = config.train.steps
    configured({"data.root": str(released / "data"), "train.steps": steps + 2}, config)
    assert pipeline.train(config, run)["step"] == steps + 2
    assert f"Resuming from step {steps}" in (run / "log.txt").read_text()
    assert column(run, "train", "step") == list(range(2, steps + 3, 2))
