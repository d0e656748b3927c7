"""Five epochs on images: our loop from an empty feature cache, against a plain loop that has no cache.

    python -m benchmarks.feature_cache --data=DATA

The two take turns, an epoch each. Ours includes filling the cache, setting the run up, logs and a checkpoint.
"""

import dataclasses
import tempfile
from functools import partial
from pathlib import Path

from absl import app, flags

from benchmarks.peers import routes, workloads
from benchmarks.peers.pacing import Job, interleave
from benchmarks.peers.workloads import MODELS, Workload

DATA = flags.DEFINE_string("data", None, "The folder that holds sgg/robot.", required=True)
EPOCHS = 5


def main(_: list[str]) -> None:
    data = Path(DATA.value).absolute()
    config = Workload(MODELS["sgg"], data, (), 0).config(compile=False)
    images = len(workloads.build(config)[0].splits["train"])
    model = dataclasses.replace(MODELS["sgg"], batches=images // config.data.batch_size)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"plain": [("data.cache_gb", "0")], "uncompiled": [("data.cache_dir", folder)]}
        trains = {
            name: partial(routes.train, name, Workload(model, data, own, EPOCHS - 1), True)
            for name, own in settings.items()
        }
        results = interleave(
            {name: Job(train, model.batches, Path(folder)) for name, train in trains.items()}, EPOCHS - 1
        )
    for name, rounds in results.items():
        print(f"{routes.ROUTES[name].title}: {', '.join(f'{one.seconds:.1f}' for one in rounds)} s")
    plain, ours = (sum(one.seconds for one in results[name]) for name in settings)
    print(f"{images} images: {plain:.0f} s against {ours:.0f} s, {plain / ours:.2f}x")


if __name__ == "__main__":
    app.run(main)
