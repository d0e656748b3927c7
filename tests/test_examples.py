import json
import runpy

import jax
import pytest
import safetensors.torch
import torch

import pipeline
from pipeline import cli
from pipeline.tasks.sgg.demo import write_scenes
from tests.helpers import assert_close
from tests.runs import ROOT
from tests.tasks.sgg.harness import batch_of, build, tiny_config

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


@pytest.mark.parametrize(
    "changes", [{"data__images": "none"}, {"model__pre_norm": True, "model__object_layers": 2}], ids=str
)
def test_the_scene_graph_head_in_jax_gives_the_same_logits(changes, tmp_path, capsys, record_property):
    root, workdir = tmp_path / "data", tmp_path / "run"
    write_scenes(root, images=10)
    quiet = {"train__steps": 4, "optim__warmup_steps": 0, "log__tensorboard": False, "log__pictures": 0}
    pipeline.train(tiny_config(root, compile="off", **quiet, **changes), workdir)
    task = build(root, **changes)
    pipeline.load_weights(task, workdir)
    batch, model = batch_of(task, "val", [0]), task.model.eval()
    with torch.no_grad():
        expected, appearance = model(batch).predicates, model.appearance and model.appearance(batch)

    example = run_example("sgg_head_in_jax.py")
    params, settings = example["read_run"](workdir)
    scene = pipeline.to_jax([batch["boxes"], batch["labels"], batch["ends"], batch["sizes"][0], appearance])
    logits = jax.jit(lambda params, scene: example["predicate_logits"](params, settings, *scene))(
        params, scene
    )
    record_property("largest_difference", float((pipeline.from_jax(logits) - expected).abs().max()))
    assert_close(pipeline.from_jax(logits), expected, atol=1e-5)
    if appearance is None:
        capsys.readouterr()
        example["main"](workdir)
        triplets = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
        assert [predicate in task.assets["predicates"] for _, predicate, _ in triplets] == [True, True]
