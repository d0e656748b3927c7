"""Composed steps and other libraries' optimizers compute on two processes what they compute on one."""

import pytest
import torch

import pipeline
from pipeline import optim
from pipeline.core.batches import even_bounds, take_rows
from pipeline.core.state_tree import named_tensors
from tests.core.test_composing import BATCHES, gan, gan_step, generator_loss, sam_grads
from tests.helpers import assert_close, classify, mlp
from tests.runs import run_ranks


def taught(model, batch, *, state):
    teacher = pipeline.apply_model(state, lambda averaged: averaged(batch["x"]), ema=True)
    return classify(model, batch) + (model(batch["x"]) - teacher).square().mean()


def results(rank, size):
    halves = {
        "critic": optim.adam(0.01, eps=1e-4, clip_norm=0.1),
        "*": optim.from_torch(torch.optim.NAdam, eps=1e-4, clip_norm=0.1),
    }
    cases = {
        "gan": (pipeline.Task(gan(), generator_loss), optim.partition(halves), gan_step, True, {}),
        "sam": (
            pipeline.Task(mlp(), classify),
            optim.from_torch(torch.optim.Adafactor),
            pipeline.make_step(sam_grads),
            False,
            {},
        ),
        "teacher": (
            pipeline.Task(mlp(), taught),
            optim.adamw(0.01, eps=1e-4),
            pipeline.train_step,
            True,
            {"0": 2},
        ),
    }
    found = {}
    for name, (task, optimizer, step_fn, shard, late) in cases.items():
        group = pipeline.DataParallel(rank, size, sync_batchnorm=True, shard_optimizer=shard)
        state = pipeline.init_state(task, optimizer, ema_decay=0.5, parallel=group, unfreeze_at=late)
        step = pipeline.jit(
            pipeline.one_step(step_fn), donate=True, compile=size > 1 and name == "gan", backend="fx"
        )
        for batch in BATCHES:
            state, _ = step(state, take_rows(batch, *even_bounds(12, size)[rank]))
            state = pipeline.shard_state(pipeline.gather_state(state)) if shard else state
        assert step.fallback is None, step.fallback
        found[name] = named_tensors(pipeline.gather_state(state))
    return found


def on_each_process(folder):
    group, _ = pipeline.init_distributed("cpu")
    torch.save(results(group.rank, group.size), folder / f"{group.rank}.pt")
    with pytest.raises(pipeline.InputError, match="Muon is not known to treat each element"):
        pipeline.init_state(
            pipeline.Task(mlp(), classify),
            optim.muon(0.1),
            parallel=pipeline.DataParallel.current(shard_optimizer=True),
        )
    torch.distributed.destroy_process_group()


def test_two_processes_match_one(tmp_path):
    run_ranks(tmp_path, 2, on_each_process, tmp_path)
    expected = results(0, 1)
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, atol=1e-5)
