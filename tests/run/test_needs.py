import re
import shutil

import optax
import pytest
import torch
from torch import nn

import pipeline
from pipeline import Request
from pipeline.run.config import building, config_files
from pipeline.run.feed import loading
from pipeline.run.modes.check import check
from pipeline.run.modes.needs import needs
from tests.runs import configured, with_task

WIDTH, LAYERS, ROWS = 1000, 10, 10_000


def needs_of(config):
    config = building.resolve(config)
    table, warnings = needs(config, building.build_task(config, Request("check")))
    return dict(table.rows), warnings


def gigabytes(text):
    number, unit = re.match(r"([\d.,]+) (\w)B", text).groups()
    return float(number.replace(",", "")) / (1000 if unit == "M" else 1)


def wide_config(loss_fn, **settings):
    """Each of the layers keeps one [ROWS, WIDTH] output for the backward pass."""
    layers = (layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH, bias=False), nn.ReLU()))
    model = nn.Sequential(*layers)
    config = with_task(model=lambda _: model, loss_fn=lambda _: loss_fn, count_fn=lambda _: None)
    return configured(settings, config)


def wide_loss(model, batch):
    return model(batch["x"][:1, :1].expand(ROWS, WIDTH)).sum()


@pytest.mark.parametrize(
    ("settings", "copies", "size"), [({}, 3, 4), ({"precision": "bf16", "optim.ema_decay": 0.9}, 4, 2)]
)
def test_memory_is_that_of_the_arithmetic(settings, copies, size):
    rows, _ = needs_of(wide_config(wide_loss, **settings))
    weights, output = LAYERS * WIDTH**2 * 4 / 1e9, ROWS * WIDTH * size / 1e9
    assert rows["parameters"] == "10,000,000 trained, 0 frozen"
    assert gigabytes(rows["weights and optimizer"]) == pytest.approx(copies * weights, abs=0.005)
    step = gigabytes(rows["batch, activations and gradients"])
    assert LAYERS * output < step < (LAYERS + 3) * output + weights
    assert gigabytes(rows["device memory"]) == pytest.approx(copies * weights + step, abs=0.011)


def test_attention_stores_no_scores_also_when_it_is_recomputed():
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x, None, 0.1)

    def loss_fn(model, batch):
        x = model(batch["x"][:1, :1].expand(1, WIDTH))[:, :8].repeat(1, 1, ROWS, 1)
        return torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False).sum()

    rows, _ = needs_of(wide_config(loss_fn))
    assert gigabytes(rows["batch, activations and gradients"]) < ROWS**2 * 4 / 1e9 / 2


def test_a_step_that_needs_values_is_said_to_be_unknown():
    rows, _ = needs_of(
        wide_config(lambda model, batch: (loss := wide_loss(model, batch)) if batch["x"].sum() else -loss)
    )
    assert "device memory" not in rows
    assert rows["step"].startswith("unknown")


def test_graphs_are_counted_by_the_batches_shapes():
    def bucket(examples):
        return torch.utils.data.default_collate(examples) | {"pad": torch.zeros(examples[0]["index"] % 3)}

    config = configured({"train.steps": 32}, with_task(bucket_fn=lambda _: bucket))
    assert needs_of(config)[0]["graphs to compile"] == "3 in the first 32 steps"
    assert needs_of(configured({"compile": "off"}, config))[0]["graphs to compile"] == "none"


def test_a_cache_beyond_its_budget_or_the_disk_is_warned_of(tmp_path, capsys):
    needed = 4 * shutil.disk_usage(tmp_path).total
    config = with_task(cache_fn=lambda _: lambda model: needed)
    check(configured({"data.cache_gb": needed / 2e9}, config), tmp_path)
    output = "".join(capsys.readouterr())
    assert "holds 50% of the features" in output
    assert "can fill the disk" in output
    assert needs_of(with_task(cache_fn=lambda _: lambda model: 1000))[1] == []


@pytest.mark.parametrize("name", ["sgg", "speech", "planning"])
def test_a_tasks_cache_takes_what_it_foretells(name, tmp_path):
    config = configured({"data.demo_size": 4, "data.batch_size": 2}, config_files.load_config(name))
    config.data.cache_dir = str(tmp_path)
    if name == "planning":
        config.data.demo_seconds = 7.0
    task = building.build_task(config, Request())
    state = pipeline.init_state(task, pipeline.optim.sgd(0.1), batch_size=1)
    loading.prepare(state)
    for split in task.splits.values():
        for index in range(len(split)):
            loading.encode(state, task.collate_fn([loading.read_example(split, index)]))
    stored = sum(
        path.stat().st_size for path in tmp_path.glob("features/*/*/*") if "videos" not in path.parts[-3]
    )
    assert task.cache_fn(task.model) == pytest.approx(stored, rel=0.05)


@pytest.mark.parametrize(
    "config",
    [
        configured({"optim.name": "adafactor"}),
        with_task(optimizer_fn=lambda task: lambda steps: pipeline.optim.from_optax(optax.adam(1e-3))),
    ],
)
def test_an_optimizer_that_needs_values_is_left_out_with_a_warning(config):
    rows, [warning] = needs_of(config)
    assert rows["parameters"] == "83 trained, 0 frozen"
    assert "state is not counted" in warning


def test_a_stream_of_no_stated_length_can_still_be_checked():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(9))

    config = with_task(splits=lambda task: {"train": Stream()})
    assert needs_of(configured({"train.steps": None}, config))[0]["all"].startswith("unknown")
