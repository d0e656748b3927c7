"""Starts runs, in this process or in real ones, and reads what they leave."""

import dataclasses
import faulthandler
import json
import multiprocessing
import os
import resource
import signal
import socket
import sys
import time
from pathlib import Path

import pipeline
from pipeline import cli
from pipeline.run.config import config_files
from pipeline.run.store import checkpoints
from pipeline.run.store.rundir import RunDir
from tests import toy

ROOT = Path(__file__).resolve().parents[1]
TOY = f"--config={ROOT / 'tests' / 'toy.py'}"
EVERY_STEP = {"train.log_every": 1, "train.steps": 6, "data.val": "none"}
TIMED = (
    "examples_per_second",
    "flops_per_second",
    "data_wait",
    "peak_memory_mb",
    "peak_reserved_mb",
    "eta_seconds",
    "total_seconds",
)

# Forking from a server that has imported the libraries saves several seconds a process.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["torch", "torch._dynamo", "orbax.checkpoint", "torch.utils.tensorboard"])


def configured(settings, config=None):
    """A config with dotted keys set."""
    config = config or toy.get_config()
    for key, value in settings.items():
        section, name = config_files.locate_key(config, key)
        section[name] = value
    return config


def with_task(**changes):
    """The toy config, with some fields of its task replaced by functions of that task."""

    def build(config, request):
        task = toy.build_task(config, request)
        return dataclasses.replace(task, **{name: change(task) for name, change in changes.items()})

    config = toy.get_config()
    config.task = build
    return config


def train(workdir, settings=None, config=None, **options):
    return pipeline.train(configured(settings or {}, config), workdir, **options)


def train_shipped(name, workdir, settings):
    """Trains a task's demo with other settings, and leaves its test split unscored."""
    train(workdir, settings, config_files.load_config(name), val_only=True)


def flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def rows(workdir, split=None):
    """metrics.jsonl without what depends on the clock."""
    lines = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    return [
        {k: v for k, v in row.items() if k not in TIMED} for row in lines if split in (None, row["split"])
    ]


def column(workdir, split, name):
    return [row[name] for row in rows(workdir, split)]


def last_tensors(workdir):
    return checkpoints.find(RunDir(workdir), "last").tensors


def _child(fn, arguments, environment, output, max_file_bytes):
    os.setsid()
    faulthandler.enable()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # For loader workers, as in a user's process.
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    if max_file_bytes:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    sys.exit(fn(*arguments))


class Job:
    """`fn(*arguments)` in a process, and process group, of its own."""

    def __init__(self, output, fn, *arguments, environment=None, max_file_bytes=None):
        self._output = output
        self.process = _forks.Process(
            target=_child, args=(fn, arguments, environment or {}, output, max_file_bytes)
        )
        self.process.start()

    @classmethod
    def command(cls, output, arguments, **options):
        return cls(output, cli.run, arguments, **options)

    @property
    def output(self):
        return self._output.read_text() if self._output.exists() else ""

    def wait_until(self, condition, seconds=240):
        """Whether the condition came true before the process ended."""
        deadline = time.monotonic() + seconds
        while not condition():
            if not self.process.is_alive():
                return bool(condition())
            if time.monotonic() > deadline:
                self.signal_group(signal.SIGKILL)
                raise TimeoutError(self.output)
            time.sleep(0.002)
        return True

    def signal_group(self, number):
        os.killpg(self.process.pid, number)

    def status(self):
        self.wait_until(lambda: False)
        return self.process.exitcode


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(folder, size, fn, *arguments, environments=None):
    """Real processes that find each other on loopback through torchrun's variables."""
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    jobs = []
    for rank in range(size):
        own = {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(size),
            **(environments or {}).get(rank, {}),
        }
        jobs.append(Job(folder / f"rank{rank}.txt", fn, *arguments, environment=common | own))
    return jobs


def run_ranks(folder, size, fn, *arguments, **options):
    jobs = start_ranks(folder, size, fn, *arguments, **options)
    assert [job.status() for job in jobs] == [0] * size, "\n".join(job.output for job in jobs)
    return jobs
