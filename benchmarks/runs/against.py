"""Three whole scene graph runs with the first release's settings, in this checkout and in another.

python -m benchmarks.runs.against --data=DATA --checkout=PATH [--compile=on]
"""

import statistics
import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks import timing
from benchmarks.runs.commands import Caches, Outcome, run_ours
from benchmarks.workloads import HEAD_ALONE, ROOT

RUNS = {"demo": ("sgg", ""), "vrd": ("sgg:small", "sgg/vrd"), "robot": ("sgg:small", "sgg/robot")}

DATA = flags.DEFINE_string("data", None, "The folder that holds sgg/vrd and sgg/robot.", required=True)
CHECKOUT = flags.DEFINE_string("checkout", None, "The other version's folder.", required=True)
NAMES = flags.DEFINE_list("runs", list(RUNS), "The runs to measure.")
COMPILE = flags.DEFINE_enum("compile", "auto", ["auto", "on", "off"], "For this checkout's runs.")
ROUNDS = flags.DEFINE_integer("rounds", 1, "Runs of each. The table has the medians.", lower_bound=1)


def measure(name: str, checkout: Path, folder: Path) -> Outcome:
    """The demo starts from an empty feature cache. Otherwise a first run fills the caches that it uses."""
    config, data = RUNS[name]
    overrides = [("data.root", str(Path(DATA.value).absolute() / data))] if data else []
    if checkout == ROOT:
        overrides += [("compile", COMPILE.value), *(HEAD_ALONE if data else ())]
    with tempfile.TemporaryDirectory() as empty:
        caches, first = (
            Caches(folder / "features" if data else Path(empty), folder / "compiler"),
            not folder.exists(),
        )
        outcome = run_ours(config, overrides, caches, checkout)
    if first and (outcome.compiled or name == "robot"):
        print(f"{name} in {checkout}, from empty caches: {outcome.seconds:.1f} s", flush=True)
        return measure(name, checkout, folder)
    return outcome


def main(_: list[str]) -> None:
    rows = [["Run", "There, s", "Here, s", "Speed", "Best score there", "Here"]]
    for name in NAMES.value:
        with tempfile.TemporaryDirectory() as scratch:
            places = [(Path(CHECKOUT.value), Path(scratch) / "there"), (ROOT, Path(scratch) / "here")]
            rounds = [[measure(name, *place) for place in places] for _ in range(ROUNDS.value)]
        there, here = (statistics.median(pair[side].seconds for pair in rounds) for side in range(2))
        scores = [f"{max(outcome.scores):.4f}" for outcome in rounds[0]]
        rows.append([name, f"{there:.1f}", f"{here:.1f}", f"{there / here:.2f}x", *scores])
    print(timing.table(rows))


if __name__ == "__main__":
    app.run(main)
