"""Whole processes: `python main.py` against a plain script, a tuned one, Lightning and Accelerate.

    python -m benchmarks.runs [--data=DATA] [--models=transformer,kie] [--config.KEY=VALUE]

Every route has the same model, data, steps, evaluations, checkpoints and allocator setting. Feature caches
and compiler caches are filled first. The tuned script is timed with and without torch.compile, and
Lightning and Accelerate get the faster of the two. Without --data, only the user models run.
"""

import dataclasses
import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from absl import app, flags

from benchmarks import timing
from benchmarks.runs.commands import Caches, Outcome, run_ours, run_peer
from benchmarks.user_models import USER_MODELS
from benchmarks.workloads import MODELS, Overrides, Workload
from pipeline.cli import take_overrides
from pipeline.run.processes import launch

TASKS = ["sgg", "kie", "speech", "planning", "grounding"]
PEERS = {
    "plain": "Plain script",
    "tuned": "Tuned script",
    "compiled": "With torch.compile",
    "lightning": "Lightning",
    "accelerate": "Accelerate",
}
COLD, OURS = "purestep, empty compiler cache", "purestep"

DATA = flags.DEFINE_string("data", None, "The folder that holds sgg/robot, kie/sroie and the rest.")
NAMES = flags.DEFINE_list("models", None, f"Of {', '.join(MODELS)}.")
CHOSEN = flags.DEFINE_list("peers", list(PEERS), "The peers to measure.")
ROUNDS = flags.DEFINE_integer("rounds", 1, "Runs of each route. The table has the medians.", lower_bound=1)
SHARE = flags.DEFINE_float("share", 1.0, "Shortens each run to this share of its steps.", lower_bound=0)
CACHES = flags.DEFINE_string(
    "caches", None, "Keeps the caches here, so that a second call need not fill them."
)


def shaped(workload: Workload, share: float, evaluations: int) -> Workload:
    """The workload with its run's length, and with no work that only some routes would do."""
    period = math.ceil(share * workload.model.steps / evaluations)
    periods = {"train.steps": period * evaluations, "train.eval_every": period, "checkpoint.every": period}
    off = "train.eval_every_epochs checkpoint.every_epochs monitor.patience log.pictures"
    values = {**periods, **dict.fromkeys(off.split(), 0), "data.test": "none"}
    settings = [(key, str(value)) for key, value in values.items()]
    return dataclasses.replace(workload, overrides=[*settings, *workload.overrides])


def measure(name: str, whole: Workload, folder: Path) -> dict[str, list[Outcome]]:
    model, features = whole.model, folder / "features"
    workload, caches = shaped(whole, SHARE.value, model.evaluations), Caches(features, folder / "compiler")
    outcomes: dict[str, list[Outcome]] = {}

    def take(title: str, route: Callable[[], Outcome]) -> None:
        outcomes.setdefault(title, []).append(outcome := route())
        print(f"{name}, {title}: {outcome.seconds:.1f} s, score {outcome.scores[-1]:.4f}", file=sys.stderr)

    def take_ours() -> None:
        with tempfile.TemporaryDirectory() as empty:
            ours = partial(run_ours, model.config, workload.settings, Caches(features, Path(empty)))
            take(COLD, ours)
            if outcomes[COLD][-1].compiled:
                take(OURS, ours)
            else:  # It has no use for the cache.
                outcomes.setdefault(OURS, []).append(outcomes[COLD][-1])

    def take_peer(peer: str) -> None:
        gains = _seconds(outcomes, PEERS["compiled"]) < _seconds(outcomes, PEERS["tuned"])
        compile = peer == "compiled" or (gains and peer in ("lightning", "accelerate"))
        route = "tuned" if peer == "compiled" else peer
        take(PEERS[peer], partial(run_peer, route, compile, name, workload, caches))

    if model.folder and not features.exists():
        run_ours(model.config, [*workload.settings, ("compile", "off")], caches)
    if "compiled" in CHOSEN.value and not (folder / "filled").exists():
        run_peer("tuned", True, name, workload, caches)
        (folder / "filled").touch()
    turns: list[Callable[[], None]] = [partial(take_peer, peer) for peer in PEERS if peer in CHOSEN.value]
    turns.insert(len(turns) // 2, take_ours)
    for _ in range(ROUNDS.value):
        for turn in turns:
            turn()
        turns.reverse()  # A machine whose speed drifts then favours no route.
    if {len(outcome.scores) for runs in outcomes.values() for outcome in runs} != {model.evaluations}:
        raise SystemExit(f"The routes of {name} did not all evaluate {model.evaluations} times.")
    return outcomes


def _seconds(outcomes: Mapping[str, list[Outcome]], title: str) -> float:
    return statistics.median(one.seconds for one in outcomes[title]) if title in outcomes else math.inf


def row(name: str, outcomes: Mapping[str, list[Outcome]], peers: list[str]) -> list[str]:
    ours, times = _seconds(outcomes, OURS), [_seconds(outcomes, title) for title in peers]
    scores = [outcome.scores[-1] for runs in outcomes.values() for outcome in runs]
    return [
        name,
        *(f"{seconds:.1f}" for seconds in (*times, ours)),
        f"{_seconds(outcomes, COLD):.1f}" if outcomes[COLD][0].compiled else "not compiled",
        *(f"{seconds / ours:.2f}x" for seconds in (times[0], min(times))),
        f"{min(scores):.3f} to {max(scores):.3f}",
    ]


def main(overrides: Overrides, stray: list[str]) -> None:
    names = NAMES.value or [*USER_MODELS, *(TASKS if DATA.value else [])]
    if unknown := [*stray[1:], *(set(names) - set(MODELS)), *(set(CHOSEN.value) - set(PEERS))]:
        raise app.UsageError(f"Unknown: {unknown}. The models are {list(MODELS)}, the peers {list(PEERS)}.")
    if not DATA.value and (needing := [name for name in names if MODELS[name].folder]):
        raise app.UsageError(f"{needing[0]} needs --data.")
    data, peers = (
        Path(DATA.value).absolute() if DATA.value else None,
        [PEERS[p] for p in PEERS if p in CHOSEN.value],
    )
    print(timing.describe(launch.choose_device(dict(overrides).get("device") or "auto")), end="\n\n")
    head = ["Seconds", *peers, OURS, COLD, f"Against the {peers[0].lower()}", "Against the best", "Scores"]
    print(timing.table([head]), flush=True)
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(CACHES.value or scratch).absolute() / name
            folder.mkdir(parents=True, exist_ok=True)
            outcomes = measure(name, Workload(MODELS[name], data, overrides), folder)
        print(timing.table_row(row(name, outcomes, peers)), flush=True)


if __name__ == "__main__":
    config_overrides, arguments = take_overrides(sys.argv)
    app.run(partial(main, config_overrides), argv=arguments)
