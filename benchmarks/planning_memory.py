"""The memory that planning's data takes at the published sizes: six clips of 800 frames of 256 x 128.

    python -m benchmarks.planning_memory [--segments=12,240] [--workers=4]

Generated one-minute HEVC segments go through the loop's own loader; no step is taken. The figure is the
peak of the proportional set size, summed over this process and its workers, above its value before the data
is opened. The cache is too small for all segments, and the reader waits until the workers' queue is full.
"""

import contextlib
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import timm  # noqa: F401  Its import is not data.
from absl import app, flags

import pipeline
from pipeline.configs.planning import get_config
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.training import training_batches
from pipeline.tasks.planning import build_task, demo

SEGMENTS = flags.DEFINE_list("segments", ["12", "240"], "Sizes of the data set.")
WORKERS = flags.DEFINE_integer("workers", 4, "data.num_workers")
LIMIT_MB = 2000


def megabytes() -> float:
    total = 0
    for process in [psutil.Process(), *psutil.Process().children()]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


def wait_for_idle_workers() -> None:
    while any(child.cpu_percent(1.0) for child in psutil.Process().children()):
        pass


def copy_drive(drive: Path, root: Path, count: int) -> None:
    for number in range(count):
        folder = shutil.copytree(drive, root / f"Chunk_1/route_{number}/0")
        with (folder / "video.hevc").open("ab") as file:
            file.write(bytes(number))  # A decoder ignores trailing zeros, but the cache sees another video.


def measure(root: Path, cache: Path) -> float:
    config: Any = get_config("full")
    config.data.update(
        root=str(root),
        val="none",
        batch_size=6,
        cache_dir=str(cache),
        cache_gb=2.0,
        num_workers=WORKERS.value,
    )
    config.model.update(backbone="test_resnet", backbone_weights="random", hidden_dim=8, head_dim=8)
    before, samples, done = megabytes(), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            samples.append(megabytes())

    state = pipeline.init_state(
        build_task(config), pipeline.optim.sgd(0.0), batch_size=config.data.batch_size
    )
    windows = config.data.clip_frames // config.data.window_frames
    threading.Thread(target=watch, daemon=True).start()
    # One batch in use, and two waiting from each worker.
    for step, _ in enumerate(
        training_batches(state, Feed.of(config), range(windows * (2 + 2 * WORKERS.value)))
    ):
        if step == 0:
            wait_for_idle_workers()
    done.set()
    return max(samples) - before


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        drive, peaks = Path(scratch) / "drive", []
        demo.write_drive(drive, seed=0, frames=1200, rate=20)
        for count in map(int, SEGMENTS.value):
            folder, start = Path(scratch) / str(count), time.perf_counter()
            copy_drive(drive, folder / "data", count)
            peaks.append(measure(folder / "data", folder / "cache"))
            seconds = time.perf_counter() - start
            print(
                f"{count:5} segments, {WORKERS.value} workers: {peaks[-1]:.0f} MB for data ({seconds:.0f} s)"
            )
            shutil.rmtree(folder)
    if max(peaks) > LIMIT_MB:
        raise SystemExit(f"That is over {LIMIT_MB} MB.")


if __name__ == "__main__":
    app.run(main)
