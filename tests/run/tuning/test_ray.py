"""Real Ray instances, each in a network namespace that has only loopback, where one can be made."""

import contextlib
import importlib.util
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests import runs
from tests.run.tuning import searches
from tests.run.tuning.searched import EPOCH_STEPS
from tests.run.tuning.searches import folder, read, table

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra `ray`")

MAIN = [sys.executable, str(runs.ROOT / "main.py")]
# Sets IFF_UP on `lo` with SIOCSIFFLAGS, and becomes the command.
RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])
"""
# A cluster with two CPUs, and beside it the command, which is told only its address.
WITH_CLUSTER = """
import os, subprocess, sys
from pipeline.run.tuning import ray_start
environment = {**os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
with ray_start.connected(""):
    import ray
    address = ray.get_runtime_context().gcs_address
    status = subprocess.call([*sys.argv[1:], f"--config.tune.address={address}"], env=environment)
    print("The cluster has", ray.cluster_resources()["CPU"], "CPUs.")
sys.exit(status)
"""
LOOPBACK_IN_PROC = ("0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000")


def namespace():
    prefix = ["unshare", "--map-root-user", "--net", sys.executable, "-c", RAISE_LOOPBACK]
    works = shutil.which("unshare") and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    return prefix if works else []


class Confined:
    def __init__(self, command, environment, output):
        self._output, self._family = output, set()
        with output.open("w") as file:
            self.process = psutil.Popen(
                [*namespace(), *command],
                env=environment,
                cwd=runs.ROOT,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._output.read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + 900
        while not condition():
            assert self.process.poll() is None or condition(), self.output
            assert time.monotonic() < deadline, self.output
            with contextlib.suppress(psutil.NoSuchProcess):
                self._family.update(self.process.children(recursive=True))
            time.sleep(0.2)

    def status(self):
        self.wait_until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def listening_addresses(self):
        """Those of its processes' listening sockets, as /proc writes them."""
        sockets = set()
        for member in (self.process, *self._family):
            for descriptor in Path(f"/proc/{member.pid}/fd").glob("*"):
                with contextlib.suppress(OSError):
                    sockets.add(str(descriptor.readlink()))
        tables = Path(f"/proc/{self.process.pid}/net").glob("tcp*")
        rows = [line.split() for path in tables for line in path.read_text().splitlines()[1:]]
        return {
            row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
        }

    def kill(self):
        for member in (self.process, *self._family):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait()


@pytest.fixture
def start(tmp_path):
    """Starts commands. Afterwards it checks that none of their processes tried an outward address."""
    started, addresses = [], tmp_path / "addresses.txt"
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short:  # For socket paths.

        def start(command, cpus, **variables):
            environment = {
                **os.environ,
                "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent / "loopback"), str(runs.ROOT)]),
                "ADDRESS_LOG": str(addresses),
                "TMPDIR": short,
                "RAY_OVERRIDE_RESOURCES": f'{{"CPU": {cpus}}}',
                "RAY_memory_monitor_refresh_ms": "0",  # Other programs' memory must not end a trial.
                "RAY_worker_niceness": "0",  # Or other tests would starve the trials.
                **variables,
            }
            started.append(Confined(command, environment, tmp_path / f"output{len(started)}.txt"))
            return started[-1]

        yield start
        for job in started:
            job.kill()
    lines = addresses.read_text().splitlines()
    assert lines
    assert [line for line in lines if not line.startswith("loopback")] == []


def test_a_killed_local_search_resumes(start, tmp_path):
    workdir, settings = tmp_path / "search", {"tune.engine": "ray", "tune.grace_epochs": 2, "tune.trials": 7}
    command = [*MAIN, *searches.arguments(workdir, settings)]
    job = start(command, cpus=1, **searches.gate(tmp_path, workdir, 2)[1])
    job.wait_until(lambda: searches.has_saved(workdir, 2))
    if sys.platform == "linux":
        assert set() < job.listening_addresses() <= set(LOOPBACK_IN_PROC)
    job.kill()
    before = [searches.stamps(workdir, trial) for trial in range(2)]

    job = start(command, cpus=1)
    assert job.status() == 0, job.output
    assert [searches.stamps(workdir, trial) for trial in range(2)] == before
    assert f"Resuming from step {EPOCH_STEPS}" in (folder(workdir, 2) / "log.txt").read_text()
    rows, at_rung = table(workdir), []
    assert (len(rows), {row["state"] for row in rows}) == (7, {"complete", "pruned"})
    for row in rows:
        run = folder(workdir, row["trial"])
        assert float(row["value"]) == read(run / "results.json")["val"]["loss"]
        assert int(row["steps"]) == EPOCH_STEPS * (4 if row["state"] == "complete" else 2)
        assert bool(row["optim.momentum"]) == (row["optim.name"] == "sgd")
        # Ray's rule, over the trials from before the kill too: within the best third of the earlier ones.
        loss = runs.column(run, "val", "loss")[1]
        assert (row["state"] == "complete") == (not at_rung or loss <= np.percentile(at_rung, 100 / 3))
        at_rung.append(loss)
    best = read(workdir / "best.json")
    again = searches.run_printed(best["commands"]["reproduce"], tmp_path / "again")
    assert again["val"]["loss"] == pytest.approx(best["value"], rel=1e-6)  # This process has its own threads.
    assert not list(workdir.rglob("*.pkl"))


def test_a_signal_leaves_the_running_trial_to_either_engine(start, tmp_path):
    workdir = tmp_path / "search"
    gate, environment = searches.gate(tmp_path, workdir, 0)
    job = start(
        [*MAIN, *searches.arguments(workdir, {"tune.engine": "ray", "tune.trials": 2})], 1, **environment
    )
    job.wait_until(lambda: searches.has_saved(workdir, 0))
    job.process.send_signal(signal.SIGTERM)
    assert job.status() == 75, job.output
    assert "To resume" in job.output
    assert {row["state"] for row in table(workdir)} == {"running"}
    gate.unlink()

    searches.tune(workdir, settings={"tune.trials": 2})
    assert table(workdir)[0]["state"] == "complete"
    assert "Resuming from step" in (folder(workdir, 0) / "log.txt").read_text()


def test_a_cluster_by_address_outlives_the_search_and_its_failed_trials(start, tmp_path):
    workdir, space = tmp_path / "search", [("toy.fault", "choice", ["nan", "death", "none"])]
    settings = {"tune.engine": "ray", "tune.epochs": 1, "tune.spaces.optimizer": space}
    command = [sys.executable, "-c", WITH_CLUSTER, *MAIN, *searches.arguments(workdir, settings)]
    job = start(command, cpus=2, RAY_AUTH_TOKEN=secrets.token_hex(16))
    assert job.status() == 0, job.output
    assert "The cluster has 2.0 CPUs." in job.output
    states = {row["toy.fault"]: row["state"] for row in table(workdir)}
    assert states == {"": "complete", "none": "complete", "nan": "failed", "death": "failed"}
    assert "Diverged" in job.output
    assert "worker died" in job.output


def test_an_address_where_nothing_listens_is_reported(start, tmp_path):
    address = f"127.0.0.1:{runs.free_port()}"
    job = start(
        [*MAIN, *searches.arguments(tmp_path / "search", {"tune.engine": "ray", "tune.address": address})], 1
    )
    assert job.status() == 1
    assert f"No Ray cluster could be joined at config.tune.address={address}" in job.output
    assert "Traceback" not in job.output
