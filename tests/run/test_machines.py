"""What a machine or a launcher does to a run: closed pipes, dead workers, full memory, SLURM and NCCL."""

import gc
import multiprocessing
import os
import signal
import sys
import types
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist

import pipeline
from pipeline import cli
from pipeline.run.config import config_files
from pipeline.run.feed.workers import run_jobs
from pipeline.run.processes import launch
from pipeline.run.store.rundir import RunDir
from pipeline.tasks.sgg import batches
from tests import toy
from tests.runs import ROOT, TOY, Job, flags, free_port, run_ranks, train, with_task


def train_into_a_pipe_that_closes(workdir, prints):
    read_end, write_end = os.pipe()
    os.dup2(write_end, 1)
    calls = []

    def loss_fn(model, batch):
        calls.append(model.training)
        if sum(calls) == 3 and model.training:
            os.close(read_end)
        if prints:
            print("A user's own line.", flush=True)
        return toy.loss_fn(model, batch)

    train(workdir, {}, with_task(loss_fn=lambda task: loss_fn))


@pytest.mark.parametrize(("prints", "step"), [(False, 4), (True, 3)])
def test_a_closed_output_saves_and_stops(tmp_path, prints, step):
    job = Job(tmp_path / "out", train_into_a_pipe_that_closes, tmp_path / "run", prints)
    assert (job.status(), job.output) == (75, "")
    assert RunDir(tmp_path / "run").steps() == [step]


def test_under_nohup_a_hang_up_changes_nothing(tmp_path):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(tmp_path, on_evaluation=lambda *_: os.kill(os.getpid(), signal.SIGHUP))["step"] == 12
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_a_killed_worker_gets_a_few_lines(tmp_path):
    settings = {"data.num_workers": 1, "train.steps": 10**6, "data.val": "none", "compile": "off"}
    job = Job.command(tmp_path / "out", [TOY, f"--workdir={tmp_path / 'run'}", *flags(settings)])
    assert job.wait_until(lambda: "step 2/" in job.output)
    for worker in psutil.Process(job.process.pid).children():
        worker.kill()
    assert job.status() == 1
    assert "lower data.num_workers" in job.output
    assert "Traceback" not in job.output


@pytest.mark.parametrize("exhaust", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_so_does_running_out_of_memory(tmp_path, monkeypatch, capsys, exhaust):
    config = with_task(loss_fn=lambda task: lambda model, batch: exhaust())
    monkeypatch.setattr(config_files, "load_config", lambda spec: config)
    assert cli.run([TOY, f"--workdir={tmp_path}"]) == 1
    assert capsys.readouterr().err.startswith("Error: Out of memory.")


def test_workers_start_whatever_the_default_way_of_starting_processes_is():
    previous, offset = multiprocessing.get_start_method(), 10
    multiprocessing.set_start_method("forkserver", force=True)  # As in Python 3.14.
    try:
        assert list(run_jobs(lambda number: number + offset, range(2), workers=1)) == [10, 11]
    finally:
        multiprocessing.set_start_method(previous, force=True)


def join_and_leave():
    launch.init_distributed("cpu")
    world = weakref.ref(dist.group.WORLD)
    launch.leave()
    gc.collect()
    return 0 if world() is None else 1


def test_no_process_group_outlives_leaving(tmp_path):
    run_ranks(tmp_path, 2, join_and_leave)


def plan_under_srun(folder):
    def stop(scenes, sampling, batch_size, buckets):
        sys.exit(batch_size)

    batches.plan_layout = stop
    released = ROOT / "tests" / "fixtures" / "format_1" / "sgg"
    train(folder, {"data.root": str(released / "data")}, pipeline.stored_config(released / "run"))


def test_under_srun_a_task_plans_its_buckets_for_one_processs_share(tmp_path):
    step = {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "GLOO_SOCKET_IFNAME": "lo"}
    step |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    jobs = [
        Job(
            tmp_path / f"out{rank}",
            plan_under_srun,
            tmp_path / "run",
            environment=step | {"SLURM_PROCID": rank},
        )
        for rank in "01"
    ]
    assert [job.status() for job in jobs] == [2, 2], jobs[0].output  # Of a batch of 4.


@pytest.mark.parametrize(
    ("name", "step", "more", "size"),
    [
        pytest.param("bash", "0", {"SLURM_PTY_PORT": "1"}, 1, id="srun --pty bash"),
        pytest.param("interactive", "4294967290", {"SLURM_PTY_PORT": "1"}, 1, id="salloc's shell"),
        pytest.param("interactive", "0", {"SLURM_PTY_PORT": "1"}, 4, id="srun in salloc's shell"),
        pytest.param("bash", "1", {"SLURM_PTY_PORT": "1"}, 4, id="srun in srun --pty bash"),
        pytest.param("bash", "0", {}, 4, id="srun bash -c"),
    ],
)
def test_an_interactive_shell_is_one_process(monkeypatch, name, step, more, size):
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_STEP_NODELIST": "a"}
    assert launch.read_launch(job | more | {"SLURM_JOB_NAME": name, "SLURM_STEP_ID": step}).group.size == size


@pytest.mark.parametrize(
    ("text", "blames_another"),
    [
        ("NCCL error in: NCCLUtils.cpp, invalid usage\nLast error:\nDuplicate GPU detected", False),
        (
            "NCCL error: unhandled system error\nError while creating shared memory segment /dev/shm/nccl",
            False,
        ),
        ("NCCL error: remote process exited or there was a network error", True),
    ],
)
def test_an_nccl_error_keeps_its_cause(text, blames_another):
    with (
        pytest.raises(pipeline.RunError) as caught,
        launch.explaining_lost_peers(pipeline.DataParallel(0, 2)),
    ):
        raise RuntimeError(text)
    assert text.splitlines()[-1] in str(caught.value)
    assert ("another process ended" in str(caught.value)) == blames_another


def test_a_process_that_stops_while_gloo_connects_is_blamed():
    with (
        pytest.raises(pipeline.RunError, match="another process stopped answering"),
        launch.explaining_lost_peers(pipeline.DataParallel(0, 2)),
    ):
        raise RuntimeError("Gloo connectFullMesh failed with [pair.h:311] Connect timeout [none]")


def join_on_one_gpu():
    dist.init_process_group("gloo")
    launch.choose_device = lambda name: torch.device("cuda", 0)
    launch.exchange.host_group = lambda: dist.group.WORLD
    dist.get_backend = lambda *_: "nccl"
    torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(uuid="the only one")
    with pytest.raises(pipeline.InputError, match="Ranks 0, 1 would share a GPU"):
        launch.init_distributed()


def test_processes_that_would_share_a_gpu_are_refused(tmp_path):
    run_ranks(tmp_path, 2, join_on_one_gpu)


@pytest.mark.parametrize(
    ("key", "during"), [("on", (True, True)), ("off", (False, False)), ("auto", (False, True))]
)
def test_tf32_is_set_for_the_run_alone(tmp_path, key, during):
    def allowed():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    seen = set()
    train(tmp_path, {"tf32": key, "train.steps": 1}, on_evaluation=lambda *_: seen.add(allowed()))
    assert (seen, allowed()) == ({during}, (False, True))
