"""Whole runs with sharded weights, on real processes, against one process."""

import dataclasses
import json

import pytest
import safetensors.torch
import torch

import pipeline
from pipeline.run.config import config_files
from pipeline.run.processes import launch
from pipeline.tasks.speech.demo import write_demo
from tests import sharded_jobs, toy
from tests.helpers import assert_close
from tests.runs import configured, last_tensors, rows, run_ranks

SPEECH = {
    "device": "cpu",
    "data.demo_size": 32,
    "data.batch_size": 6,
    "data.eval_batch_size": 3,  # Four clips are scored, so the processes get two, one or no batches.
    "train.steps": 3,
    "train.log_every": 1,
    "optim.eps": 1e-4,
    "optim.ema_decay": 0.5,
    "model.activation_checkpointing": True,
    "log.pictures": 1,
    "log.tensorboard": False,
    "predict.pictures": 0,
    "parallel.shard_weights": True,
}


def test_the_speech_demo_and_a_meta_llama_on_three_processes_match_one(tmp_path):
    config = configured(SPEECH | {"data.cache_dir": str(tmp_path)}, config_files.load_config("speech"))
    sounds, llama = write_demo(config, tmp_path / "sounds"), sharded_jobs.save_llama(tmp_path / "llama")
    run_ranks(tmp_path, 3, sharded_jobs.run_speech, tmp_path, config, sounds)
    together, alone = tmp_path / "together", tmp_path / "alone"
    pipeline.train(config, alone)
    assert_close(last_tensors(together), last_tensors(alone), atol=1e-5, rtol=0)
    # The gradient's norm is about 50, where neighbouring float32 numbers are 4e-6 apart.
    for ours, theirs in zip(rows(together), rows(alone), strict=True):
        assert ours.pop("split") == theirs.pop("split")
        assert ours == pytest.approx(theirs, abs=1e-5, rel=1e-6)
    predicted = (together / "predictions/predictions.json", pipeline.predict(config, alone, sounds))
    assert json.loads(predicted[0].read_text()) == json.loads(predicted[1].read_text())

    expected = sharded_jobs.from_meta(pipeline.DataParallel(), tmp_path / "llama")
    assert_close(expected["read"], llama(torch.arange(5)[None]).logits)
    assert_close(torch.load(tmp_path / "2.pt"), expected, atol=1e-5, rtol=0)


def prune(state, log):
    """Reads a weight on one process only, and changes weights in three ways."""
    if state.settings.parallel.is_main:
        log(norm=state.params["0.weight"].norm(), bias=pipeline.apply_model(state, lambda m: m[4].bias[2]))
    state.params["0.weight"][3:5, 1] = 0
    changed = {"4.weight": state.params["4.weight"] * 0.9, "4.bias": torch.randn(3)}
    return state.replace(params=state.params | changed)


def meta_task(config, request):
    with torch.device("meta"):
        model = toy.build_task(config, request).model
        model.register_parameter("only_loaded", torch.nn.Parameter(torch.ones(5), requires_grad=False))
    return dataclasses.replace(toy.build_task(config, request), model=model, hooks=[pipeline.Hook(prune, 2)])


def every_mode(folder, name):
    config, workdir = toy.get_config(), folder / name
    config.task, config.model.dropout = meta_task, 0.0
    config.update(init_from=str(folder / "start.safetensors"), init_exclude=("[014]",))
    config.optim.update(name="sgd", ema_decay=0.5, schedule="constant")
    config.parallel.update(shard_weights=True, sync_batchnorm=True)
    for steps in (3, 6):
        pipeline.train(configured({"train.steps": steps}, config), workdir)
    pipeline.evaluate(config, workdir, split="test")
    pipeline.export(config, workdir, folder / f"{name}.safetensors")
    launch.leave()


def test_a_meta_model_with_a_hook_starts_resumes_scores_and_exports_as_on_one_process(tmp_path):
    safetensors.torch.save_file({"only_loaded": torch.arange(5.0)}, tmp_path / "start.safetensors")
    run_ranks(tmp_path, 2, every_mode, tmp_path, "two")
    every_mode(tmp_path, "one")
    two, one = tmp_path / "two", tmp_path / "one"
    assert_close(last_tensors(two), last_tensors(one), atol=1e-5, rtol=0)
    assert rows(two) == [pytest.approx(row, abs=1e-5) for row in rows(one)]
    scores = [json.loads((run / "eval/results.json").read_text())["test"] for run in (two, one)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)
    exports = [safetensors.torch.load_file(run.with_suffix(".safetensors")) for run in (two, one)]
    assert_close(*exports, atol=1e-5, rtol=0)
    assert exports[0]["only_loaded"].tolist() == [0, 1, 2, 3, 4]
