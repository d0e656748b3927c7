"""The planning step on one window: a plain eager loop that takes a frame at a time, and ours.

    python -m benchmarks.planning_step [--config=configs/planning.py:small] [--threads=2]

All train the same model from random weights on the same random clip, with the config's optimizer. The loop
calls the model for each frame, as the reference does, and back-propagates once a window. The compiler's
cache starts empty.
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
from benchmarks.timing import compare, describe
from pipeline import optim
from pipeline.core.batches import to_device
from pipeline.core.task import Request
from pipeline.tasks.planning import build_task
from pipeline.tasks.planning.labels import anchor_times

CONFIG = config_flags.DEFINE_config_file("config", "configs/planning.py:small", "The task's config.")
THREADS = flags.DEFINE_integer("threads", None, "torch's threads; by default, its own choice.")
STEPS = flags.DEFINE_integer("steps", 5, "Windows in a round.")
ROUNDS = flags.DEFINE_integer("rounds", 7, "Timed rounds.")
COMPILE = flags.DEFINE_bool("compile", True, "Also times the compiled step.")

Round = Callable[[], float]
"""Trains on every window and returns the last loss."""


def untrained_task(config: Any) -> pipeline.Task:
    """Built as for an export, which reads no data and downloads no weights."""
    data = config.data
    anchors = anchor_times(data.horizon_seconds, data.anchors, data.anchor_power)
    assets = {"format": "comma2k19", "frame_rate": 20, "anchors": anchors, "mean_trajectory": []}
    torch.manual_seed(0)
    return build_task(config, Request("export", assets))


def random_windows(config: Any) -> list[dict[str, torch.Tensor]]:
    rows, steps, points = config.data.batch_size, config.data.window_frames, config.data.anchors
    shape = rows, steps + 1, config.model.image_height, config.model.image_width, 3
    return [
        {
            "frames": torch.randint(256, shape, dtype=torch.uint8),
            "labels": torch.rand(rows, steps, points, 3).cumsum(2),
            "starts": torch.full((rows,), index == 0),
        }
        for index in range(STEPS.value)
    ]


def plain_round(config: Any, windows: list[Any], device: torch.device) -> Round:
    config = copy.deepcopy(config)
    config.model.batchnorm = "window"  # torch's own layers; here each call is one time step anyway.
    task: Any = untrained_task(config)
    model, settings = task.model.to(device).train(), config.optim
    kind: Any = torch.optim.SGD if settings.name == "sgd" else torch.optim.AdamW
    options = {"momentum": settings.momentum} if settings.name == "sgd" else {}
    optimizer = kind(model.parameters(), settings.lr, weight_decay=settings.weight_decay, **options)

    def run() -> float:
        carry = to_device(task.recurrence.init_fn(config.data.batch_size), device)
        for window in windows:
            terms = []
            for step in range(config.data.window_frames):
                frame = {
                    "frames": window["frames"][:, step : step + 2],
                    "labels": window["labels"][:, step, None],
                }
                output = task.loss_fn(model, frame, carry)
                carry = output.carry
                terms += output.terms.values()
            loss = torch.stack(terms).sum()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
            optimizer.step()
            carry = {"hidden": carry["hidden"].detach()}
        return loss.item()

    return run


def our_round(config: Any, windows: list[Any], device: torch.device, step: Any) -> Round:
    settings = config.optim
    kind: Any = optim.sgd if settings.name == "sgd" else optim.adamw
    options = {"momentum": settings.momentum} if settings.name == "sgd" else {}
    optimizer = kind(settings.lr, weight_decay=settings.weight_decay, clip_norm=settings.clip_norm, **options)
    state = pipeline.init_state(
        untrained_task(config), optimizer, batch_size=config.data.batch_size, device=device
    )

    def run() -> float:
        nonlocal state
        for window in windows:
            state, metrics = step(state, window)
        return metrics["loss"].item()

    return run


def benchmark(config: Any) -> None:
    device = torch.device("cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu")
    windows = to_device(random_windows(config), device)
    uncompiled, compiled = (
        pipeline.jit(pipeline.train_step, donate=True, compile=on) for on in (False, True)
    )
    routes = {
        "frame by frame, plain eager": plain_round(config, windows, device),
        "by window (compile=off)": our_round(config, windows, device, uncompiled),
    }
    if COMPILE.value:
        routes["by window (compile=on)"] = our_round(config, windows, device, compiled)
    data, model = config.data, config.model
    print(describe(device))
    print(
        f"{model.backbone} at {model.image_width} x {model.image_height}, {data.batch_size} clips x "
        f"{data.window_frames} frames, BatchNorm by {model.batchnorm}"
    )
    for name, route in routes.items():
        start, used = time.perf_counter(), sum(os.times()[:4])
        loss = route()
        seconds = f"{time.perf_counter() - start:.0f} s ({sum(os.times()[:4]) - used:.0f} s of processor)"
        print(f"{name}: the first round, with any compiling, took {seconds}; loss {loss:.3f}", flush=True)
    if compiled.fallback:
        raise SystemExit(f"The step did not compile: {compiled.fallback}")
    compare(routes, ROUNDS.value, calls=STEPS.value)


def main(_: list[str]) -> None:
    torch.set_num_threads(THREADS.value or torch.get_num_threads())
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        benchmark(CONFIG.value)


if __name__ == "__main__":
    app.run(main)
