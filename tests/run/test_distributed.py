"""Real processes on loopback."""

import datetime
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
import torch.distributed as dist

import pipeline
from pipeline import cli
from pipeline.run.processes import launch
from pipeline.run.store.rundir import RunDir
from tests import parallel_jobs, runs
from tests.helpers import assert_close, assert_same
from tests.runs import ROOT, TOY, Job, flags, last_tensors, rows, run_ranks, start_ranks

COMPARABLE = {
    "model.dropout": 0.0,
    "optim.name": "sgd",
    "optim.ema_decay": 0.9,
    "train.accum_steps": 2,
    "data.batch_size": 14,
    "parallel.sync_batchnorm": True,
    "parallel.shard_optimizer": True,
}
SLOW_DATA = {rank: {"TOY_SLEEP": "0.01"} for rank in range(2)}


def command(workdir, settings=None, config=TOY):
    return [config, f"--workdir={workdir}", *flags(COMPARABLE | (settings or {}))]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("alone")
    assert cli.run(command(workdir)) == 0
    return workdir


def assert_close_run(workdir, expected):
    assert_close(last_tensors(workdir), last_tensors(expected), atol=1e-5)
    assert rows(workdir) == [pytest.approx(row, abs=1e-5) for row in rows(expected)]


@pytest.mark.parametrize("size", [2, 3])
def test_steps_on_several_processes_match_one(tmp_path, size):
    names = [name for name in parallel_jobs.CASES if size == 2 or name != "inductor"]
    run_ranks(tmp_path, size, parallel_jobs.run_cases, tmp_path, names)
    by_rank = [torch.load(tmp_path / f"{rank}.pt") for rank in range(size)]
    for name in names:
        optimizer, _, sharded, poisoned_step = parallel_jobs.CASES[name]
        expected, whole = parallel_jobs.ten_steps(optimizer, None, pipeline.DataParallel(), poisoned_step)
        tensors, held = by_rank[0][name][0], sum(own[name][1] for own in by_rank)
        assert_close(tensors, expected, atol=1e-5, rtol=0)
        assert_same(by_rank[-1][name][0], tensors)
        assert tensors["counters.nonfinite"] == (poisoned_step is not None)
        assert held == (whole + size - 1 if sharded else size * whole)  # The one scalar stays whole.


def test_the_loop_on_three_processes_matches_one_and_only_rank_0_speaks(tmp_path, alone):
    jobs = run_ranks(tmp_path, 3, cli.run, command(tmp_path / "run"))
    assert_close_run(tmp_path / "run", alone)
    assert ["Results at step" in job.output for job in jobs] == [True, False, False]


def test_evaluation_and_prediction_are_identical_on_any_number_of_processes(tmp_path, alone):
    def commands(output):
        opened = [TOY, f"--workdir={alone}", "--config.data.eval_batch_size=2"]
        return [
            ["--mode=eval", *opened, f"--output={output / 'many'}"],
            ["--mode=eval", *opened, f"--output={output / 'few'}", "--config.toy.val_examples=1"],
            [
                "--mode=predict",
                *opened,
                f"--output={output}",
                f"--data={tmp_path}",
                "--config.predict.pictures=5",
            ],
        ]

    def written(output):
        return {path.relative_to(output): path.read_bytes() for path in output.rglob("*") if path.is_file()}

    assert [cli.run(arguments) for arguments in commands(tmp_path / "one")] == [0, 0, 0]
    run_ranks(tmp_path, 3, parallel_jobs.commands, *commands(tmp_path / "three"))
    assert written(tmp_path / "three") == written(tmp_path / "one")
    assert len(written(tmp_path / "one")) == 10


@pytest.mark.parametrize(("config", "settings"), [("toy", {}), ("recurrent", {"data.batch_size": 12})])
def test_a_run_moves_from_two_processes_to_three_to_one(tmp_path, config, settings):
    def until(workdir, steps):
        quiet = {"train.steps": steps, "train.eval_every_epochs": 0, "optim.horizon": 12}
        return command(workdir, settings | quiet, f"--config={ROOT / 'tests' / config}.py")

    run_ranks(tmp_path, 2, cli.run, until(tmp_path / "moved", 4))
    run_ranks(tmp_path, 3, cli.run, until(tmp_path / "moved", 8))
    assert cli.run(until(tmp_path / "moved", 12)) == cli.run(until(tmp_path / "fixed", 12)) == 0
    assert_close(last_tensors(tmp_path / "moved"), last_tensors(tmp_path / "fixed"), atol=1e-5)


def test_a_signal_to_one_process_stops_all_at_one_step_and_resuming_is_exact(tmp_path):
    settings = {"model.dropout": 0.2, "parallel.sync_batchnorm": False, "train.steps": 60}
    run_ranks(tmp_path, 2, cli.run, command(tmp_path / "whole", settings))
    workdir = tmp_path / "run"
    jobs = start_ranks(tmp_path, 2, cli.run, command(workdir, settings), environments=SLOW_DATA)
    assert jobs[0].wait_until(
        lambda: "step 2/60" in (workdir / "log.txt").read_text() if (workdir / "log.txt").exists() else False
    )
    os.kill(jobs[1].process.pid, signal.SIGTERM)
    assert [job.status() for job in jobs] == [75, 75]
    assert 2 <= RunDir(workdir).steps()[-1] < 60
    run_ranks(tmp_path, 2, cli.run, command(workdir, settings))
    assert_same(last_tensors(workdir), last_tensors(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGKILL, "another process ended"), (signal.SIGSTOP, "stopped answering")]
)
def test_a_lost_process_ends_the_job(tmp_path, number, message):
    settings = {"train.steps": 100000, "parallel.timeout_seconds": 20 if number == signal.SIGSTOP else 600}
    arguments = command(tmp_path / "run", settings | {"monitor.metric": "none", "compile": "off"})
    jobs = start_ranks(tmp_path, 2, cli.run, arguments, environments=SLOW_DATA)
    try:
        metrics = tmp_path / "run" / "metrics.jsonl"
        assert jobs[0].wait_until(lambda: metrics.exists() and metrics.stat().st_size)
        jobs[1].signal_group(number)
        assert jobs[0].status() == 1
    finally:
        jobs[1].process.kill()
    assert message in jobs[0].output
    assert "Traceback" not in jobs[0].output


def open_a_channel_without(lost):
    group, _ = launch.init_distributed()
    dist.barrier()
    if group.rank == lost:
        os._exit(0)
    with pytest.raises(pipeline.RunError, match="another process"), launch.explaining_lost_peers(group):
        dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=1))
    os._exit(0)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_process_that_is_lost_while_a_channel_opens_is_blamed(tmp_path, lost):
    run_ranks(tmp_path, 2, open_a_channel_without, lost)


def test_bad_data_on_one_process_ends_the_job_with_its_cause(tmp_path):
    bad = {1: {"TOY_BAD_RECORD": "7"}}
    jobs = start_ranks(
        tmp_path, 2, cli.run, command(tmp_path / "run", {"train.steps": 200}), environments=bad
    )
    assert [job.status() for job in jobs] == [1, 2]
    assert "Error on rank 1: points.txt, record 7" in jobs[1].output


def test_a_batch_too_small_to_share_is_refused(tmp_path):
    jobs = start_ranks(tmp_path, 2, cli.run, command(tmp_path / "run", {"data.batch_size": 3}))
    assert [job.status() for job in jobs] == [2, 2]
    assert "Use at least 4" in jobs[0].output


def test_launch_from_slurm_variables_alone(tmp_path, alone):
    job = {
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    job["SLURM_STEP_NODELIST"] = "127.0.0.[1-2]"
    ranks = [{**job, "SLURM_PROCID": str(rank), "SLURM_LOCALID": "0"} for rank in range(2)]
    jobs = [
        Job.command(tmp_path / f"out{i}", command(tmp_path / "run"), environment=own)
        for i, own in enumerate(ranks)
    ]
    assert [job.status() for job in jobs] == [0, 0]
    assert "x 2 processes" in jobs[0].output
    assert_close_run(tmp_path / "run", alone)


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("a", "a"), ("gpu[03-05,09],cpu1", "gpu03"), ("x1,y[2-3]", "x1"), ("r[1-2]n[07,9]", "r1n07")],
)
def test_first_host(nodes, host):
    assert launch.first_host(nodes) == host


def test_a_batch_script_without_srun_is_one_process():
    script = {
        "SLURM_JOB_ID": "7",
        "SLURM_NTASKS": "8",
        "SLURM_PROCID": "0",
        "SLURM_NODEID": "0",
        "SLURM_SUBMIT_DIR": "/",
    }
    assert launch.read_launch(script | {"SLURM_JOB_NODELIST": "a"}).group.size == 1


def test_torchrun_restarts_a_killed_job_and_it_resumes(tmp_path, alone):
    workdir = tmp_path / "run"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={runs.free_port()}", "--local-addr=127.0.0.1"]
    arguments = [*launcher, str(ROOT / "main.py"), *command(workdir, {"checkpoint.every": 2})]
    environment = os.environ | {"TOY_SLEEP": "0.08", "GLOO_SOCKET_IFNAME": "lo"}
    with (tmp_path / "out").open("w") as output:
        agent = psutil.Popen(arguments, env=environment, stdout=output, stderr=subprocess.STDOUT)
    while not RunDir(workdir).steps() and agent.poll() is None:
        psutil.wait_procs([agent], timeout=0.05)
    next(child for child in agent.children() if child.environ().get("RANK") == "1").kill()
    assert agent.wait(240) == 0, (tmp_path / "out").read_text()
    assert "Resuming from step" in (workdir / "log.txt").read_text()
    assert_close_run(workdir, alone)
    assert json.loads((workdir / "results.json").read_text())["step"] == 12
