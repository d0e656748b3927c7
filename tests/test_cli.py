import json
import subprocess
import sys

import pytest

from pipeline import cli
from tests.runs import ROOT, TOY


def config_after(*arguments):
    return cli.resolve_config(cli.parse([TOY, *arguments]))


@pytest.mark.parametrize(
    ("arguments", "key", "value"),
    [
        (["--config.optim.lr=1"], "optim.lr", 1.0),
        (["--config.optim.lr", "3e-4"], "optim.lr", 3e-4),
        (["--config.train.steps=1e3"], "train.steps", 1000),
        (["--config.train.steps=none"], "train.steps", None),
        (["--config.guard.max_loss=-2"], "guard.max_loss", -2.0),
        (["--config.log.progress", "false"], "log.progress", False),
        (["--noconfig.log.progress"], "log.progress", False),
        (["--config.log.tensorboard"], "log.tensorboard", True),
        (["--config.data.root=123"], "data.root", "123"),
        (["--config.optim.freeze=0,4.*"], "optim.freeze", ("0", "4.*")),
        (["--config.optim.freeze=(stem, head)"], "optim.freeze", ("stem", "head")),
        (["--config.optim.freeze=['stem']"], "optim.freeze", ("stem",)),
        (["--config.optim.freeze="], "optim.freeze", ()),
        (["--config.optim.milestones=30"], "optim.milestones", (30,)),
        (["--config.optim.betas=0.5,0.9"], "optim.betas", (0.5, 0.9)),
        (["--config.optim.groups=[('head', 2, 0)]"], "optim.groups", (("head", 2, 0),)),
    ],
)
def test_overrides(arguments, key, value):
    assert config_after(*arguments)[key] == value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([TOY, "--config.optim.lrr=1"], "no key optim.lrr. Did you mean optim.lr"),
        ([TOY, "--config.lr=1"], "optim.lr"),
        ([TOY, "--config.optim=1"], "is a section"),
        ([TOY, "--config.optim.lr=fast"], "--config.optim.lr must be a finite number"),
        ([TOY, "--config.optim.lr=nan"], "--config.optim.lr must be a finite number"),
        ([TOY, "--config.optim.lr=none"], "config.optim.lr needs a value"),
        ([TOY, "--config.optim.lr"], "needs a value"),
        ([TOY, "--config.optim.lr=-1"], "config.optim.lr must be zero or more"),
        ([TOY, "--config.train.steps=2.5"], "must be a whole number"),
        ([TOY, "--config.train.accum_steps=9"], "Use at least 9"),
        ([TOY, "--config.optim.name=adamx"], "one of sgd, adam, amsgrad, adamw"),
        ([TOY, "--config.optim.betas=a,b"], "must be numbers"),
        ([TOY, "--config.optim.groups=head"], "config.optim.groups must be like"),
        ([TOY, "--config.optim.freeze=bakbone"], "'bakbone' matches none"),
        ([TOY, "--config.optim.schedule=plateau", "--config.data.val=none"], "needs a validation split"),
        ([TOY, "--config.monitor.weights=ema"], "needs config.optim.ema_decay"),
        ([TOY, "--config.monitor.split=dev"], "not a validation split"),
        ([TOY, "--config.device=tpu"], "config.device must be"),
        ([TOY, "--config.device=cuda:99"], "needs GPU 99"),
        ([TOY, "--config.task=sggg"], "not a shipped task"),
        ([TOY, "--config.log.progress=maybe"], "true or false"),
        ([TOY, "--wrokdir=x"], "Did you mean --workdir"),
        ([TOY, "stray"], "Unexpected argument 'stray'"),
        ([TOY, "--mode=fit"], "train|check"),
        ([TOY, "--data=."], "does not take --data"),
        ([f"{TOY}:big"], "has no presets"),
        (["--config=nowhere.py"], "there is no Python file nowhere.py"),
        (["--config=sgg:tiny"], "no preset 'tiny'"),
        (["--workdir=x"], "needs --config"),
        (["--mode=eval", "--workdir=."], "not a run directory"),
        (["--mode=predict", "--workdir=.", "--data=nowhere"], "nowhere does not exist"),
    ],
)
def test_a_mistake_gets_a_few_lines_and_leaves_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert cli.run(arguments) == 2
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) <= 3
    assert not list(tmp_path.iterdir())


def test_a_broken_config_file_is_named_with_its_line(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def get_config():\n    return undefined\n")
    assert cli.run([f"--config={tmp_path / 'mine.py'}"]) == 2
    assert "line 2, failed with NameError" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_record_is_named_by_train_and_by_check(tmp_path, monkeypatch, capsys, workers):
    monkeypatch.setenv("TOY_BAD_RECORD", "7")
    for mode in ("train", "check"):
        assert (
            cli.run([TOY, f"--mode={mode}", f"--workdir={tmp_path}", f"--config.data.num_workers={workers}"])
            == 2
        )
        error = capsys.readouterr().err
        assert error.endswith("points.txt, record 7: not a point.\n")
        assert "Traceback" not in error


def test_check_counts_and_draws_without_training(tmp_path, capsys):
    assert cli.run([TOY, "--mode=check", f"--output={tmp_path}", "--config.log.pictures=2"]) == 0
    assert ["train", "50", "0"] in [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [path.name for path in tmp_path.iterdir()] == ["pictures"]
    assert len(list((tmp_path / "pictures").iterdir())) == 6


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    assert (
        cli.run([TOY, f"--workdir={workdir}", "--config.optim.ema_decay=0.5", "--config.monitor.mode=max"])
        == 0
    )
    return workdir


def test_eval_repeats_the_runs_scores_from_its_stored_config(run, tmp_path):
    def evaluate(*arguments):
        assert cli.run(["--mode=eval", TOY, f"--workdir={run}", f"--output={tmp_path}", *arguments]) == 0
        return json.loads((tmp_path / "results.json").read_text())

    stored = json.loads((run / "results.json").read_text())
    assert evaluate() == {"step": 7, "val": stored["val"]}
    assert evaluate("--split=test") == {"step": 7, "test": stored["test"]}
    assert evaluate("--checkpoint=last")["step"] == evaluate("--checkpoint=12")["step"] == 12
    assert evaluate("--config.monitor.weights=raw")["val"] != stored["val"]
    assert set(evaluate("--split=all")) == {"step", "all"}


def test_eval_refuses_what_it_cannot_do(run, capsys):
    for arguments, message in [
        ([], "Add its --config"),
        ([TOY, "--checkpoint=3"], "Choose from best, last, 7, 12"),
        ([TOY, f"--output={run}"], "would be lost"),
    ]:
        assert cli.run(["--mode=eval", f"--workdir={run}", *arguments]) == 2
        assert message in capsys.readouterr().err


def test_predict_writes_records_in_order_and_pictures_inside_its_folder(run, tmp_path):
    arguments = [f"--data={tmp_path}", f"--output={tmp_path / 'out'}", "--config.predict.pictures=9"]
    assert cli.run(["--mode=predict", TOY, f"--workdir={run}", *arguments]) == 0
    records = json.loads((tmp_path / "out" / "predictions.json").read_text())
    assert [record["id"] for record in records] == [f"../{index}" for index in range(11)]
    assert {path.parent for path in tmp_path.rglob("*.png")} == {tmp_path / "out" / "pictures"}
    assert len(list(tmp_path.rglob("*.png"))) == 9


def test_print_config(capsys):
    assert cli.run(["--config=sgg:small", "--config.seed=3", "--print_config"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["task"], printed["seed"]) == ("sgg", 3)


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", str(ROOT / "main.py"), "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--config.KEY=VALUE" in result.stdout
    assert " torch" not in result.stderr
