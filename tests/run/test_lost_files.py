"""Files of a run are lost, damaged or unreadable. Nothing more is lost, and nothing goes unsaid."""

import errno
import fcntl
import json
import os
import shutil

import pytest
import tensorstore

from pipeline import cli
from pipeline.run.store import orbax_io
from tests.helpers import assert_same
from tests.runs import TOY, flags, last_tensors, rows, train

# The loss falls, so the first evaluation stays the best.
SETTINGS = {"optim.freeze": "0", "monitor.mode": "max", "train.eval_every": 4, "checkpoint.keep": 1}


def command(workdir, **changes):
    return [
        TOY,
        f"--workdir={workdir}",
        *flags(SETTINGS | {k.replace("__", "."): v for k, v in changes.items()}),
    ]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    assert cli.run(command(workdir)) == 0
    assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == ["12", "4"]
    return workdir


@pytest.fixture
def run(finished, tmp_path, capsys):
    capsys.readouterr()
    return shutil.copytree(finished, tmp_path / "run")


def content(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "error",
    [
        *(OSError(number, os.strerror(number)) for number in (errno.EMFILE, errno.EIO, errno.ESTALE)),
        ValueError("UNKNOWN: Error reading [os_error_code='5']"),
        ValueError("UNAVAILABLE: the server is busy"),
    ],
    ids=repr,
)
def test_a_read_error_stops_the_run_with_nothing_touched(run, monkeypatch, capsys, error):
    def fail(*_, **__):
        raise error

    before = content(run)
    monkeypatch.setattr(tensorstore, "open", fail)
    assert cli.run(command(run, train__steps=14)) == 1
    assert "Could not read the checkpoint" in capsys.readouterr().err
    assert content(run) == before


@pytest.mark.parametrize("name", ["state/manifest.ocdbt", "state/_METADATA", "meta/metadata"])
def test_so_does_a_file_that_cannot_be_opened(run, capsys, name):
    path = run / "checkpoints" / "12" / name
    path.unlink()
    path.symlink_to(path.name)  # Opening it fails, but not for want of a file.
    assert cli.run(command(run, train__steps=14)) == 1
    assert os.strerror(errno.ELOOP) in capsys.readouterr().err
    assert not (run / "damaged").exists()


def test_with_every_checkpoint_damaged_the_old_logs_are_kept(run, finished):
    for path in run.glob("checkpoints/*/state/manifest.ocdbt"):
        path.write_bytes(b"")
    assert cli.run(command(run)) == 0
    assert rows(run / "damaged") == rows(run) == rows(finished)


def test_a_finished_run_without_its_checkpoints_is_not_overwritten(run, capsys):
    shutil.rmtree(run / "checkpoints")
    before = content(run)
    for changes, status, message in [
        ({"optim__lr": 0.5}, 2, "other settings: optim.lr"),
        ({"train__steps": 20}, 2, "its checkpoints are gone"),
        ({}, 0, f"The checkpoints of {run} are gone"),
    ]:
        assert cli.run(command(run, **changes)) == status
        assert message in "".join(capsys.readouterr())
        assert content(run) == before


def test_a_deleted_best_checkpoint_is_named(run, capsys):
    shutil.rmtree(run / "checkpoints" / "4")
    for arguments in (["--mode=eval", TOY, f"--workdir={run}"], command(run), command(run, train__steps=14)):
        assert cli.run(arguments) == 0
        assert (
            capsys.readouterr().out.count(f"The best checkpoint, {run / 'checkpoints' / '4'}, is gone") == 1
        )
    assert json.loads((run / "results.json").read_text())["step"] == 12


@pytest.mark.parametrize("steps", [12, 14])
def test_lost_metrics_are_named(run, capsys, steps):
    (run / "metrics.jsonl").write_text("")
    assert cli.run(command(run, train__steps=steps)) == 0
    assert "metrics.jsonl has lost" in capsys.readouterr().out


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda folder: (folder / "state/manifest.ocdbt").unlink()])
def test_frozen_weights_are_stored_again(run, finished, capsys, harm):
    harm(run / "frozen")
    assert cli.run(command(run)) == 0
    assert "stored again" in capsys.readouterr().out
    assert_same(orbax_io.read(run / "frozen")[0], orbax_io.read(finished / "frozen")[0])


def test_only_our_own_leftovers_are_removed(run):
    ours = [
        "partial-frozen",
        "checkpoints/partial-16.orbax-checkpoint-tmp",
        "checkpoints/.16.0123456789ab.partial",
    ]
    theirs = [
        "partial-frozen-notes",
        "checkpoints/partial-notes",
        "checkpoints/retired-ideas",
        "checkpoints/replaced-by-me",
    ]
    for name in ours + theirs:
        (run / name).mkdir()
    assert cli.run(command(run)) == 0
    assert [name for name in ours + theirs if (run / name).exists()] == theirs


@pytest.mark.parametrize("name", ["assets.json", "results.json", "report.json", "config.json"])
@pytest.mark.parametrize("left", [None, "", "[]"])
def test_the_same_command_brings_a_lost_file_back(run, finished, capsys, name, left):
    (run / name).unlink() if left is None else (run / name).write_text(left)
    assert cli.run(["--mode=eval", TOY, f"--workdir={run}"]) == (2 if name == "assets.json" else 0)
    assert ("Running the training command again" in capsys.readouterr().err) == (name == "assets.json")
    assert cli.run(command(run)) == 0
    assert json.loads((run / name).read_text()) == json.loads((finished / name).read_text())
    assert_same(last_tensors(run), last_tensors(finished))


def test_a_lost_config_still_keeps_other_settings_out(run):
    (run / "config.json").unlink()
    assert cli.run(command(run, optim__lr=0.5)) == 2


@pytest.mark.parametrize("left", [None, ""])
def test_the_remedy_works_for_checkpoints_that_hold_no_config(run, tmp_path, capsys, left):
    for folder in list((run / "checkpoints").iterdir()):
        tensors, meta = orbax_io.read(folder)
        shutil.rmtree(folder)
        orbax_io.write(folder, tensors, {key: value for key, value in meta.items() if key != "run"})
    (run / "config.json").unlink() if left is None else (run / "config.json").write_text(left)
    assert cli.run(command(run)) == 2
    remedy = capsys.readouterr().err.split()[-1].rstrip(".")
    assert cli.run([*command(tmp_path / "new", train__steps=1), remedy]) == 0


@pytest.mark.parametrize(("mode", "name"), [("export", "w.safetensors"), ("eval", "out"), ("predict", "out")])
def test_replacing_an_output_is_said(run, tmp_path, capsys, mode, name):
    data = [f"--data={tmp_path}"] if mode == "predict" else []
    for said in (False, True):
        assert cli.run([f"--mode={mode}", TOY, f"--workdir={run}", f"--output={tmp_path / name}", *data]) == 0
        assert (f"Replacing what is in {tmp_path / name}" in capsys.readouterr().out) == said


def test_a_disk_without_locks_gets_a_warning(tmp_path, monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    assert train(tmp_path)["step"] == 12
    assert "has no file locks" in capsys.readouterr().out
