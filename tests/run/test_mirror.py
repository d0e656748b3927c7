"""`checkpoint.mirror`, against an S3 server on loopback and against a folder."""

import itertools
import json
import logging
import shutil
import threading
import time
import uuid
from pathlib import Path

import fsspec
import pytest
from moto.server import ThreadedMotoServer

import pipeline
from pipeline.run.processes import signals
from pipeline.run.store import uploading
from pipeline.run.store.mirror import Mirror
from pipeline.run.store.rundir import RunDir
from tests import toy
from tests.helpers import assert_same
from tests.run.test_resume import flip, largest_file, signalling
from tests.runs import last_tensors, rows, train

# The loss falls, so the first evaluation stays the best.
SETTINGS = {
    "optim.freeze": ("0",),
    "optim.horizon": 12,
    "monitor.mode": "max",
    "train.eval_every": 4,
    "train.eval_every_epochs": 0,
    "checkpoint.every": 2,
    "checkpoint.keep": 1,
    "compile": "off",
}


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    """Every setting is explicit, so that no client looks for credentials or for another host."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    nowhere = str(tmp_path_factory.mktemp("aws") / "none")
    environment = {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": nowhere,
        "AWS_SHARED_CREDENTIALS_FILE": nowhere,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    environment |= {"AWS_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL_S3": endpoint}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        fsspec.filesystem("s3", skip_instance_cache=True).mkdir("runs")
        yield
    server.stop()


@pytest.fixture
def s3(s3_server):
    return f"s3://runs/{uuid.uuid4().hex}"


@pytest.fixture
def folder(tmp_path):
    return (tmp_path / "mirror").as_uri()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(uploading, "FIRST_PAUSE_SECONDS", 0.01)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("uninterrupted")
    train(workdir, SETTINGS)
    return workdir


def mirrored(workdir, url, config=None, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return train(workdir, SETTINGS | {"checkpoint.mirror": url} | changes, config)


def stopped_at(step, workdir, url):
    config = signalling(toy.get_config(), lambda training, evaluation: training == step)
    with pytest.raises(signals.Interrupted):
        mirrored(workdir, url, config)


def content(url):
    fs, root = fsspec.url_to_fs(url, skip_instance_cache=True)
    return {name.removeprefix(f"{root}/"): fs.cat_file(name) for name in fs.find(root)}


def whole(url):
    return sorted(path.name for path in Mirror(url).uploads())


def assert_same_run(workdir, expected):
    assert_same(last_tensors(workdir), last_tensors(expected))
    assert rows(workdir) == rows(expected)
    assert (workdir / "results.json").read_text() == (expected / "results.json").read_text()


def failing(patch, method, when):
    """Makes a method of `Mirror` fail whenever `when(*arguments)` holds."""
    original = getattr(Mirror, method)

    def replacement(self, *arguments, **options):
        if when(*arguments):
            raise ConnectionError("the link is down")
        return original(self, *arguments, **options)

    patch.setattr(Mirror, method, replacement)


def test_a_run_whose_workdir_is_gone_resumes_from_s3(tmp_path, s3, uninterrupted, capsys):
    run = tmp_path / "run"
    stopped_at(7, run, s3)
    assert whole(s3) == ["4", "7", "frozen"]
    shutil.rmtree(run)
    mirrored(run, s3)
    assert "Resuming from step 7" in capsys.readouterr().out
    assert_same_run(run, uninterrupted)

    uploaded, local = content(s3), content(str(run))
    for name in [".lock", "mirror.json", *(name for name in uploaded if name.endswith("uploaded.json"))]:
        uploaded.pop(name, None), local.pop(name, None)
    assert uploaded == local
    assert RunDir(run).steps() == [4, 12]

    assert mirrored(tmp_path / "later", s3) == json.loads((run / "results.json").read_text())
    assert "already finished" in capsys.readouterr().out


def test_a_failed_upload_warns_and_is_tried_again(tmp_path, s3_server, capsys):
    url, fs = "s3://late/run", fsspec.filesystem("s3", skip_instance_cache=True)
    mirrored(tmp_path / "run", url, train__steps=4)
    output = capsys.readouterr().out
    assert output.count(f"Could not upload to {url}") >= uploading.LAST_ATTEMPTS
    assert "Run the same command again to upload the rest" in output
    assert fs.ls("", detail=False) == ["runs"]  # A mistyped bucket is not made.

    fs.mkdir("late")
    with pytest.MonkeyPatch.context() as patch:
        calls = itertools.count()
        failing(patch, "put", lambda *_: next(calls) == 12)
        mirrored(tmp_path / "run", url, train__steps=4)
    output = capsys.readouterr().out
    assert output.count("the link is down") == output.count("is up to date again") == 1
    mirrored(tmp_path / "new", url, train__steps=4)
    assert "already finished" in capsys.readouterr().out
    assert_same_run(tmp_path / "new", tmp_path / "run")


@pytest.mark.parametrize("last_file", ["12/state/manifest.ocdbt", "12/uploaded.json"])
def test_a_half_uploaded_checkpoint_is_not_taken_for_a_whole_one(
    tmp_path, folder, uninterrupted, capsys, last_file
):
    stopped_at(7, tmp_path / "run", folder)
    with pytest.MonkeyPatch.context() as patch:
        failing(patch, "put", lambda source, name: name.endswith(last_file))
        failing(patch, "write", lambda name, data: name.endswith(last_file))
        mirrored(tmp_path / "run", folder, checkpoint__every=0)
    assert "checkpoints/12/meta/metadata" in content(folder)
    (tmp_path / "mirror/checkpoints/notes").write_text("mine")
    mirrored(tmp_path / "new", folder)
    assert "Downloading step 7" in capsys.readouterr().out
    assert not (tmp_path / "new/damaged").exists()
    assert_same_run(tmp_path / "new", uninterrupted)
    assert sorted(path.name for path in (tmp_path / "mirror/checkpoints").iterdir()) == ["12", "4", "notes"]


def test_a_step_that_is_saved_again_stays_whole_in_the_mirror(tmp_path, folder, uninterrupted):
    stopped_at(4, tmp_path / "run", folder)  # The restart evaluates step 4, and saves it again.
    before = content(f"{folder}/checkpoints/4")
    with pytest.MonkeyPatch.context() as patch:
        failing(patch, "put", lambda source, name: name.endswith("manifest.ocdbt"))
        stopped_at(1, tmp_path / "run", folder)
    assert content(f"{folder}/checkpoints/4") == before
    mirrored(tmp_path / "run", folder)
    assert content(f"{folder}/checkpoints/4") == {}
    mirrored(tmp_path / "new", folder, train__steps=13)
    assert content(str(tmp_path / "new/checkpoints/4")) == content(str(tmp_path / "run/checkpoints/4"))


def test_another_runs_mirror_is_never_written_to(tmp_path, s3, uninterrupted):
    stopped_at(7, tmp_path / "run", s3)
    before, twin = content(s3), shutil.copytree(uninterrupted, tmp_path / "twin")
    for workdir, url, changes, message in [
        ("new", s3, {"seed": 1}, r"other settings: seed \(0 -> 1\)"),
        ("new", s3, {"toy__data_seed": 1}, "content of the data"),
        ("new", s3, {"checkpoint__resume_from": str(twin / "checkpoints/4")}, "checkpoint.resume_from"),
        ("twin", s3, {}, "the mirror of another run"),
        ("new", f"{s3}/checkpoints", {}, "holds files, but no run"),
        ("new", "nowhere://run", {}, "cannot be used"),
    ]:
        with pytest.raises(pipeline.InputError, match=message):
            mirrored(tmp_path / workdir, url, **changes)
    assert content(s3) == before
    assert not (tmp_path / "new").exists()


def test_wildcards_in_a_url_reach_no_other_mirror(tmp_path):
    mirrored(tmp_path / "first", str(tmp_path / "run1"))
    before = content(str(tmp_path / "run1"))
    stopped_at(7, tmp_path / "second", str(tmp_path / "run[1]"))
    mirrored(tmp_path / "third", str(tmp_path / "run[1]"))
    assert content(str(tmp_path / "run1")) == before
    assert whole(str(tmp_path / "run[1]")) == ["12", "4", "frozen"]


def test_a_run_stops_uploading_once_a_later_start_has_its_mirror(tmp_path, folder, capsys):
    stopped_at(3, tmp_path / "run", folder)
    owner, ours, seen = tmp_path / "mirror/mirror.json", tmp_path / "run/mirror.json", {}
    earlier = owner.read_text()
    wake = uploading.Uploader.wake

    def take_over(uploader):
        wake(uploader)
        if not seen:
            seen["taken"] = True
            uploader.flush()
            assert json.loads(owner.read_text())["start"] == json.loads(ours.read_text())["start"]
            owner.write_text(earlier)
            seen["content"] = content(folder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uploading.Uploader, "wake", take_over)
        assert mirrored(tmp_path / "run", folder)["step"] == 4
    assert "Another run has taken the mirror" in capsys.readouterr().out
    assert content(folder) == seen["content"]


def test_a_stale_or_damaged_workdir_catches_up_with_the_mirror(tmp_path, folder, uninterrupted, capsys):
    stopped_at(3, tmp_path / "here", folder)
    stopped_at(6, tmp_path / "there", folder)
    mirrored(tmp_path / "here", folder)
    assert "Resuming from step 9" in capsys.readouterr().out
    assert_same_run(tmp_path / "here", uninterrupted)

    flip(largest_file(tmp_path / "here/checkpoints/12/state/d"))
    mirrored(tmp_path / "here", folder)
    assert "already finished" in capsys.readouterr().out

    # Damage in the mirror is found by the same checksums, and is then repaired.
    flip(largest_file(tmp_path / "mirror/checkpoints/12/state/d"))
    mirrored(tmp_path / "new", folder)
    assert "Resuming from step 4" in capsys.readouterr().out
    mirrored(tmp_path / "newer", folder)
    assert "already finished" in capsys.readouterr().out
    assert_same_run(tmp_path / "newer", uninterrupted)


def test_an_unreachable_mirror_stops_only_a_run_that_may_be_in_it(tmp_path, folder, uninterrupted, capsys):
    stopped_at(7, tmp_path / "run", folder)
    with pytest.MonkeyPatch.context() as patch:
        failing(patch, "owner", lambda: True)
        with pytest.raises(pipeline.RunError, match="It may hold this run"):
            mirrored(tmp_path / "new", folder)
        mirrored(tmp_path / "run", folder)
    assert "Could not read the mirror" in capsys.readouterr().out
    assert_same_run(tmp_path / "run", uninterrupted)

    with pytest.MonkeyPatch.context() as patch:
        failing(patch, "get", lambda name, folder: folder.name.startswith(".7."))
        with pytest.raises(pipeline.RunError, match="the link is down"):
            mirrored(tmp_path / "new", folder)
    mirrored(tmp_path / "new", folder)
    assert "Resuming from step 7" in capsys.readouterr().out


def test_a_slow_link_neither_holds_up_training_nor_loses_its_checkpoint(tmp_path, folder, monkeypatch):
    stuck, released, put, left = threading.Event(), threading.Event(), Mirror.put, []

    def slowly(self, source, name):
        if Path(name).is_relative_to("checkpoints/2"):
            stuck.set()
            assert released.wait(60)
        put(self, source, name)

    def on_evaluation(step, value):
        assert stuck.wait(60)
        if step == 12:
            left.extend(RunDir(tmp_path / "run").steps())
            released.set()

    monkeypatch.setattr(Mirror, "put", slowly)
    train(tmp_path / "run", SETTINGS | {"checkpoint.mirror": folder}, on_evaluation=on_evaluation)
    assert left[:2] == [2, 4]
    assert RunDir(tmp_path / "run").steps() == [4, 12]
    assert whole(folder) == ["12", "4", "frozen"]


def test_a_checkpoint_that_is_overtaken_during_its_upload_leaves_the_mirror(tmp_path, folder, monkeypatch):
    stuck, put, run = threading.Event(), Mirror.put, RunDir(tmp_path / "run")

    def slowly(self, source, name):
        if Path(name).is_relative_to("checkpoints/10"):
            stuck.set()
            for _ in range(600):
                if 12 in run.steps():
                    break
                time.sleep(0.1)
        put(self, source, name)

    def on_evaluation(step, value):
        assert step < 12 or stuck.wait(60)

    monkeypatch.setattr(Mirror, "put", slowly)
    train(run.path, SETTINGS | {"checkpoint.mirror": folder}, on_evaluation=on_evaluation)
    assert run.steps() == [4, 12]
    assert whole(folder) == ["12", "4", "frozen"]
