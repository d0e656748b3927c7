import shutil
import signal
import sys

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from pipeline import InputError, RunError, cli
from pipeline.compiler import tracing
from pipeline.run.tuning import outputs
from pipeline.run.tuning.ledger import Ledger
from pipeline.run.tuning.space import read_space
from tests import runs
from tests.helpers import assert_same
from tests.run.tuning import searches
from tests.run.tuning.searched import EPOCH_STEPS
from tests.run.tuning.searches import folder, read, table

SHORT = {"tune.epochs": 1}
RESUMED = {"tune.trials": 12, "tune.grace_epochs": 2, "tune.epochs": 3}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A search that nothing disturbed, long enough for TPE to take over. Tests must not change it."""
    workdir = tmp_path_factory.mktemp("finished") / "my search"
    assert cli.run(searches.arguments(workdir, {**RESUMED, "log.tensorboard": True, "seed": 3})) == 0
    return workdir


def test_the_table_agrees_with_the_trials_own_runs(finished):
    rows = table(finished)
    assert list(rows[0]) == ["trial", "state", "steps", "value", "optim.name", "optim.lr", "optim.momentum"]
    assert [row["trial"] for row in rows] == [str(number) for number in range(12)]
    assert {(row["state"], int(row["steps"]) / EPOCH_STEPS) for row in rows} == {
        ("complete", 3),
        ("pruned", 2),
    }
    for row in rows:
        run = folder(finished, row["trial"])
        optim = read(run / "config.json")["config"]["optim"]
        assert (optim["name"], optim["lr"]) == (row["optim.name"], float(row["optim.lr"]))
        assert row["optim.momentum"] == (str(optim["momentum"]) if optim["name"] == "sgd" else "")
        assert float(row["value"]) == read(run / "results.json")["val"]["loss"]
        assert int(row["steps"]) == runs.column(run, "val", "step")[-1]


def test_the_first_trial_is_the_config_as_given_and_the_search_beats_it(finished):
    rows, best = table(finished), read(finished / "best.json")
    assert (rows[0]["state"], rows[0]["optim.name"], rows[0]["optim.lr"]) == ("complete", "adamw", "0.002")
    assert best["value"] == min(float(row["value"]) for row in rows) == float(rows[best["trial"]]["value"])
    assert best["value"] < best["first_value"] == float(rows[0]["value"])


def test_a_trial_goes_on_only_in_the_best_third_of_those_before_it(finished):
    at_rung = []
    for row in table(finished):
        at_rung.append(runs.column(folder(finished, row["trial"]), "val", "loss")[1])
        promoted = sorted(at_rung)[: max(1, len(at_rung) // 3)]
        assert (row["state"] == "complete") == (at_rung[-1] in promoted)


def test_the_commands_reproduce_the_winner_and_train_it_out(finished, tmp_path):
    best = read(finished / "best.json")
    again = searches.run_printed(best["commands"]["reproduce"], tmp_path / "again")
    assert (again["val"]["loss"], again["step"]) == (best["value"], best["step"])
    assert_same(runs.last_tensors(tmp_path / "again"), runs.last_tensors(folder(finished, best["trial"])))

    searches.run_printed(best["commands"]["train"], tmp_path / "full")
    assert runs.column(tmp_path / "full", "train", "step")[-1] == 20
    assert read(tmp_path / "full" / "config.json")["config"]["optim"]["lr"] == best["params"]["optim.lr"]


def test_a_pruned_winner_is_reproduced_on_the_schedule_that_it_had(finished, tmp_path):
    config = searches.configured(settings={**RESUMED, "seed": 3})
    ledger = Ledger(config, read_space(config), shutil.copytree(finished, tmp_path / "copy"), lambda *_: None)
    ledger.trials = [trial for trial in ledger.trials if trial.state == "pruned"]
    best = outputs.write_best(ledger, f"purestep {searches.CONFIG} --config.seed=3")
    again = searches.run_printed(best["commands"]["reproduce"], tmp_path / "again")
    assert again["val"]["loss"] == best["value"]


def test_a_trial_is_a_run_that_eval_opens(finished, tmp_path):
    best = read(finished / "best.json")
    command = ["--mode=eval", searches.CONFIG, f"--workdir={best['workdir']}", f"--output={tmp_path}"]
    assert cli.run(command) == 0
    assert read(tmp_path / "results.json")["val"]["loss"] == best["value"]


def test_tensorboard_and_the_plots(finished):
    for row in table(finished):
        events = EventAccumulator(str(finished / "tensorboard" / f"{int(row['trial']):03d}")).Reload()
        start = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        hparams = metadata.parse_session_start_info_plugin_data(start).hparams
        assert hparams["optim.lr"].number_value == float(row["optim.lr"])
        assert hparams["state"].string_value == row["state"]
        assert events.Scalars("best/loss")[0].value == pytest.approx(float(row["value"]))
    for name in ("history.png", "importance.png"):
        colours = {colour for _, colour in Image.open(finished / name).convert("RGB").getcolors(2**24)}
        assert (31, 119, 180) in colours  # Of the complete trials, and of the bars.


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 75)])
def test_a_stopped_search_resumes_as_if_nothing_had_happened(finished, tmp_path, number, status):
    workdir = tmp_path / "search"
    command = searches.arguments(workdir, {**RESUMED, "seed": 3})
    gate, environment = searches.gate(tmp_path, workdir, 4)
    job = runs.Job.command(tmp_path / "output.txt", command, environment=environment)
    assert job.wait_until(lambda: searches.has_saved(workdir, 4)), job.output
    job.signal_group(number)
    gate.unlink()
    assert job.status() == status, job.output
    before = [searches.stamps(workdir, trial) for trial in range(4)]

    assert cli.run(command) == 0
    assert table(workdir) == table(finished)
    assert [searches.stamps(workdir, trial) for trial in range(4)] == before
    assert "Resuming from step" in (folder(workdir, 4) / "log.txt").read_text()
    assert runs.rows(folder(workdir, 4)) == runs.rows(folder(finished, 4))


def test_the_same_command_finds_its_folder_and_more_trials_extend_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["--mode=tune", searches.CONFIG, "--config.tune.epochs=1", "--config.toy.sealed_test"]
    assert cli.run([*command, "--config.tune.trials=2"]) == 0
    [workdir] = (tmp_path / "runs").iterdir()
    before = searches.stamps(workdir, 1)
    assert cli.run([*command, "--config.tune.trials=3"]) == 0
    assert [row["state"] for row in table(workdir)] == ["complete"] * 3
    assert searches.stamps(workdir, 1) == before
    assert read(folder(workdir, 2) / "results.json").keys() == {"step", "val"}
    assert read(folder(workdir, 2) / "report.json")["baselines"] == {"val": {}}
    output, commands = capsys.readouterr().out, read(workdir / "best.json")["commands"]
    assert all(text in output for text in ("Leaderboard", "0 (as given)", *commands.values()))

    for flag in (
        "tune.epochs=2",
        "model.dropout=0.2",
        "tune.spaces.optimizer=[('optim.lr','uniform',0.1,1)]",
    ):
        assert cli.run([*command, f"--workdir={workdir}", f"--config.{flag}"]) == 2
        assert (
            f"other settings: {flag.partition('=')[0].partition('s.optimizer')[0]}."
            in capsys.readouterr().err
        )
    assert cli.run([*command, f"--workdir={folder(workdir, 0)}"]) == 2
    assert "holds a training run" in capsys.readouterr().err


def test_a_refused_search_does_not_block_its_folder(tmp_path):
    with pytest.raises(InputError, match="Did you mean accuracy"):
        searches.tune(tmp_path, settings={"monitor.metric": "acuracy"})
    best = searches.tune(tmp_path, settings={**SHORT, "monitor.metric": "accuracy", "tune.trials": 1})
    assert best["metric"] == "accuracy"


def faults(*names):
    return (("toy.fault", "choice", names),)


def test_failed_trials_are_recorded_and_the_search_goes_on(tmp_path):
    best = searches.tune(tmp_path, faults("nan", "memory", "bug", "nan score", "none"), {"tune.epochs": 2})
    trials = {row["toy.fault"]: row for row in table(tmp_path)}
    causes = {"nan": "Diverged", "memory": "Out of memory", "bug": "KeyError", "nan score": "never a finite"}
    for fault, cause in causes.items():
        assert (trials[fault]["state"], trials[fault]["value"]) == ("failed", "")
        assert cause in read(folder(tmp_path, trials[fault]["trial"]) / "trial.json")["error"]
    assert "no such layer" in (folder(tmp_path, trials["bug"]["trial"]) / "error.txt").read_text()
    assert (trials["none"]["state"], best["trial"]) == ("complete", 0)


def test_when_all_fail_the_exit_gives_the_cause(tmp_path, capsys):
    assert cli.run(searches.arguments(tmp_path, {"toy.fault": "nan", "tune.trials": 2})) == 1
    error = capsys.readouterr().err
    assert "All 2 trials" in error
    assert "non-finite" in error
    assert [row["state"] for row in table(tmp_path)] == ["failed"] * 2
    assert not (tmp_path / "best.json").exists()


def test_a_full_disk_and_a_bug_in_the_config_as_given_stop_the_search(tmp_path):
    with pytest.raises(RunError, match="disk is full"):
        searches.tune(tmp_path / "disk", faults("disk"), SHORT)
    assert read(folder(tmp_path / "disk", 1) / "trial.json")["state"] == "running"
    with pytest.raises(KeyError, match="no such layer"):
        searches.tune(tmp_path / "bug", settings={"toy.fault": "bug"})
    with pytest.raises(RunError, match="Out of memory"):
        searches.tune(tmp_path / "memory", settings={"toy.fault": "memory", "tune.trials": 1})


def test_a_trial_that_keeps_killing_the_process_is_given_up(tmp_path):
    workdir = tmp_path / "search"
    command = searches.arguments(workdir, {**SHORT, "tune.spaces.optimizer": faults("death")})
    statuses = [runs.Job.command(tmp_path / "output.txt", command).status() for _ in range(4)]
    assert statuses == [-9, -9, -9, 0]
    assert [row["state"] for row in table(workdir)] == ["complete", "failed"]


def test_a_small_space_is_tried_once_and_a_clash_fails_only_its_trial(tmp_path, capsys):
    space = (("toy.width", "choice", (8, 9)), ("toy.heads", "choice", (3, 2)))
    searches.tune(tmp_path, space, {**SHORT, "tune.trials": 9})
    states = sorted((row["toy.width"] + row["toy.heads"], row["state"]) for row in table(tmp_path))
    assert states == [("82", "complete"), ("83", "failed"), ("92", "failed"), ("93", "complete")]
    assert "no untried point left after 4 trials" in capsys.readouterr().out


def test_text_stays_text_and_keys_without_effect_are_reported(tmp_path, capsys):
    labels = ("=1+1", '-a, "b"\nc')
    searches.tune(tmp_path, (("toy.label", "choice", labels),), SHORT)
    assert {row["toy.label"] for row in table(tmp_path)} == {"plain", *(f"'{label}" for label in labels)}
    assert "Does this model read toy.label?" in capsys.readouterr().out


def test_a_higher_metric_wins_when_the_mode_is_max(tmp_path):
    settings = {"monitor.metric": "accuracy", "monitor.mode": "max", "tune.epochs": 2}
    best = searches.tune(tmp_path, (("optim.lr", "choice", (0.1,)),), settings)
    assert (best["trial"], table(tmp_path)[1]["state"]) == (1, "complete")
    assert best["value"] == max(runs.column(folder(tmp_path, 1), "val", "accuracy")) > best["first_value"]


def test_trials_that_differ_in_rate_and_decay_compile_once(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(tracing, "_shared", type(tracing._shared)())
    monkeypatch.setattr(
        "pipeline.compiler.codegen.compile_graph", lambda graph, *_, **__: compiled.append(graph) or graph
    )
    space = (("optim.lr", "log_uniform", 1e-3, 0.1), ("optim.weight_decay", "uniform", 0.0, 0.5))
    searches.tune(tmp_path, space, {**SHORT, "tune.trials": 3, "compile": "on"})
    assert all("Compiling graph 1" in (folder(tmp_path, n) / "log.txt").read_text() for n in range(3))
    assert len(compiled) == tracing.shared_graph_count() == 1
    assert len({row["value"] for row in table(tmp_path)}) == 3


def test_a_missing_ray_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"purestep\[ray\]"):
        searches.tune(tmp_path, settings={"tune.engine": "ray"})
