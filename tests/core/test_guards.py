import pytest
import torch

import pipeline
from pipeline import optim, schedules
from pipeline.core.batches import to_device
from tests.helpers import assert_same, classify, make_batch, mlp, run_steps

FAULTS = {
    "NaN input": ("nonfinite", lambda batch: {**batch, "x": batch["x"] * torch.nan}),
    "infinite loss": ("nonfinite", lambda batch: {**batch, "offset": torch.tensor(torch.inf)}),
    "NaN gradient only": ("nonfinite", lambda batch: {**batch, "root": torch.tensor(0.0)}),
    "large loss": ("too_large", lambda batch: {**batch, "offset": torch.tensor(100.0)}),
    "empty targets": ("empty", lambda batch: {**batch, "empty": torch.arange(12) < 7}),
}


def healthy(seed=0):
    extras = {"offset": torch.tensor(0.0), "root": torch.tensor(1.0), "empty": torch.arange(12) < 6}
    return {**make_batch(seed), **extras}


def guarded_state(optimizer=None, device="cpu", **guards):
    def loss_fn(model, batch):
        return classify(model, batch) + batch["offset"] + (0 * model[0].bias.sum() + batch["root"]).sqrt()

    task = pipeline.Task(mlp(batchnorm=True), loss_fn, empty_fn=lambda batch: batch["empty"])
    guards = pipeline.Guards(**{"max_loss": 50.0, "max_empty_share": 0.5, **guards})
    return pipeline.init_state(
        task, optimizer or optim.adamw(0.1), ema_decay=0.9, guards=guards, device=device
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "optimizer", [optim.adamw(0.1, clip_norm=1.0), optim.sgd(0.1, 0.9, 0.1)], ids=["adamw", "sgd"]
)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_step_changes_nothing_but_the_counters(fault, optimizer, device):
    reason, spoil = FAULTS[fault]
    good, bad = to_device([healthy(), spoil(healthy(1))], torch.device(device))
    before, _ = run_steps(guarded_state(optimizer, device), [good, good])
    after, metrics = run_steps(before, [bad, bad])
    for part in ("params", "opt_state", "ema", "buffers"):
        assert_same(getattr(after, part), getattr(before, part))
    assert (after.step, after.opt_state["count"], metrics["skipped"]) == (4, 2, 1)
    assert after.counters["skipped"] == after.counters[reason] == 2
    assert after.counters["streak"] == (0 if reason == "empty" else 2)
    recovered, _ = pipeline.train_step(after, good)
    assert (recovered.counters["streak"], recovered.opt_state["count"]) == (0, 3)


def test_the_loss_threshold_starts_at_its_step():
    large = FAULTS["large loss"][1](healthy())
    state, _ = run_steps(guarded_state(max_loss_after=2), [large] * 5)
    assert (state.opt_state["count"], state.counters["too_large"]) == (2, 3)


def test_a_skipped_step_does_not_advance_the_schedule():
    state = guarded_state(optim.sgd(schedules.step_decay(0.1, every=1, gamma=0.5)))
    _, metrics = run_steps(state, [healthy(), FAULTS["empty targets"][1](healthy()), healthy()])
    assert float(metrics["lr"]) == pytest.approx(0.05)


def test_the_guard_can_be_switched_off():
    state, _ = pipeline.train_step(guarded_state(nonfinite=False), FAULTS["NaN input"][1](healthy()))
    assert state.params["0.weight"].isnan().all()
