"""One trial inside a Ray worker. Import it only within `ray_start.connected`."""

import dataclasses
import os
import sys
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict
from ray import cloudpickle, tune

from pipeline.core.errors import InputError, RunError
from pipeline.run.store.rundir import RunDir
from pipeline.run.tuning import running
from pipeline.run.tuning.ledger import RECORD, Outcome

_LOCK_WAIT_SECONDS = 120


@dataclass(frozen=True)
class Job:
    """What the driver sends. The config stays packed until the worker can import what it refers to."""

    number: int
    folder: Path
    verdicts: Path
    packed_config: bytes
    import_path: list[str]
    cwd: Path
    home: str | None
    """The user's home, where a local Ray has been given a scratch one. Caches and weights are under it."""

    def verdict(self, step: int) -> Path:
        """The file by which the driver prunes. Each name is looked up once, so NFS has cached nothing."""
        return self.verdicts / f"pruned-{self.number}-{step}"


def pack(config: ConfigDict) -> bytes:
    # No worker can import a config file by name, so the code that it defines travels whole.
    for name, module in list(sys.modules.items()):
        if name.startswith("purestep_config_"):
            cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(config)
    except Exception as error:
        raise InputError(f"config.task, or another key, cannot be sent to Ray's workers: {error}") from error


def trainable(parameters: Mapping[str, Any]) -> None:
    """Reports each evaluation, and last the outcome or the error that must end the search."""
    try:
        ending: dict[str, Any] = {"outcome": dataclasses.astuple(_run(parameters["job"]))}
    except (InputError, RunError, OSError) as error:
        ending = {"fatal": str(error), "of_input": isinstance(error, InputError)}
    except Exception:
        ending = {"fatal": traceback.format_exc(), "of_input": False}
    tune.report(ending)


def _run(job: Job) -> Outcome:
    if not (job.folder / RECORD).exists():
        raise InputError(
            f"A Ray worker cannot see {job.folder}. Put --workdir on storage that all nodes share."
        )
    if job.home:
        os.environ["HOME"] = job.home
    if job.cwd.is_dir():
        os.chdir(job.cwd)
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    sys.path.extend(entry for entry in job.import_path if entry not in sys.path)
    config = cloudpickle.loads(job.packed_config)
    config.log.progress = False
    torch.set_num_threads(config.tune.cpus_per_trial)
    _wait_until_free(job.folder)

    def on_evaluation(step: int, value: float) -> bool:
        tune.report({"step": step, "value": value})  # Returns once the driver has judged it.
        return job.verdict(step).exists()

    return running.run_trial(config, job.folder, on_evaluation, as_given=job.number == 0)


def _wait_until_free(folder: Path) -> None:
    """On a cluster, the worker of a killed search outlives it for a moment."""
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while True:
        try:
            with RunDir(folder).locked():
                return
        except InputError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)
