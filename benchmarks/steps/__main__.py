"""The training step alone, on the same model, batches and optimizer settings by every route.

    python -m benchmarks.steps [--data=DATA] [--models=narrow] [--routes=plain,jax] [--config.KEY=VALUE]

Each route has a process of its own, and they take turns, round by round. They start from empty compiler
caches, and must reach the same losses, so there is no dropout. It uses a GPU if there is one.
"""

import dataclasses
import sys
import tempfile
from functools import partial
from pathlib import Path

from absl import app, flags

from benchmarks import timing
from benchmarks.steps import report, routes
from benchmarks.steps.pacing import Job, interleave
from benchmarks.steps.routes import ROUTES
from benchmarks.workloads import MODELS, Overrides, Workload
from pipeline.cli import take_overrides
from pipeline.run.processes import launch

DATA = flags.DEFINE_string("data", None, "The folder that holds sgg/vrd, kie/sroie and the rest.")
NAMES = flags.DEFINE_list("models", ["transformer"], f"Of {', '.join(MODELS)}.")
CHOSEN = flags.DEFINE_list("routes", list(ROUTES)[:5], f"Of {', '.join(ROUTES)}.")
ROUNDS = flags.DEFINE_integer("rounds", 9, "Timed rounds.", lower_bound=1)
BATCHES = flags.DEFINE_integer("batches", None, "Steps in a round. By default, by the model.", lower_bound=2)
CLOCK = flags.DEFINE_enum(
    "clock", "seconds", ["seconds", "cpu_seconds"], "On a busy machine, use one thread's CPU time."
)


def measure(workload: Workload, caches: Path) -> bool:
    """Prints the table, and returns whether the routes' losses agree."""
    batches = workload.model.batches
    jobs = {
        name: Job(partial(routes.train, name, workload), batches, caches / (ROUTES[name].cache or name))
        for name in CHOSEN.value
    }
    rounds = interleave(jobs, ROUNDS.value)
    gap = report.loss_gap(rounds)
    if gap > report.LOSS_TOLERANCE:
        print("The routes do not reach the same losses, so their speeds cannot be compared:")
        print(*(f"{name}: {[one.loss for one in own]}" for name, own in rounds.items()), sep="\n")
        return False
    again = interleave({name: jobs[name] for name in ("tuned", "compiled") if name in rounds}, rounds=0)
    print(report.table(rounds, again, batches, CLOCK.value), f"\nThe losses agree to {gap:.0e}.", sep="\n")
    return rounds.keys() == jobs.keys()


def main(overrides: Overrides, stray: list[str]) -> int:
    if unknown := [*stray[1:], *(set(NAMES.value) - set(MODELS)), *(set(CHOSEN.value) - set(ROUTES))]:
        raise app.UsageError(f"Unknown: {unknown}. The models are {list(MODELS)}, the routes {list(ROUTES)}.")
    if not DATA.value and (needing := [name for name in NAMES.value if MODELS[name].folder]):
        raise app.UsageError(f"{needing[0]} needs --data.")
    print(timing.describe(launch.choose_device(dict(overrides).get("device") or "auto")))
    data, agree = Path(DATA.value).absolute() if DATA.value else None, True
    for name in NAMES.value:
        model = dataclasses.replace(MODELS[name], batches=BATCHES.value or MODELS[name].batches)
        print(f"\n### {name}\n", flush=True)
        with tempfile.TemporaryDirectory() as caches:
            agree &= measure(Workload(model, data, [("model.dropout", "0"), *overrides]), Path(caches))
    return 0 if agree else 1


if __name__ == "__main__":
    config_overrides, arguments = take_overrides(sys.argv)
    app.run(partial(main, config_overrides), argv=arguments)
