"""A run that stops, for whatever reason, and goes on ends as one that never stopped."""

import dataclasses
import os
import random
import shutil
import signal
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pipeline
from pipeline import cli
from pipeline.run.processes import signals
from pipeline.run.store import orbax_io
from pipeline.run.store.rundir import RunDir
from tests import recurrent, toy
from tests.helpers import assert_same
from tests.runs import TOY, Job, column, flags, last_tensors, rows, train

EVERYTHING = {
    "train.steps": 24,
    "train.log_every": 5,
    "train.eval_every": 4,
    "train.accum_steps": 2,
    "toy.examples": 48,
    "precision": "fp16",
    "optim.ema_decay": 0.9,
    "optim.warmup_steps": 3,
    "optim.schedule": "plateau",
    "optim.plateau_patience": 1,
    "optim.gamma": 0.5,
    "monitor.mode": "max",  # The loss falls, so nothing improves: the plateau and the patience both act.
    "monitor.patience": 6,
    "log.tensorboard": True,
}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("uninterrupted")
    train(workdir, EVERYTHING)
    assert RunDir(workdir).steps() == [4, 20]
    assert last_tensors(workdir)["opt_state.hyperparams.lr_scale"] < 1
    return workdir


def assert_same_run(workdir, expected):
    assert_same(last_tensors(workdir), last_tensors(expected))
    assert rows(workdir) == rows(expected)
    assert (workdir / "results.json").read_text() == (expected / "results.json").read_text()


def signalling(config, when):
    """Makes the task send this process SIGUSR1 in the first call of its loss for which `when` holds."""
    build, calls = config.task, {True: 0, False: 0}

    def build_task(config, request):
        task = build(config, request) if build is toy.build_task else build(config)

        def loss_fn(model, *arguments):
            calls[model.training] += 1
            if when(training=calls[True], evaluation=calls[False]):
                os.kill(os.getpid(), signal.SIGUSR1)
            return task.loss_fn(model, *arguments)

        return dataclasses.replace(task, loss_fn=loss_fn)

    build_task.__qualname__ = build.__qualname__  # A run knows a user's task by its name.
    config.task = build_task
    return config


@pytest.mark.parametrize(
    ("when", "step"),
    [
        pytest.param(lambda training, evaluation: training == 2 * 9, 9, id="mid-epoch"),
        pytest.param(lambda training, evaluation: training == 2 * 6, 6, id="epoch's edge"),
        pytest.param(lambda training, evaluation: evaluation == 1 + 6 * 3 + 2, 12, id="during evaluation"),
        pytest.param(
            lambda training, evaluation: evaluation == 1 + 6 * 7 + 2, 20, id="during the last scoring"
        ),
    ],
)
def test_resuming_after_a_signal_is_exact(tmp_path, uninterrupted, when, step):
    with pytest.raises(signals.Interrupted):
        train(tmp_path, EVERYTHING, signalling(toy.get_config(), when))
    assert RunDir(tmp_path).steps()[-1] == step
    train(tmp_path, EVERYTHING | {"data.num_workers": 2})
    assert_same_run(tmp_path, uninterrupted)


def test_resuming_in_the_middle_of_a_sequence_is_exact(tmp_path):
    train(tmp_path / "whole", {}, recurrent.get_config())
    with pytest.raises(signals.Interrupted):
        train(
            tmp_path / "parts",
            {},
            signalling(recurrent.get_config(), lambda training, evaluation: training == 4),
        )
    assert last_tensors(tmp_path / "parts")["carry.0"].any()
    train(tmp_path / "parts", {}, recurrent.get_config())
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize("number", signals.STOP_SIGNALS)
def test_a_signal_to_the_whole_group_saves_and_says_how_to_resume(tmp_path, uninterrupted, number):
    workdir, settings = tmp_path / "run", EVERYTHING | {"data.num_workers": 2, "train.log_every": 5}
    arguments = [TOY, f"--workdir={workdir}", *flags(settings)]
    job = Job.command(tmp_path / "out", arguments, environment={"TOY_SLEEP": "0.06"})
    assert job.wait_until(
        lambda: (workdir / "metrics.jsonl").exists() and (workdir / "metrics.jsonl").stat().st_size
    )
    job.signal_group(number)
    assert job.status() == 75, job.output
    assert f"Saved step {RunDir(workdir).steps()[-1]}.\nStopped by a signal. To resume:" in job.output
    assert "Traceback" not in job.output
    assert cli.run(arguments) == 0
    assert_same_run(workdir, uninterrupted)


@pytest.mark.parametrize("kills", [5, pytest.param(20, marks=pytest.mark.slow)])
def test_a_run_killed_at_random_moments_ends_with_the_same_bits(tmp_path, kills):
    settings = EVERYTHING | {"train.steps": 40 * kills, "monitor.patience": 0, "checkpoint.every": 3}
    settings |= {"optim.floor": 0.1, "train.eval_every": 10, "train.eval_every_epochs": 0.0}
    train(tmp_path / "whole", settings | {"checkpoint.every": 0})
    workdir, chance, during_a_save = tmp_path / "killed", random.Random(kills), 0
    arguments = [TOY, f"--workdir={workdir}", *flags(settings)]

    def saving():
        return any((workdir / "checkpoints").glob("*.partial*"))

    for kill in range(kills):
        job = Job.command(tmp_path / f"out{kill}", [*arguments, f"--config.data.num_workers={kill % 2}"])
        target = max(RunDir(workdir).steps(), default=0) + chance.randint(1, 12)
        assert job.wait_until(lambda: max(RunDir(workdir).steps(), default=0) >= target), job.output  # noqa: B023
        time.sleep(chance.uniform(0, 0.1))
        if kill % 2:
            job.wait_until(saving)
        job.signal_group(signal.SIGKILL)
        assert job.status() == -signal.SIGKILL
        during_a_save += saving()
    assert during_a_save
    assert cli.run([*arguments, "--config.checkpoint.every=0"]) == 0
    assert_same_run(workdir, tmp_path / "whole")
    assert not (workdir / "damaged").exists()
    events = EventAccumulator(str(workdir / "tensorboard")).Reload()
    for split in ("train", "val"):
        assert [event.step for event in events.Scalars(f"{split}/loss")] == column(workdir, split, "step")


def test_a_signal_does_not_wait_for_the_task_to_be_built(tmp_path, capsys):
    def build(config):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    with pytest.raises(signals.Interrupted):
        train(tmp_path, {"task": build})
    assert "To resume" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl"])
def test_another_programs_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(pipeline.InputError, match="Choose another --workdir"):
        train(tmp_path)
    assert (tmp_path / name).read_text() == "{}"


def test_a_finished_run_says_so_and_a_longer_one_continues_on_the_first_horizon(tmp_path, capsys):
    cosine = {"optim.schedule": "cosine", "optim.floor": 0.1}
    first = train(tmp_path / "run", cosine)
    logged = (tmp_path / "run" / "metrics.jsonl").read_text()
    assert train(tmp_path / "run", cosine) == first
    assert "already finished" in capsys.readouterr().out
    assert (tmp_path / "run" / "metrics.jsonl").read_text() == logged

    train(tmp_path / "run", cosine | {"train.steps": 20})
    train(tmp_path / "straight", cosine | {"train.steps": 20, "optim.horizon": 12})
    assert_same(last_tensors(tmp_path / "run"), last_tensors(tmp_path / "straight"))
    assert rows(tmp_path / "run", "train") == rows(tmp_path / "straight", "train")
    assert column(tmp_path / "run", "test", "step") == [20]


def test_the_default_workdir_follows_what_affects_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for settings, expected in [
        ({}, 1),
        ({"data.num_workers": 1, "data.root": "moved", "compile": "off", "checkpoint.keep": 5}, 1),
        ({"optim.lr": 0.1}, 2),
        ({"toy.data_seed": 1}, 3),
    ]:
        assert cli.run([TOY, *flags({"train.steps": 1} | settings)]) == 0
        assert len(list((tmp_path / "runs").glob("toy-*"))) == expected


def test_a_change_that_affects_results_is_refused_by_name(tmp_path):
    train(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(pipeline.InputError, match=r"(?s)seed \(0 -> 1\).*content of the data.*init_from"):
        train(tmp_path, {"seed": 1, "toy.data_seed": 1, "train.steps": 20})
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_task_without_a_data_id_is_known_by_its_examples(tmp_path, monkeypatch):
    train(tmp_path, {}, recurrent.get_config())
    sequences = recurrent.sequences
    monkeypatch.setattr(recurrent, "sequences", lambda count: sequences(count, seed=1))
    with pytest.raises(pipeline.InputError, match="content of the data"):
        train(tmp_path, {}, recurrent.get_config())


def test_an_earlier_checkpoint_continues_in_a_new_workdir(tmp_path, uninterrupted):
    train(tmp_path / "old", EVERYTHING | {"checkpoint.every": 5, "checkpoint.keep": 0})
    source = {"checkpoint.resume_from": str(tmp_path / "old" / "checkpoints" / "10")}
    train(tmp_path / "new", EVERYTHING | source)
    assert "Resuming from step 10" in (tmp_path / "new" / "log.txt").read_text()
    assert_same_run(tmp_path / "new", uninterrupted)
    with pytest.raises(pipeline.InputError, match=r"optim\.lr"):
        train(tmp_path / "other", EVERYTHING | source | {"optim.lr": 1.0})


def test_frozen_weights_are_stored_once_a_run(tmp_path):
    train(tmp_path, {"optim.freeze": ("0",), "checkpoint.every": 4})
    assert set(orbax_io.read(tmp_path / "frozen")[0]) == {"frozen.0.weight", "frozen.0.bias"}
    assert not any("0.weight" in name for name in last_tensors(tmp_path))
    expected = (tmp_path / "results.json").read_text()
    # Another seed builds other frozen weights, so these scores need the stored ones.
    assert cli.run(["--mode=eval", TOY, f"--workdir={tmp_path}", "--config.seed=5"]) == 0
    assert (tmp_path / "eval" / "results.json").read_text().splitlines()[:6] == expected.splitlines()[:6]


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped data": lambda folder: flip(largest_file(folder / "state" / "d")),
    "flipped meta": lambda folder: flip(folder / "meta" / "metadata"),
    "truncated": lambda folder: os.truncate(largest_file(folder / "state" / "d"), 20),
    "missing manifest": lambda folder: (folder / "state" / "manifest.ocdbt").unlink(),
    "missing state": lambda folder: shutil.rmtree(folder / "state"),
    "missing meta": lambda folder: shutil.rmtree(folder / "meta"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_set_aside_and_passed_over(tmp_path, uninterrupted, capsys, damage):
    workdir = shutil.copytree(uninterrupted, tmp_path / "run")
    DAMAGE[damage](workdir / "checkpoints" / "20")
    assert cli.run(["--mode=eval", TOY, f"--workdir={workdir}", "--checkpoint=last"]) == 0
    assert "Using " + str(workdir / "checkpoints" / "4") in capsys.readouterr().out
    assert not (workdir / "damaged").exists()

    train(workdir, EVERYTHING)
    assert f"The checkpoint {workdir / 'checkpoints' / '20'}" in capsys.readouterr().out
    assert any((workdir / "damaged" / "20").iterdir())
    assert_same_run(workdir, uninterrupted)


def test_a_crash_between_the_two_renames_of_a_rewritten_step_loses_nothing(tmp_path, uninterrupted):
    workdir = shutil.copytree(uninterrupted, tmp_path / "run")
    (workdir / "checkpoints" / "20").rename(workdir / "checkpoints" / "replaced-20")
    RunDir(workdir).tidy()
    assert_same(last_tensors(workdir), last_tensors(uninterrupted))


def test_a_failed_write_stops_the_run_and_leaves_earlier_checkpoints_whole(tmp_path):
    workdir, settings = (
        tmp_path / "run",
        {"checkpoint.keep": 1, "checkpoint.every": 2, "train.log_every": 100},
    )
    train(workdir, settings | {"train.steps": 4})
    (workdir / "log.txt").unlink()
    before, arguments = last_tensors(workdir), [TOY, f"--workdir={workdir}", *flags(settings)]
    limit = largest_file(workdir / "checkpoints").stat().st_size - 100
    job = Job.command(tmp_path / "out", arguments, max_file_bytes=limit)
    assert job.status() == 1
    assert "Could not write a checkpoint" in job.output
    assert [path.name for path in (workdir / "checkpoints").iterdir()] == ["4"]
    assert_same(last_tensors(workdir), before)
    assert cli.run(arguments) == 0


def test_a_workdir_has_one_owner_until_it_dies_but_any_number_of_readers(tmp_path, capsys):
    workdir = tmp_path / "run"
    arguments = [
        TOY,
        f"--workdir={workdir}",
        *flags({"checkpoint.every": 20, "data.num_workers": 1, "compile": "off"}),
    ]
    job = Job.command(
        tmp_path / "out", [*arguments, "--config.train.steps=100000"], environment={"TOY_SLEEP": "0.02"}
    )
    try:
        assert job.wait_until(lambda: RunDir(workdir).steps()), job.output
        assert cli.run(arguments) == 2
        assert "Another run is using" in capsys.readouterr().err
        assert cli.run(["--mode=eval", TOY, f"--workdir={workdir}", "--checkpoint=last"]) == 0
        os.kill(job.process.pid, signal.SIGKILL)  # Its loader worker lives on for a while.
        job.status()
        assert cli.run(arguments) == 0
    finally:
        job.process.kill()
