import json
import runpy

import safetensors.torch

import pipeline
from pipeline import cli
from tests.helpers import assert_close
from tests.runs import ROOT

EXAMPLES = ROOT / "docs" / "examples"


def run_example(name):
    return runpy.run_path(str(EXAMPLES / name))


def test_an_own_model_learns_in_under_forty_lines():
    assert run_example("own_model.py")["accuracy"] > 0.95
    assert len((EXAMPLES / "own_model.py").read_text().splitlines()) < 40


def test_an_own_task_trains_scores_and_exports_from_outside_the_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = ["--mode=new", "--output=mine.py"]
    assert [cli.run(start), cli.run(start)] == [0, 2]  # The second would overwrite the user's file.
    commands = [line.split()[1:] for line in runpy.run_path("mine.py")["__doc__"].splitlines()[2:]]
    assert [cli.run(arguments) for arguments in commands] == [0, 0, 0]
    assert json.loads((tmp_path / "runs/rings/eval/results.json").read_text())["test"]["accuracy"] > 0.95
    assert safetensors.torch.load_file("rings.safetensors")["0.weight"].shape == (64, 2)


def test_vmap_gives_each_examples_gradient_and_each_members_own_run():
    example = run_example("vmap.py")
    third = {name: tensor[2:3] for name, tensor in example["batch"].items()}
    expected, _ = pipeline.compute_grads(example["state"], third)
    assert_close({name: grads[2] for name, grads in example["per_example"].items()}, expected)
    member = example["members"][1]
    for batch in example["batches"]:
        member, _ = pipeline.train_step(member, batch)
    assert_close({name: stack[1] for name, stack in example["ensemble"].params.items()}, member.params, 1e-3)
    assert example["accuracy"] > 0.9


def test_the_flax_round_trip_matches_a_run_that_stayed():
    example = run_example("flax_round_trip.py")
    assert_close(example["state"], example["stayed"], atol=1e-5)
