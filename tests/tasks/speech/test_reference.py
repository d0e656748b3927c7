"""The learning rates of SALMONN's own scheduler, reached through config keys."""

import json

import pytest
import torch

from pipeline.configs.speech import get_config
from pipeline.run.loop import solver
from pipeline.run.loop.durations import Calendar
from tests.tasks.speech.harness import build

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def cases(shared):
    return json.loads((shared / "expected" / "speech.json").read_text())["lr_schedule"]


def rates(config, task, steps):
    calendar = Calendar.of(config, task)
    optimizer = solver.build_optimizer(config, calendar.total_steps(config), calendar)
    return [float(optimizer.lr * optimizer.schedule(torch.tensor(step))) for step in steps]


def test_the_schedule(cases, demo_root):
    task = build(demo_root)
    assert cases
    for case in cases:
        given, config = case["settings"], get_config("full")
        peak, start = given["init_lr"], given["warmup_start_lr"]
        config.train.update(epochs=float(given["max_epoch"]), epoch_steps=given["iters_per_epoch"])
        config.optim.update(lr=peak, warmup_steps=given["warmup_steps"], floor=given["min_lr"] / peak)
        config.optim.warmup_start = start / peak if start >= 0 else 1.0
        # The reference restarts a warm-up that is longer than an epoch; ours goes on.
        expected = case.get("lr_with_global_warmup", case["lr"])
        assert rates(config, task, case["steps"]) == pytest.approx(expected, rel=1e-9, abs=0), case["name"]


def test_full_has_the_released_schedule(cases, demo_root):
    if not (released := [case for case in cases if case["name"] == "released_config"]):
        pytest.skip("the file has no released_config")
    found = rates(get_config("full"), build(demo_root), released[0]["steps"])
    assert found == pytest.approx(released[0]["lr"], rel=1e-9, abs=0)
