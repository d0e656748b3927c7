"""Runs one route as a process of its own, and times it from its start to its exit."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.runs.job import Settings
from benchmarks.workloads import ROOT, Overrides, Workload
from pipeline.run.processes import launch

# What the loop tells glibc while it trains.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20)}


@dataclass(frozen=True)
class Outcome:
    seconds: float
    scores: list[float]
    """The monitored metric at each evaluation."""
    compiled: bool


@dataclass(frozen=True)
class Caches:
    features: Path
    compiler: Path

    @property
    def environment(self) -> dict[str, str]:
        self.compiler.mkdir(parents=True, exist_ok=True)
        # Inductor keeps its precompiled headers under TMPDIR.
        compiler = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], str(self.compiler))
        return {"PURESTEP_CACHE": str(self.features), **compiler}


def run_ours(config: str, overrides: Overrides, caches: Caches, checkout: Path = ROOT) -> Outcome:
    flags = [f"--config.{key}" if text is None else f"--config.{key}={text}" for key, text in overrides]
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder) / "run"
        command = ["main.py", f"--config={config}", f"--workdir={run}", *flags]
        seconds, output = _timed(command, checkout, caches.environment)
        metric = json.loads((run / "config.json").read_text())["config"]["monitor"]["metric"]
        rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        scores = [row[metric] for row in rows if row["split"] == "val"]
    return Outcome(seconds, scores, ", compiled, " in output)


def run_peer(route: str, compile: bool, name: str, workload: Workload, caches: Caches) -> Outcome:
    config = workload.config()
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(
            model=name,
            data=str(workload.data) if workload.data else None,
            overrides=list(workload.overrides),
            folder=folder,
            device=str(launch.choose_device(config.device)),
            precision=config.precision,
            steps=config.train.steps,
            eval_every=config.train.eval_every,
            log_every=config.train.log_every,
            batch_size=config.data.batch_size,
            dropout=config.model.dropout,
            **{key: config.optim[key] for key in ("lr", "eps", "weight_decay", "clip_norm")},
        )
        arguments = [route, "on" if compile else "off", json.dumps(dataclasses.asdict(settings))]
        command = ["-m", "benchmarks.runs.peers", *arguments]
        seconds, output = _timed(command, ROOT, caches.environment | ALLOCATOR)
    return Outcome(seconds, json.loads(output.splitlines()[-1]), compile)


def _timed(arguments: list[str], checkout: Path, variables: dict[str, str]) -> tuple[float, str]:
    environment = {**os.environ, "PYTHONPATH": str(checkout), **variables}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=checkout, env=environment, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return seconds, done.stdout
