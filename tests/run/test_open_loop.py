"""What a user brings to the loop: hooks, writers, metric objects, weights, noise, and the Python modes."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
import torchmetrics
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, default_collate

import pipeline
from pipeline import cli
from pipeline.compiler import tracing
from pipeline.run.processes import signals
from tests import toy
from tests.helpers import assert_close, assert_same
from tests.runs import TOY, column, configured, last_tensors, rows, run_ranks, train, with_task


def toy_with(**fields):
    return with_task(**{name: lambda task, value=value: value for name, value in fields.items()})


def shrink(state, log):
    log({"at": state.step, "noise": np.random.rand()}, norm=state.params["0.weight"].norm())
    log("picture", torch.rand(3, 4, 6))
    log("words", "Shrunk.")
    return state.replace(
        params={name: p * 0.5 + 0.01 * torch.randn_like(p) for name, p in state.params.items()}
    )


def test_a_hook_runs_once_before_its_steps_evaluation_and_checkpoint_also_across_a_resume(tmp_path):
    def stop(state, log):
        if state.step == 8:
            signals.request_stop()

    settings = {"train.eval_every": 4, "log.tensorboard": True}
    train(tmp_path / "whole", settings, toy_with(hooks=[pipeline.Hook(shrink, every=4)]))
    stopping = [pipeline.Hook(shrink, every=4), pipeline.Hook(stop)]
    with pytest.raises(signals.Interrupted):
        train(tmp_path / "parts", settings, toy_with(hooks=stopping))
    train(tmp_path / "parts", settings, toy_with(hooks=stopping))

    assert_same(last_tensors(tmp_path / "parts"), last_tensors(tmp_path / "whole"))
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")
    assert column(tmp_path / "parts", "hook", "at") == [4, 8, 12]
    assert len(set(column(tmp_path / "parts", "hook", "noise"))) == 3
    assert [row["split"] for row in rows(tmp_path / "parts") if row["step"] == 8] == ["hook", "train", "val"]
    saved, logged = (
        last_tensors(tmp_path / "parts")["params.0.weight"],
        column(tmp_path / "parts", "hook", "norm"),
    )
    assert saved.norm() == pytest.approx(logged[-1] / 2, rel=0.1)
    events = EventAccumulator(str(tmp_path / "parts" / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("hook/at")] == [4, 8, 12]
    assert events.Tensors("hook/words/text_summary")
    assert Image.open(tmp_path / "parts" / "pictures" / "hook_picture.png").size == (6, 4)


def test_a_hooks_state_may_share_tensors(tmp_path):
    def copying(clone):
        def reset(state, log):
            return state.replace(ema={**state.ema, **{name: clone(p) for name, p in state.params.items()}})

        return toy_with(hooks=[pipeline.Hook(reset, every=5)])

    train(tmp_path / "shared", {"optim.ema_decay": 0.9}, copying(lambda tensor: tensor))
    train(tmp_path / "cloned", {"optim.ema_decay": 0.9}, copying(torch.clone))
    assert_same(last_tensors(tmp_path / "shared"), last_tensors(tmp_path / "cloned"))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda state, log: state.params, "must return a TrainState or None"),
        (lambda state, log: state.replace(step=state.step + 1), "must keep the state's step"),
        (lambda state, log: state.replace(params={}), "it lacks params.0.weight"),
        (lambda state, log: log("vector", torch.ones(3)), "no number, text, sound or picture"),
    ],
)
def test_a_hook_that_could_not_be_resumed_or_logged_is_refused(tmp_path, fn, message):
    with pytest.raises(pipeline.InputError, match=message):
        train(tmp_path, {}, toy_with(hooks=[pipeline.Hook(fn)]))


def test_a_writer_gets_every_row_and_is_closed(tmp_path):
    calls = []

    class Writer:
        def __init__(self, workdir):
            calls.append(workdir)

        def scalars(self, step, split, values):
            calls.append((step, split, values["loss"]))

        def close(self):
            calls.append("closed")

    train(tmp_path, {}, toy_with(writers=[Writer]))
    assert calls == [
        tmp_path,
        *((row["step"], row["split"], row["loss"]) for row in rows(tmp_path)),
        "closed",
    ]


def metric_objects():
    return {
        "auroc": torchmetrics.AUROC("multiclass", num_classes=3),
        "f1": torchmetrics.F1Score("multiclass", num_classes=3, average=None),
    }


def with_metrics():
    fields = {
        "metrics": metric_objects(),
        "metric_inputs_fn": lambda batch, logits: (logits.softmax(1), batch["y"]),
    }
    settings = {"monitor.metric": "auroc", "monitor.mode": "max", "data.eval_batch_size": 4}
    return configured(settings, toy_with(baselines={}, **fields))


def evaluate_with_metrics(workdir, output):
    pipeline.evaluate(with_metrics(), workdir, output=output)


def test_torchmetrics_objects_see_each_example_once_on_any_number_of_processes(tmp_path):
    results = pipeline.train(with_metrics(), tmp_path / "run")["val"]
    batch = default_collate([toy.Points(21, 100, None)[index] for index in range(21)])
    logits = pipeline.load(tmp_path / "run", with_metrics())(batch["x"])
    expected = {name: metric(logits.softmax(1), batch["y"]) for name, metric in metric_objects().items()}
    assert results["auroc"] == pytest.approx(expected["auroc"].item())
    assert [results[f"f1/{label}"] for label in range(3)] == pytest.approx(expected["f1"].tolist())
    run_ranks(tmp_path, 2, evaluate_with_metrics, tmp_path / "run", tmp_path / "two")
    assert json.loads((tmp_path / "two" / "results.json").read_text())["val"] == results


@pytest.mark.parametrize("val_splits", [("val",), ()], ids=["given", "carved"])
def test_examples_are_drawn_by_their_weights_and_evaluation_has_its_own_collate(tmp_path, val_splits):
    drawn, scored = Counter(), Counter()

    def counting(counter):
        return lambda examples: counter.update(e["index"] for e in examples) or default_collate(examples)

    weights = [(0, 1, 3)[index % 3] for index in range(50)]
    config = toy_with(sample_weights=weights, collate_fn=counting(drawn), eval_collate_fn=counting(scored))
    train(tmp_path, {"train.steps": 60, "toy.val_splits": val_splits, "train.eval_every_epochs": 0}, config)
    by_weight = [sum(count for index, count in drawn.items() if index % 3 == kind) for kind in range(3)]
    assert (by_weight[0], sum(by_weight)) == (0, 60 * 8)
    assert by_weight[2] / by_weight[1] == pytest.approx(3, rel=0.3)
    assert any(index % 3 == 0 for index in scored)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sample_weights": lambda task: [1.0]}, "one number for each example"),
        ({"sample_weights": lambda task: [-1.0] * 50}, "zero or more"),
        ({"splits": lambda task: {"train": DataLoader(task.splits["train"])}}, r"Pass its \.dataset"),
        ({"hooks": lambda task: [print]}, r"must hold pipeline\.Hook"),
        ({"metrics": lambda task: [print]}, "dict of torchmetrics objects"),
    ],
)
def test_a_wrong_field_says_what_to_pass(tmp_path, changes, message):
    with pytest.raises(pipeline.InputError, match=message):
        train(tmp_path, {}, with_task(**changes))


def noise():
    return [torch.rand(()).item(), np.random.rand(), random.random()]


def noisy_evaluation():
    return toy_with(
        eval_fn=lambda model, batch: noise(),
        encode_fn=lambda model, batch: {**batch, "encoded": torch.tensor(noise())},
        loss_fn=lambda model, batch: {**toy.loss_fn(model, batch), "noise": torch.rand(())},
        score_fn=lambda batch, drawn: {"draws": [[*drawn, *batch["encoded"].tolist()]]},
        summarize_fn=lambda totals: pipeline.Scores(
            {"sum": np.sum(totals["draws"])}, records=[{"draws": row} for row in totals["draws"]]
        ),
        predict_fn=lambda examples, drawn: [{"draws": drawn}] * len(examples),
        baselines={},
    )


def evaluate_and_predict(workdir, output):
    config = configured({"data.eval_batch_size": 3}, noisy_evaluation())
    pipeline.evaluate(config, workdir, output=output)
    pipeline.predict(config, workdir, output=output)


def test_noise_differs_between_batches_but_not_between_evaluations_or_process_counts(tmp_path):
    train(tmp_path / "run", {"train.eval_every": 4}, noisy_evaluation())
    assert [len(set(column(tmp_path / "run", "val", name))) for name in ("sum", "noise")] == [1, 1]
    evaluate_and_predict(tmp_path / "run", tmp_path / "one")
    run_ranks(tmp_path, 2, evaluate_and_predict, tmp_path / "run", tmp_path / "two")
    for name in ("records/val.jsonl", "predictions.json", "results.json"):
        assert (tmp_path / "one" / name).read_text() == (tmp_path / "two" / name).read_text()
    scored = [
        json.loads(line)["draws"] for line in (tmp_path / "one/records/val.jsonl").read_text().splitlines()
    ]
    assert len(np.unique(scored)) == 7 * 6
    assert (
        len(np.unique([row["draws"] for row in json.loads((tmp_path / "one/predictions.json").read_text())]))
        == 4 * 3
    )


def test_noise_in_encode_fn_and_in_the_loss_is_fresh_and_resumes_to_the_bit(tmp_path):
    drawn = []

    def encode_fn(model, batch):
        drawn.extend(noise())
        return {**batch, "x": batch["x"] + sum(drawn[-3:])}

    def loss_fn(model, batch):
        return toy.loss_fn(model, {**batch, "x": batch["x"] * (np.random.rand() + random.random())})

    settings = {"data.val": "none", "train.accum_steps": 2}
    for workdir, steps in (("whole", 6), ("parts", 3), ("parts", 6)):
        train(
            tmp_path / workdir,
            settings | {"train.steps": steps},
            toy_with(encode_fn=encode_fn, loss_fn=loss_fn),
            val_only=True,
        )
    assert len(set(drawn)) == len(drawn) // 2 == 6 * 2 * 3
    assert_same(last_tensors(tmp_path / "parts"), last_tensors(tmp_path / "whole"))


def test_a_loaded_model_is_what_export_writes_and_evaluate_scores(tmp_path):
    results = train(tmp_path, {"optim.ema_decay": 0.5, "optim.freeze": ("0",), "seed": 3})
    model = pipeline.load(str(tmp_path), toy.get_config())
    assert not any(module.training for module in model.modules())
    config = pipeline.stored_config(tmp_path, toy.get_config())
    pipeline.export(config, str(tmp_path), str(tmp_path / "weights.safetensors"))
    assert_same(model.state_dict(), safetensors.torch.load_file(tmp_path / "weights.safetensors"))
    assert pipeline.evaluate(config, str(tmp_path), split="test")["test"] == results["test"]
    with pytest.raises(pipeline.InputError, match="your own task"):
        pipeline.load(tmp_path)


def test_find_lr_gives_a_flag_that_trains_well_and_leaves_only_its_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    poor = {"optim.name": "sgd", "optim.lr": 1e-5, "train.steps": 40}
    assert cli.run([TOY, "--mode=find_lr", "--config.optim.name=sgd", "--config.optim.lr=1e-5"]) == 0
    flag, _, rate = capsys.readouterr().out.split()[-1].partition("=")
    assert flag == "--config.optim.lr"
    assert [path.name for path in tmp_path.iterdir()] == ["find_lr.png"]
    found = train("found", poor | {"optim.lr": float(rate)})["val"]["loss"]
    assert found < 0.6 * train("poor", poor)["val"]["loss"]


def test_a_value_that_a_hook_changes_reaches_a_compiled_step(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tracing, "inductor", tracing.BACKENDS["fx"])

    def annealed():
        weight = [1.0]
        hook = pipeline.Hook(lambda state, log: weight.append(weight.pop() / 2), every=3)
        return toy_with(
            loss_fn=lambda model, batch: {"fit": weight[0] * toy.loss_fn(model, batch)["fit"]}, hooks=[hook]
        )

    for compile in ("on", "off"):
        train(tmp_path / compile, {"compile": compile, "model.dropout": 0.0, "optim.name": "sgd"}, annealed())
    assert capsys.readouterr().out.count("runs uncompiled") == 1
    assert_close(last_tensors(tmp_path / "on"), last_tensors(tmp_path / "off"))


def with_teacher(updates, mutable):
    def loss_fn(model, batch):
        student, teacher = model["student"], model["teacher"]
        if updates and model.training:
            teacher.weight.data.lerp_(student.weight.data, 0.5)
        return (student(batch["x"]) - teacher(batch["x"]) - 1).square().mean()

    def build(config):
        parts = {"student": torch.nn.Linear(4, 3), "teacher": torch.nn.Linear(4, 3).requires_grad_(False)}
        splits = {"train": toy.Points(50, 0, None)}
        return pipeline.Task(torch.nn.ModuleDict(parts), loss_fn, mutable=mutable, splits=splits)

    return configured(
        {"task": build, "optim.ema_decay": 0.5, "monitor.weights": "raw", "monitor.metric": "none"}
    )


def test_a_teacher_that_the_loss_overwrites_is_resumed_and_exported_or_refused(tmp_path):
    with pytest.raises(pipeline.InputError, match=r"teacher\.weight.*mutable"):
        train(tmp_path / "refused", {}, with_teacher(True, []))
    for workdir, steps in (("whole", 6), ("parts", 3), ("parts", 6)):
        train(tmp_path / workdir, {"train.steps": steps}, with_teacher(True, ["teacher"]))
    tensors = last_tensors(tmp_path / "whole")
    assert_same(last_tensors(tmp_path / "parts"), tensors)
    model = pipeline.load(tmp_path / "parts", with_teacher(True, ["teacher"]))
    assert_same(model["teacher"].weight.detach(), tensors["buffers.teacher.weight"])


def test_a_run_that_stored_its_teacher_as_frozen_takes_that_remedy(tmp_path):
    train(tmp_path, {"train.steps": 3}, with_teacher(False, []))
    stored = pipeline.load(tmp_path, with_teacher(False, []))["teacher"].weight
    assert_same(pipeline.load(tmp_path, with_teacher(True, ["teacher"]))["teacher"].weight, stored)
    train(tmp_path, {"train.steps": 6}, with_teacher(True, ["teacher"]))
    assert not torch.equal(last_tensors(tmp_path)["buffers.teacher.weight"], stored)
