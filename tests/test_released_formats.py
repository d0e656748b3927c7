"""A run directory that a release wrote opens in every later one. Never regenerate these fixtures."""

import json
import shutil

import pytest

import pipeline
from pipeline import cli
from pipeline.run import rundir
from tests.runs import ROOT, column, configured


@pytest.fixture(params=sorted(path.name for path in (ROOT / "tests" / "fixtures").glob("format_*")))
def released(request, tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / request.param, tmp_path / "copy")


def test_it_scores_as_it_did(released):
    run = released / "run"
    assert cli.run(["--mode=eval", f"--workdir={run}", f"--data={released / 'data'}", "--split=test"]) == 0
    then, now = (json.loads((folder / "results.json").read_text())["test"] for folder in (run, run / "eval"))
    assert {name: now[name] for name in then} == pytest.approx(then)


def test_it_trains_on_from_where_it_was(released):
    run = released / "run"
    config = configured(
        {"data.root": str(released / "data"), "train.steps": 8}, rundir.stored_config(run, None)
    )
    assert pipeline.train(config, run)["step"] == 8
    assert "Resuming from step 6" in (run / "log.txt").read_text()
    assert column(run, "train", "step") == [2, 4, 6, 8]
