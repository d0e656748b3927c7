"""An epoch's time and memory with ten times the examples, on generated scene graphs without their images.

python -m benchmarks.scaling [--examples=1600]
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

from absl import app, flags

from benchmarks.peers import routes
from benchmarks.peers.pacing import Job, interleave
from benchmarks.peers.workloads import Model, Workload
from pipeline.tasks.sgg.demo import write_scenes

EXAMPLES = flags.DEFINE_integer("examples", 1600, "Of the smaller data set.")
ROUNDS = flags.DEFINE_integer("rounds", 2, "Timed epochs.")
BATCH_SIZE = 16


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, jobs = Path(name), {}
        for count in (EXAMPLES.value, 10 * EXAMPLES.value):
            write_scenes(folder / str(count), count)
            settings = ("data.images", "none"), ("data.batch_size", str(BATCH_SIZE))
            workload = Workload(
                Model("sgg:small", str(count), count // BATCH_SIZE), folder, settings, ROUNDS.value
            )
            jobs[f"{count:,}"] = Job(
                partial(routes.train, "uncompiled", workload, True), workload.model.batches, folder
            )
        results = interleave(jobs, ROUNDS.value)
    seconds = [statistics.median(one.seconds for one in rounds[1:]) for rounds in results.values()]
    for (label, rounds), epoch in zip(results.items(), seconds, strict=True):
        start, peak = rounds[0].start_mb, max(one.peak_mb for one in rounds)
        print(
            f"{label} examples: {epoch:.1f} s an epoch; {start:.0f} MB at first, {peak - start:.0f} MB more"
        )
    print(f"Ten times the examples take {seconds[1] / seconds[0]:.1f}x the time.")


if __name__ == "__main__":
    app.run(main)
