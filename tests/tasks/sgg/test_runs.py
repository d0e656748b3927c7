"""The task through the command line."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from pipeline import cli
from tests.runs import ROOT


def run(*arguments):
    assert cli.run(list(map(str, arguments))) == 0


def results(folder):
    return json.loads((folder / "results.json").read_text())


def test_a_run_learns_and_then_scores_and_predicts_without_its_training_data(tmp_path):
    workdir, cache = tmp_path / "run", tmp_path / "cache"
    flags = ["--config.data.demo_size=64", "--config.model.image_size=64", "--config.model.frequency_bias"]
    run(
        "--config=sgg",
        f"--workdir={workdir}",
        f"--config.data.cache_dir={cache}",
        "--config.train.epochs=14",
        *flags,
    )
    trained = results(workdir)["test"]
    assert trained["R@20"] > 0.45  # The frequency baseline reaches about half of that.
    assert list(workdir.glob("pictures/*.png"))

    [root] = cache.glob("demo/*")
    data = shutil.copytree(root / "test", tmp_path / "other data")
    detections = f"--config.data.detections={shutil.copy(root / 'detections.json', tmp_path)}"
    shutil.rmtree(cache)
    opened = f"--workdir={workdir}", f"--data={data}", f"--output={tmp_path / 'out'}"
    run("--mode=eval", "--split=all", *opened)
    assert results(tmp_path / "out")["all"] == pytest.approx(trained)
    run("--mode=eval", "--split=all", "--config.model.protocol=sgdet", detections, *opened)
    detected = results(tmp_path / "out")["all"]
    assert detected["box_AP50"] > 0.8
    assert 0.3 < detected["R@100"] < 1

    (data / "_annotations.coco.json").unlink()
    run("--mode=predict", detections, *opened)
    records = json.loads((tmp_path / "out/predictions.json").read_text())
    assert [record["file_name"] for record in records] == sorted(path.name for path in data.iterdir())
    assert all(record["triplets"] for record in records)
    assert len(list(tmp_path.glob("out/pictures/*"))) == len(records)


def test_check_names_a_damaged_image(demo_root, tmp_path, capsys):
    root = shutil.copytree(demo_root, tmp_path / "data")
    arguments = ["--config=sgg", "--mode=check", f"--config.data.root={root}", f"--output={tmp_path / 'out'}"]
    run(*arguments)
    (root / "train/00003.png").write_bytes((root / "train/00003.png").read_bytes()[:200])
    assert cli.run(arguments) != 0
    assert "00003.png cannot be read" in "".join(capsys.readouterr())


@pytest.mark.slow
def test_small_beats_the_geometry_baseline_on_vrd(shared, tmp_path):
    run("--config=sgg:small", f"--config.data.root={shared / 'data/sgg/vrd'}", f"--workdir={tmp_path}")
    metrics = results(tmp_path)["test"]
    assert metrics["R@50"] >= 0.57
    assert metrics["mR@50"] >= 0.13


@pytest.mark.slow
def test_small_carries_over_to_unseen_groups_of_scenes(shared):
    options = [f"--data={shared / 'data/sgg/robot'}", "--images=auto"]
    command = [sys.executable, "-m", "benchmarks.sgg_groups", *options]
    table = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    recall, mean_recall = map(float, re.findall(r"([\d.]+) / ([\d.]+)", table)[-1])
    # The head alone, without images, scores 0.546 and 0.203.
    assert recall >= 0.566
    assert mean_recall >= 0.223
