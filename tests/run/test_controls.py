"""Each config key that steers training does what it says."""

import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pipeline
from pipeline.run.config import building
from pipeline.run.store import checkpoints
from pipeline.run.store.rundir import RunDir
from tests import recurrent
from tests.helpers import assert_close, assert_same
from tests.runs import EVERY_STEP, column, configured, last_tensors, rows, train, with_task


def scripted(values):
    """A config whose metric "score" takes the given values, one an evaluation, and then stays at the last."""
    script = [0, *values]  # The first is for the check of the metric's name.

    def summarize(totals):
        return {"score": script.pop(0) if len(script) > 1 else script[0]}

    config = with_task(score_fn=lambda task: lambda *_: {"batches": 1}, summarize_fn=lambda task: summarize)
    config.monitor.update(metric="score", mode="max")
    config.train.update(eval_every=1, eval_every_epochs=0.0, steps=len(values), log_every=1)
    return config


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({}, [1] * 6),
        ({"optim.warmup_steps": 4, "optim.warmup_start": 0.2}, [0.2, 0.4, 0.6, 0.8, 1, 1]),
        ({"optim.lr_batch_size": 2}, [4] * 6),
        (
            {"optim.schedule": "step", "optim.step_epochs": 2.0, "train.epoch_steps": 1},
            [1, 1, 0.1, 0.1, 0.01, 0.01],
        ),
        (
            {"optim.schedule": "milestones", "optim.milestones": (0.5, 5), "optim.gamma": 0.5},
            [1, 1, 1, 0.5, 0.5, 0.25],
        ),
        (
            {"optim.schedule": "cosine", "optim.warmup_steps": 2, "optim.floor": 0.2, "optim.horizon": 4},
            [0, 0.5, 0.6, 0.2 + 0.4 * (1 + math.cos(0.75 * math.pi)), 0.2, 0.2],
        ),
    ],
)
def test_schedules(tmp_path, settings, factors):
    train(tmp_path, EVERY_STEP | settings)
    assert column(tmp_path, "train", "lr") == pytest.approx([0.03 * factor for factor in factors])


def test_weight_decay_drops_ahead_of_the_milestones(tmp_path):
    settings = {"optim.schedule": "milestones", "optim.milestones": (3, 6), "optim.decay_drop": 0.6}
    train(tmp_path, EVERY_STEP | settings | {"optim.weight_decay": 1.0})
    assert column(tmp_path, "train", "weight_decay") == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01])


@pytest.mark.parametrize(
    ("settings", "shrunk"),
    [
        ({}, {"0.weight", "0.bias", "4.weight", "4.bias"}),
        ({"optim.no_decay": ("4",)}, {"0.weight", "0.bias"}),
        ({"optim.decay_vectors": False}, {"0.weight", "4.weight"}),
        ({"optim.groups": (("0", 0.0), ("*.bias", 1.0, 0.0))}, {"4.weight"}),
        ({"optim.freeze": ("0",)}, {"4.weight", "4.bias"}),
    ],
)
def test_which_weights_decay(tmp_path, settings, shrunk):
    config = with_task(loss_fn=lambda task: lambda model, batch: {"fit": 0 * model(batch["x"]).sum()})
    train(tmp_path, EVERY_STEP | {"optim.weight_decay": 33.0, "toy.batchnorm": False} | settings, config)
    params = {name[7:]: value for name, value in last_tensors(tmp_path).items() if name.startswith("params.")}
    assert {name for name, value in params.items() if value.abs().max() < 1e-6} == shrunk


@pytest.mark.parametrize(
    ("name", "slots"),
    [
        ("sgd", {"trace"}),
        ("adam", {"mu", "nu"}),
        ("amsgrad", {"mu", "nu", "nu_max"}),
        ("adamw", {"mu", "nu"}),
    ],
)
def test_optimizers(tmp_path, name, slots):
    train(tmp_path, EVERY_STEP | {"optim.name": name})
    stored = {key.split(".")[1] for key in last_tensors(tmp_path) if key.startswith("opt_state.")}
    assert stored == {"count", "hyperparams", *slots}


def test_clipping_bounds_the_update(tmp_path):
    settings = {"optim.name": "sgd", "optim.momentum": 0.0, "optim.lr": 1.0, "optim.clip_norm": 0.01}
    train(tmp_path, EVERY_STEP | settings | {"checkpoint.every": 1, "train.steps": 2})
    first, second = (checkpoints.find(RunDir(tmp_path), step).tensors for step in "12")
    moved = torch.cat(
        [(second[name] - first[name]).flatten() for name in first if name.startswith("params.")]
    )
    assert float(moved.norm()) == pytest.approx(0.01, rel=1e-3)


def test_precision(tmp_path):
    for precision in ("fp32", "bf16", "fp16"):
        train(tmp_path / precision, EVERY_STEP | {"precision": precision})
    exact, *narrow = (column(tmp_path / name, "train", "loss")[0] for name in ("fp32", "bf16", "fp16"))
    assert all(0 < abs(loss - exact) < 0.02 for loss in narrow)
    assert column(tmp_path / "fp16", "train", "loss_scale")[0] == 2**15


def test_accumulation_changes_the_micro_batches_and_not_the_result(tmp_path):
    plain, sizes = EVERY_STEP | {"model.dropout": 0.0, "toy.batchnorm": False, "optim.eps": 1e-4}, []
    train(tmp_path / "whole", plain)
    config = with_task(encode_fn=lambda task: lambda model, part: sizes.append(len(part["y"])) or part)
    train(tmp_path / "parts", plain | {"train.accum_steps": 3}, config)
    assert sizes[:18] == [3, 3, 2] * 6
    assert_close(last_tensors(tmp_path / "parts"), last_tensors(tmp_path / "whole"), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "evaluated"),
    [
        ({"train.epochs": 2.0}, [7, 13]),  # 50 examples in batches of 8.
        ({"train.epochs": 1.0, "train.eval_every_epochs": 0.5}, [4, 7]),
        ({"train.epochs": 2.0, "train.epoch_steps": 3}, [3, 6]),
        ({"train.epochs": 2.5, "train.epoch_examples": 16}, [2, 4, 5]),
        ({"train.epochs": 9.0, "train.steps": 9, "train.eval_every": 4}, [4, 7, 8, 9]),
    ],
)
def test_durations_and_when_evaluation_happens(tmp_path, settings, evaluated):
    train(tmp_path, {"train.steps": None, "monitor.metric": "none"} | settings)
    assert column(tmp_path, "val", "step") == evaluated
    assert column(tmp_path, "train", "step")[-1] == evaluated[-1]


def test_several_validation_sets_and_one_test_score_from_the_best_checkpoint(tmp_path):
    settings = {"toy.val_splits": ("val/a", "val/b"), "monitor.split": "b", "monitor.mode": "max"}
    results = train(tmp_path / "run", settings | {"train.eval_every": 3})
    worst = max(rows(tmp_path / "run", "val/b"), key=lambda row: row["loss"])
    assert results["step"] == worst["step"] == 3
    assert results["val/b"]["loss"] == worst["loss"] != results["val/a"]["loss"]
    assert len(rows(tmp_path / "run", "test")) == 1
    assert results["test"] == train(tmp_path / "short", settings | {"train.steps": 3})["test"]
    assert results == json.loads((tmp_path / "run" / "results.json").read_text())


def test_the_validation_loss_does_not_depend_on_its_batches(tmp_path):
    small, whole = (train(tmp_path / str(size), {"data.eval_batch_size": size})["val"] for size in (2, 21))
    assert small == pytest.approx(whole)


def test_early_stopping_counts_a_tie_and_a_nan_as_no_improvement(tmp_path):
    results = train(tmp_path, {"monitor.patience": 3}, scripted([1, 0, 2, 2, math.nan, 1, 9, 9]))
    assert (results["step"], RunDir(tmp_path).steps()) == (3, [3, 6])


def test_plateau_cuts_the_rate_down_to_its_floor(tmp_path):
    settings = {"optim.schedule": "plateau", "optim.plateau_patience": 1, "optim.floor": 0.05}
    train(tmp_path, settings, scripted([1, 1.00001, 1, 2, 2, 2, 2]))
    assert column(tmp_path, "train", "lr") == pytest.approx([0.03] * 3 + [0.003] * 3 + [0.0015])


def test_on_evaluation_can_end_the_run(tmp_path):
    seen = []
    train(tmp_path, {}, scripted([5, 6, 7, 8]), on_evaluation=lambda *pair: seen.append(pair) or pair[0] == 2)
    assert seen == [(1, 5), (2, 6)]


def test_an_unknown_metric_is_refused_with_the_list_before_anything_is_written(tmp_path):
    with pytest.raises(pipeline.InputError, match=r"(?s)Did you mean accuracy.*loss, fit, all, accuracy"):
        train(tmp_path / "run", {"monitor.metric": "acuracy"})
    assert not (tmp_path / "run").exists()


def test_validation_can_be_off_or_carved(tmp_path, capsys):
    assert set(train(tmp_path / "off", {"data.val": "none"})) == {"step", "test"}
    assert "val" in train(tmp_path / "carved", {"toy.val_splits": (), "data.val_fraction": 0.2})
    assert "10 of 50 training examples are held out" in capsys.readouterr().out


def test_either_or_both_sets_of_weights_are_scored(tmp_path):
    base = {"optim.ema_decay": 0.8, "train.steps": 5}
    both = train(tmp_path / "both", base | {"monitor.both_weights": True})
    raw = train(tmp_path / "raw", base | {"monitor.weights": "raw"})
    assert both["val_raw"] == raw["val"] == train(tmp_path / "none", {"train.steps": 5})["val"]
    assert both["val"]["loss"] != raw["val"]["loss"]


@pytest.mark.parametrize(
    ("settings", "counter"),
    [
        ({"guard.max_empty_share": 0.3}, "skipped_empty"),
        ({"guard.max_loss": 0.1, "guard.max_loss_after": 4}, "skipped_too_large"),
    ],
)
def test_skipped_steps_are_counted_in_the_log(tmp_path, settings, counter):
    train(tmp_path, EVERY_STEP | settings)
    last, applied = rows(tmp_path, "train")[-1], int(last_tensors(tmp_path)["opt_state.count"])
    assert 0 < last[counter] == last["skipped_steps"] == 6 - applied < 6


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"checkpoint.every": 2}, [10, 12]),
        ({"checkpoint.every": 5, "checkpoint.keep": 0}, [5, 10, 12]),
        ({"checkpoint.every_epochs": 0.5, "checkpoint.keep": 0}, [4, 7, 10, 12]),
        ({"checkpoint.every_minutes": 1e-9, "checkpoint.keep": 3}, [10, 11, 12]),
    ],
)
def test_when_checkpoints_are_written_and_which_are_kept(tmp_path, settings, kept):
    train(tmp_path, {"data.val": "none"} | settings)
    assert sorted(int(path.name) for path in (tmp_path / "checkpoints").iterdir()) == kept


def test_logs(tmp_path):
    train(tmp_path / "fine", {"train.log_every": 1})
    train(tmp_path, {"log.tensorboard": True, "log.pictures": 2, "log.profile_steps": 2})
    first = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert set(first) == {
        *("step", "split", "loss", "fit", "all", "lr", "weight_decay", "grad_norm", "skipped_steps", "epoch"),
        *(
            "examples_per_second",
            "flops_per_second",
            "data_wait",
            "peak_memory_mb",
            "eta_seconds",
            "total_seconds",
        ),
    }
    each = column(tmp_path / "fine", "train", "loss")
    assert first["loss"] == pytest.approx(sum(each[:2]) / 2)
    assert column(tmp_path, "epoch", "loss") == pytest.approx([sum(each[:7]) / 7])

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(
        column(tmp_path, "train", "loss")
    )
    assert events.Tags()["images"] == ["predictions/0", "predictions/1"]
    assert b'"batch_size": 8' in events.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
    assert b"optim.lr" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert "Results at step" in (tmp_path / "log.txt").read_text()
    assert (tmp_path / "profile" / "trace.json").read_text().count('"aten::_fused_adamw_"') == 2
    assert not (tmp_path / "fine" / "tensorboard").exists()


@pytest.mark.parametrize(
    ("settings", "progress", "results"),
    [({}, True, True), ({"log.progress": False}, False, True), ({"log.verbosity": "warning"}, False, False)],
)
def test_what_is_printed(tmp_path, capsys, settings, progress, results):
    train(tmp_path, settings)
    printed = capsys.readouterr().out
    assert ("step 2/12  loss" in printed, "val: first class" in printed) == (progress, results)
    assert "\x1b" not in printed
    assert "step 2/12  loss" in (tmp_path / "log.txt").read_text()


def test_weights_and_biases_offline(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for key, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "SILENT": "true",
        "CONSOLE": "off",
    }.items():
        monkeypatch.setenv(f"WANDB_{key}", value)
    for key in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{key}", str(tmp_path / key))
    # Its system monitor would ask the cloud's metadata services what machine this is.
    wandb.setup(wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True))
    try:
        train(tmp_path / "run", {"log.wandb_project": "toy", "log.pictures": 1})
    finally:
        wandb.teardown()
    (record,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    assert all(name in record.read_bytes() for name in (b"train/loss", b"val/accuracy", b"predictions/0"))


def test_a_models_local_files_are_recorded_by_their_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("llm/config.json", "net.pt", "random/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    config = configured({})
    others = {"weights": "random", "hub": "org/name", "prompt": "~" + "x" * 300}
    config.model.update(llm="llm", file="net.pt", **others)
    resolved = building.resolve(config).model.to_dict()
    assert resolved == {
        "llm": str(tmp_path / "llm"),
        "file": str(tmp_path / "net.pt"),
        "dropout": 0.1,
        **others,
    }


def test_workers_change_no_bit(tmp_path):
    for workers in (0, 2):
        train(tmp_path / str(workers), {"data.num_workers": workers})
    assert_same(last_tensors(tmp_path / "0"), last_tensors(tmp_path / "2"))


def test_each_visit_is_augmented_anew_and_the_callers_generators_are_left_alone(tmp_path):
    seen = []
    config = with_task(encode_fn=lambda task: lambda model, batch: seen.append(batch) or batch)
    before = torch.get_rng_state()
    train(tmp_path, EVERY_STEP | {"toy.examples": 8, "train.steps": 2}, config)
    assert torch.equal(torch.get_rng_state(), before)
    first, second = (batch["x"][batch["index"].argsort()] for batch in seen[:2])
    assert 0 < (first - second).abs().min() < (first - second).abs().max() < 1


def test_a_recurrent_task_takes_one_step_a_window_and_learns(tmp_path):
    train(tmp_path, {"train.steps": None, "train.epochs": 4.0}, recurrent.get_config())
    assert column(tmp_path, "val", "step") == [9, 18, 27, 36]
    losses = column(tmp_path, "val", "loss")
    assert losses[-1] < losses[0] / 2


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return (self.examples[index] for index in range(len(self.examples)))


def test_iterable_data_trains(tmp_path):
    config = with_task(splits=lambda task: {name: Stream(split) for name, split in task.splits.items()})
    assert train(tmp_path, {"train.steps": 30}, config)["val"]["accuracy"] > 0.7
    with pytest.raises(pipeline.InputError, match=r"Set config\.train\.steps"):
        train(tmp_path / "epochs", {"train.steps": None}, config)
