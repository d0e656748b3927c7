"""Sharded weights and the overlapped sum of gradients, on real processes, against one process."""

import functools

import pytest
import torch

import pipeline
from tests import sharded_jobs
from tests.helpers import assert_close, assert_same
from tests.runs import run_ranks

ALONE = pipeline.DataParallel()
ON_THREE = ["plain", "all-gather and reduce-scatter", "checkpointed", "overlapped"]
ON_REQUEST = ["inductor", *(name for name in sharded_jobs.CASES if name.endswith(", traced"))]


@functools.cache
def alone(name):
    return sharded_jobs.train(sharded_jobs.CASES[name], ALONE)


@pytest.mark.parametrize(
    ("size", "names"),
    [
        (2, [name for name in sharded_jobs.CASES if name not in ON_REQUEST + ON_THREE[1:]]),
        (3, ON_THREE),
        pytest.param(2, ON_REQUEST, marks=pytest.mark.slow),
    ],
    ids=["two", "three", "compiled"],
)
def test_a_tied_language_model_trains_and_generates_as_on_one_process(tmp_path, size, names):
    run_ranks(tmp_path, size, sharded_jobs.run_all, tmp_path, names)
    by_rank = [torch.load(tmp_path / f"{rank}.pt") for rank in range(size)]
    for name in names:
        assert_close(by_rank[0][name], alone(name), atol=1e-5, rtol=0)
        assert_same(by_rank[-1][name], by_rank[0][name])
        assert alone(name)["counters.skipped"] == sharded_jobs.CASES[name].poisoned
    found = {key: value for own in by_rank for key, value in own["evaluation"].items()}
    expected = sharded_jobs.evaluate_unevenly(ALONE)
    assert_close({key: found[key] for key in expected}, expected, atol=1e-5, rtol=0)
