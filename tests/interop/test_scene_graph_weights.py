"""init_from and export on a real task, whose weights have axes of classes and of predicates."""

import json
import shutil

import pytest
import safetensors.torch

import pipeline
from pipeline.run.modes import evaluate, export
from tests.helpers import assert_same
from tests.tasks.sgg.harness import build, tiny_config
from tests.tasks.sgg.writers import random_graphs, write_coco, write_images

QUICK = {"compile": "off", "train__steps": 3, "log__tensorboard": False, "log__pictures": 0}


def write_data(root, classes, seed):
    splits = {"train": random_graphs(8, seed), "test": random_graphs(3, seed + 1, first_id=100)}
    write_coco(root, splits, classes)
    for name, graphs in splits.items():
        write_images(root / name, graphs)
    return root


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A folder with the data, the run and its export."""
    folder = tmp_path_factory.mktemp("source")
    root = write_data(folder / "data", ["cup", "table", "chair"], seed=0)
    config = tiny_config(root, data__cache_dir=str(folder / "cache"), optim__warmup_steps=0, **QUICK)
    pipeline.train(config, folder / "run")
    export.export(config, folder / "run", folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("start", ["run", "model.safetensors"])
def test_new_classes_keep_the_rows_of_the_old_and_get_their_own_statistics(source, start, tmp_path):
    root = write_data(tmp_path / "data", ["table", "lamp", "cup", "vase"], seed=5)
    config = tiny_config(root, init_from=str(source / start), optim__lr=0.0, **QUICK)
    pipeline.train(config, tmp_path / "run")
    export.export(config, tmp_path / "run", tmp_path / "new.safetensors")

    old, new = map(safetensors.torch.load_file, (source / "model.safetensors", tmp_path / "new.safetensors"))
    before, after = (json.loads((f / "run/assets.json").read_text())["classes"] for f in (source, tmp_path))
    counted = build(root).model.state_dict()
    for name, weight in new.items():
        if name.startswith(("statistics", "frequency_bias")):
            assert_same(weight, counted[name])
        elif "label_embedding" in name:
            for label in ("cup", "table"):
                assert_same(weight[after.index(label)], old[name][before.index(label)])
            assert not (weight[after.index("lamp")] == old[name]).any()
        else:
            assert_same(weight, old[name])
    assert "2 new (lamp, vase), 1 dropped (chair)" in (tmp_path / "run/log.txt").read_text()


def test_an_export_scores_as_its_run_did_without_the_training_data(source, tmp_path):
    shutil.copytree(source / "data/test", tmp_path / "data/test")
    config = tiny_config(tmp_path / "data", init_from=str(source / "model.safetensors"))
    results = evaluate.evaluate(config, None, split="test", output=tmp_path / "scores")
    assert results["test"] == json.loads((source / "run/results.json").read_text())["test"]
    build(source / "data").model.load_state_dict(safetensors.torch.load_file(config.init_from), strict=True)
