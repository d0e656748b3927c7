"""How fast this checkout fills an empty feature cache, against another checkout.

    git worktree add ../released COMMIT
    python -m benchmarks.feature_cache --data=DATA --against=../released

Each checkout gets a process and an empty cache. They take turns, a batch each, at what a run does on its
first visit to an example: reading, decoding, the frozen network and writing. The examples are those of
validation, for which nothing else happens before the step.
"""

import contextlib
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from absl import app, flags


class Case(NamedTuple):
    task: str
    root: str
    """Under --data."""
    batch_size: int
    settings: Mapping[str, Any] = {}
    """On top of the task's `small` preset."""


CASES = {
    "resnet18": Case("sgg", "sgg/robot", 16),
    "whisper": Case(
        "speech",
        "speech",
        8,
        {"data.train": "digits_train.json", "data.val": "digits_valid.json", "data.test": "none"},
    ),
}

DATA = flags.DEFINE_string("data", None, "The folder that holds the cases' data.", required=True)
AGAINST = flags.DEFINE_string("against", None, "The other checkout.", required=True)
CHOSEN = flags.DEFINE_list("cases", list(CASES), "What to measure.")
ROUNDS = flags.DEFINE_integer("rounds", 7, "Batches for each checkout.", lower_bound=1)
_SERVE = flags.DEFINE_string("serve", None, "Used by the benchmark itself: fill this case's cache.")

_HERE = Path(__file__).absolute().parents[1]
# The training loop keeps freed memory in the same way.
_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": "2000000000", "MALLOC_MMAP_THRESHOLD_": "33554432"}


def serve(case: Case) -> None:
    """Runs in a checkout. For each line of input, it encodes the next batch and prints the seconds."""
    import torch

    import pipeline

    if not Path(pipeline.__file__).is_relative_to(Path.cwd()):
        raise SystemExit(f"{Path.cwd()} is not a checkout of purestep.")
    config = runpy.run_path(f"configs/{case.task}.py")["get_config"]("small")
    config.update_from_flattened_dict({"data.root": f"{DATA.value}/{case.root}", **case.settings})
    if "drafts" in config.model:  # They have a cache of their own, which the first release lacks.
        config.model.drafts = ()
    with tempfile.TemporaryDirectory() as config.data.cache_dir, torch.no_grad():
        task = importlib.import_module(f"pipeline.tasks.{case.task}").build_task(config)
        model, split = task.model.eval(), task.splits["val"]
        if len(split) < ROUNDS.value * case.batch_size:
            raise SystemExit(
                f"{case.root} has examples for --rounds={len(split) // case.batch_size} at most."
            )
        task.prepare_fn(model)
        print(json.dumps(torch.get_num_threads()), flush=True)
        for number, _ in enumerate(sys.stdin):
            start, cpu_start = time.perf_counter(), time.process_time()
            examples = [split[number * case.batch_size + place] for place in range(case.batch_size)]
            task.encode_fn(model, task.collate_fn(examples))
            print(json.dumps([time.perf_counter() - start, time.process_time() - cpu_start]), flush=True)


def answer(process: "subprocess.Popen[str]", *, ask: bool) -> Any:
    assert process.stdout
    if ask:
        print(file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise SystemExit("A checkout stopped; its message is above.")
    return json.loads(line)


def compare(name: str) -> None:
    arguments = [
        f"--data={Path(DATA.value).absolute()}",
        f"--rounds={ROUNDS.value}",
        "--against=.",
        "--verbosity=-1",
    ]
    with contextlib.ExitStack() as running:
        processes = [
            running.enter_context(
                subprocess.Popen(
                    [sys.executable, Path(__file__).absolute(), f"--serve={name}", *arguments],
                    cwd=checkout,
                    env=os.environ | _ALLOCATOR | {"PYTHONPATH": str(checkout)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for checkout in (Path(AGAINST.value).resolve(), _HERE.resolve())
        ]
        threads, _ = (answer(process, ask=False) for process in processes)
        rounds = [[answer(process, ask=True) for process in processes] for _ in range(ROUNDS.value)]
    (theirs, their_cpu), (ours, our_cpu) = (
        map(sum, zip(*own, strict=True)) for own in zip(*rounds, strict=True)
    )
    speeds = [other[0] / own[0] for other, own in rounds]
    examples = ROUNDS.value * CASES[name].batch_size
    print(
        f"{name}: {examples} examples, {threads} threads, load {os.getloadavg()[0]:.1f}. "
        f"{1000 * ours / examples:.0f} ms each against {1000 * theirs / examples:.0f} ms: "
        f"{theirs / ours:.2f}x ({min(speeds):.2f}-{max(speeds):.2f}), "
        f"and {their_cpu / our_cpu:.2f}x by processor time"
    )


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    if unknown := set(CHOSEN.value) - CASES.keys():
        raise app.UsageError(f"--cases: {min(unknown)} is not one of {', '.join(CASES)}.")
    if not Path(AGAINST.value).is_dir():
        raise app.UsageError(f"--against: {AGAINST.value} is not a folder.")
    if _SERVE.value:
        serve(CASES[_SERVE.value])
        return
    for name in CHOSEN.value:
        compare(name)


if __name__ == "__main__":
    app.run(main)
