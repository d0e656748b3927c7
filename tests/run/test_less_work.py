"""The loop's short cuts give what the long way gives."""

import dataclasses
import json

import pytest
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

import pipeline
from pipeline.run.feed import tensor_splits
from tests.helpers import assert_same
from tests.runs import last_tensors, rows, train, with_task

IMAGES = torch.randn(9, 3, 2, 2).contiguous(memory_format=torch.channels_last)
PAIRS = TensorDataset(IMAGES, torch.arange(9))


@pytest.mark.parametrize(
    "split", [IMAGES, PAIRS, Subset(Subset(PAIRS, [8, 1, 5, 2]), torch.tensor([3, 0, 2]))]
)
def test_a_gathered_batch_is_the_collated_one(split):
    gathered, collated = (
        tensor_splits.gather_fn(split)([2, 0, 2]),
        default_collate([split[i] for i in (2, 0, 2)]),
    )
    assert type(gathered) is type(collated)
    torch.testing.assert_close(gathered, collated, atol=0, rtol=0, check_stride=True)


class Unchanged(TensorDataset):
    """A subclass may draw or transform, so it is read an example at a time."""


def test_a_run_on_tensors_equals_one_that_reads_each_example(tmp_path):
    x = torch.randn(50, 4)
    for kind in (TensorDataset, Unchanged):
        config = with_task()
        config.task = lambda config, request, kind=kind: pipeline.Task(
            torch.nn.Linear(4, 1),
            lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
            splits={"train": kind(x, x[:, :1])},
        )
        train(tmp_path / kind.__name__, {"train.accum_steps": 3}, config)
    assert tensor_splits.gather_fn(Unchanged(x)) is None
    assert rows(tmp_path / "TensorDataset") == rows(tmp_path / "Unchanged")
    assert_same(last_tensors(tmp_path / "TensorDataset"), last_tensors(tmp_path / "Unchanged"))


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_best_step_is_scored_once_and_its_results_are_those_of_eval(tmp_path, mode):
    calls = []
    config = with_task(
        eval_fn=lambda task: lambda model, batch: calls.append(0) or task.eval_fn(model, batch)
    )
    settings = {"train.eval_every": 4, "train.eval_every_epochs": 0.0, "data.eval_batch_size": 32}
    results = train(tmp_path, settings | {"monitor.mode": mode}, config)
    assert len(calls) == 1 + 3 + 1  # The trial before training, three validations, and the test split.
    assert results["step"] == (12 if mode == "min" else 4)
    again = pipeline.evaluate(pipeline.stored_config(tmp_path, config), tmp_path)
    assert results["val"] == again["val"]


@pytest.mark.parametrize(("minutes", "expected"), [(0.0, [4, 8, 12]), (60.0, [4, 12])])
def test_pictures_are_drawn_at_the_first_and_the_last_evaluation(tmp_path, minutes, expected):
    @dataclasses.dataclass
    class Writer:
        steps: list

        def scalars(self, *_): ...

        def media(self, step, *_):
            self.steps.append(step)

    writer = Writer([])
    settings = {"train.eval_every": 4, "train.eval_every_epochs": 0.0, "log.pictures": 1}
    train(
        tmp_path,
        settings | {"log.pictures_every_minutes": minutes},
        with_task(writers=lambda _: [lambda _: writer]),
    )
    assert writer.steps == expected


def test_flops_a_second_are_the_models_arithmetic_at_the_logged_rate_also_after_a_resume(tmp_path):
    train(tmp_path, {"train.steps": 4})
    train(tmp_path, {"train.steps": 6})
    logged = [row for row in map(json.loads, (tmp_path / "metrics.jsonl").open()) if row["split"] == "train"]
    per_example = 2 * (2 * 4 * 8 + 3 * 8 * 3)  # The first layer's input needs no gradient.
    assert [row["flops_per_second"] / row["examples_per_second"] for row in logged] == pytest.approx(
        [per_example] * 3
    )
