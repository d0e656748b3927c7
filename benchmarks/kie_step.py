"""The information extraction training step: a plain eager PyTorch loop, ours uncompiled, and ours compiled.

    python -m benchmarks.kie_step --config=configs/kie.py:small --config.data.root=PATH_TO_SROIE [--cold]

All train the same model on the same documents, with AdamW and clipping. Only the compiled step's batches
are padded to buckets, so it has the most work.
"""

import copy
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from absl import app, flags
from ml_collections import config_flags

import pipeline
from benchmarks.kie_timing import compare, describe
from pipeline import optim
from pipeline.core.batches import to_device
from pipeline.data.order import Order, seed_generators
from pipeline.tasks.kie import build_task

CONFIG = config_flags.DEFINE_config_file("config", "configs/kie.py", "The task's config.")
BATCHES = flags.DEFINE_integer("batches", 32, "Steps in a round.")
ROUNDS = flags.DEFINE_integer("rounds", 5, "Timed rounds.")
COLD = flags.DEFINE_bool("cold", False, "Compiles with an empty cache.")

Round = Callable[[], float]
"""Trains on every batch and returns the last loss."""


def task_and_batches(config: Any, compile: str, device: torch.device) -> tuple[pipeline.Task, list[Any]]:
    config = copy.deepcopy(config)
    config.compile = compile
    seed_generators(config.seed)
    task = build_task(config)
    collate = task.bucket_fn or task.collate_fn
    assert collate is not None
    train = task.splits["train"]
    order = Order(len(train), config.data.batch_size, config.seed, task.sizes)
    batches = [collate([train[i] for i in order.batch(number)]) for number in range(BATCHES.value)]
    return task, to_device(batches, device)


def plain_round(task: Any, batches: list[Any], device: torch.device) -> Round:
    model = copy.deepcopy(task.model).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.01)

    def run() -> float:
        for batch in batches:
            optimizer.zero_grad()
            loss = torch.stack(list(task.loss_fn(model, batch).values())).sum()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return loss.item()

    return run


def our_round(task: pipeline.Task, batches: list[Any], device: torch.device, step: Any) -> Round:
    states = [pipeline.init_state(task, optim.adamw(1e-3, weight_decay=0.01, clip_norm=1.0), device=device)]

    def run() -> float:
        for batch in batches:
            states[0], metrics = step(states[0], batch)
        return metrics["loss"].item()

    return run


def benchmark(config: Any) -> None:
    device = torch.device("cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu")
    eager, bucketed = (task_and_batches(config, compile, device) for compile in ("off", "on"))
    uncompiled, compiled = (
        pipeline.jit(pipeline.train_step, donate=True, compile=on) for on in (False, True)
    )
    routes = {
        "plain eager loop": plain_round(*eager, device),
        "uncompiled (compile=off)": our_round(*eager, device, uncompiled),
        "compiled (compile=on)": our_round(*bucketed, device, compiled),
    }
    print(describe(device))
    for name, route in routes.items():
        start, used = time.perf_counter(), sum(os.times()[:4])
        loss = route()
        wall, processor = time.perf_counter() - start, sum(os.times()[:4]) - used
        print(f"{name}: the first round took {wall:.0f} s ({processor:.0f} s of processor); loss {loss:.2f}")
    if compiled.fallback:
        raise SystemExit(f"The step did not compile: {compiled.fallback}")
    real = [
        torch.cat([batch["mask"].flatten() for batch in own]).float().mean() for _, own in (eager, bucketed)
    ]
    print(f"{compiled.num_graphs} graphs; padded characters: {1 - real[0]:.0%}, {1 - real[1]:.0%} in buckets")
    compare(routes, ROUNDS.value, calls=BATCHES.value)


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as empty:
        if COLD.value:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        benchmark(CONFIG.value)


if __name__ == "__main__":
    app.run(main)
