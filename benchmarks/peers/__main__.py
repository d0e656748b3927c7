"""purestep against its peers, on the same models, batches and optimizer settings.

    python -m benchmarks.peers --data=DATA [--models=narrow,kie] [--routes=plain,jax] [--config.KEY=VALUE]

Each route has a process of its own, and they take turns, round by round. The bare steps are timed first, from
empty compiler caches, and must reach the same losses; then the whole loops. It uses a GPU if there is one.
"""

import dataclasses
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from absl import app, flags, logging

from benchmarks.peers import arithmetic, report, routes, workloads
from benchmarks.peers.pacing import Job, interleave
from benchmarks.peers.routes import OURS, ROUTES
from benchmarks.peers.workloads import MODELS, Workload
from pipeline.cli import take_overrides
from pipeline.run.processes import launch

CLOCKS = {"seconds": time.perf_counter, "cpu_seconds": time.process_time}

DATA = flags.DEFINE_string(
    "data", None, "The folder that holds sgg/vrd, kie/sroie and the rest.", required=True
)
NAMES = flags.DEFINE_list("models", list(MODELS), "The models to measure.")
CHOSEN = flags.DEFINE_list("routes", list(ROUTES), "The routes to measure.")
ROUNDS = flags.DEFINE_integer("rounds", 5, "Timed rounds.", lower_bound=1)
BATCHES = flags.DEFINE_integer("batches", None, "Steps in a round. By default, by the model.", lower_bound=2)
LOOPS = flags.DEFINE_bool("loops", True, "Also times the whole loops.")
CACHES = flags.DEFINE_string(
    "caches", None, "Keeps the compiler caches here, so that a second run starts warm."
)
CLOCK = flags.DEFINE_enum("clock", "seconds", list(CLOCKS), "On a busy machine, use one thread's CPU time.")


def measure(workload: Workload, caches: Path) -> report.Measured:
    config = workload.config(compile=False)
    names = CHOSEN.value
    first_users = {ROUTES[name].cache: name for name in reversed(names)}
    cold = [name for cache, name in first_users.items() if not (caches / cache).exists()]
    # This also fills the task's feature cache, which no route should pay for alone.
    step_flops = arithmetic.flops_per_step(workload)

    def job(name: str, route: Callable[..., None], *arguments: Any) -> Job:
        train = partial(route, name, workload, *arguments)
        return Job(train, workload.model.batches, caches / (ROUTES[name].cache or name))

    steps = interleave({name: job(name, routes.train, False) for name in names}, workload.rounds)
    measured = report.Measured(workload.model.batches, config.data.batch_size, CLOCK.value, steps, cold)
    measured.step_flops = step_flops
    device, clock = launch.choose_device(config.device), CLOCKS[CLOCK.value]
    measured.best_flops = arithmetic.best_flops_per_second(device, config.precision, clock)
    if LOOPS.value:
        measured.loading_seconds = workloads.loading_seconds(workload)
        jobs: dict[str, Job] = {}
        for name in (name for name in steps if name != "jax"):
            if name in OURS:
                jobs[f"{name} step"] = job(name, routes.step_of_the_loop)
            jobs[name] = job(name, routes.train, True)
        loops = interleave(jobs, workload.rounds)
        measured.loop_steps = {name: loops.pop(f"{name} step") for name in OURS if f"{name} step" in loops}
        measured.loops = loops
    return measured


def main(overrides: list[tuple[str, str | None]], stray: list[str]) -> int:
    logging.set_verbosity(logging.WARNING)
    if unknown := [*stray[1:], *(set(NAMES.value) - set(MODELS)), *(set(CHOSEN.value) - set(ROUTES))]:
        raise app.UsageError(f"Unknown: {unknown}. The models are {list(MODELS)}, the routes {list(ROUTES)}.")
    machine = (
        torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} threads"
    )
    print(f"torch {torch.__version__}, {machine}, load {os.getloadavg()[0]:.1f}")
    agree = True
    for name in NAMES.value:
        model = dataclasses.replace(MODELS[name], batches=BATCHES.value or MODELS[name].batches)
        with tempfile.TemporaryDirectory() as scratch:
            caches = Path(CACHES.value or scratch).absolute() / name
            measured = measure(Workload(model, Path(DATA.value).absolute(), overrides, ROUNDS.value), caches)
        gap = report.loss_gap(measured.steps)
        print(f"\n### {name}: {model.config} on {model.folder}\n")
        if gap > report.LOSS_TOLERANCE:
            agree = False
            print("The routes do not reach the same losses, so their speeds cannot be compared:")
            print(
                *(f"{route}: {[one.loss for one in rounds]}" for route, rounds in measured.steps.items()),
                sep="\n",
            )
            continue
        print(report.table(measured), "", *report.comparisons(measured), sep="\n")
        flops = (
            f"{measured.step_flops / 1e9:.2f} GFLOP a step, at best {measured.best_flops / 1e9:.0f} GFLOP/s"
        )
        print(f"The losses agree to {gap:.0e}. {flops}.", flush=True)
    return 0 if agree else 1


if __name__ == "__main__":
    config_overrides, arguments = take_overrides(sys.argv)
    app.run(partial(main, config_overrides), argv=arguments)
