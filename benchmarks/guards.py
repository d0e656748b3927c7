"""What the guards cost: one task's step with all of them on, against the same step with none.

python benchmarks/guards.py --config=configs/sgg.py
"""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from absl import app, flags

import pipeline
from pipeline.core.batches import leading_size
from pipeline.run.config import building, config_files
from pipeline.run.feed import loading
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.training import training_batches
from pipeline.run.loop import solver
from pipeline.run.loop.durations import Calendar
from pipeline.run.processes import launch

CONFIG = flags.DEFINE_string("config", "sgg", "A config, as main.py takes it.")
BATCHES = flags.DEFINE_integer("batches", 20, "Steps in a round.")
ROUNDS = flags.DEFINE_integer("rounds", 41, "Timed rounds.")

GUARDS = {
    "off": pipeline.Guards(nonfinite=False),
    "on": pipeline.Guards(max_loss=1e6, max_empty_share=0.5),
}


def round_timer(state: pipeline.TrainState, batches: Sequence[Any], compile: bool) -> Callable[[], float]:
    step = pipeline.jit(pipeline.train_step, donate=True, compile=compile)

    def one_round() -> float:
        nonlocal state
        start = time.perf_counter()
        for batch in batches:
            state, _ = step(state, batch)
        if state.counters["skipped"] or step.fallback:
            raise SystemExit("A step was skipped or did not compile, so the rounds are not comparable.")
        return (time.perf_counter() - start) / len(batches)

    one_round()
    return one_round


def main(_: list[str]) -> None:
    config = building.resolve(config_files.load_config(CONFIG.value))
    device, task = launch.choose_device(config.device), building.build_task(config, pipeline.Request())
    if task.empty_fn is None:
        task = dataclasses.replace(
            task, empty_fn=lambda batch: torch.zeros(leading_size(batch), device=device) > 0
        )
    optimizer = solver.build_optimizer(config, 10**6, Calendar.of(config, task))
    states = {
        name: pipeline.init_state(task, optimizer, device=device, guards=on) for name, on in GUARDS.items()
    }
    loading.prepare(states["on"])
    batches = list(training_batches(states["on"], Feed.of(config), range(BATCHES.value), bucketed=True))

    print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads")
    for compile in (False, True):
        off, on = (round_timer(state.clone(), batches, compile) for state in states.values())
        # Which goes first alternates, so that neither always finds the caches warm.
        pairs = [(off(), on()) if number % 2 else (on(), off())[::-1] for number in range(ROUNDS.value)]
        low, middle, high = statistics.quantiles(
            [100 * (with_ / without - 1) for without, with_ in pairs], n=4
        )
        milliseconds = 1000 * statistics.median(without for without, _ in pairs)
        print(
            f"{'compiled' if compile else 'uncompiled':>10}: {milliseconds:.2f} ms "
            f"without guards; with them {middle:+.1f}% (quartiles {low:+.1f}% and {high:+.1f}%)"
        )


if __name__ == "__main__":
    app.run(main)
