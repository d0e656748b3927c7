"""The share of a training step's arithmetic that padding adds.

    python -m benchmarks.padding --data=DATA

It counts the forward pass's arithmetic over one epoch, and compares with one example at a time.
"""

from pathlib import Path

import torch
from absl import app, flags

from benchmarks.steps import ours
from benchmarks.workloads import MODELS, Workload
from pipeline.compiler import flops
from pipeline.compiler.flat_tree import FlatTree
from pipeline.core.steps import apply_model
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.training import training_batches

DATA = flags.DEFINE_string(
    "data", None, "The folder that holds sgg/vrd, kie/sroie and speech.", required=True
)
NAMES = flags.DEFINE_list("models", ["narrow", "kie", "speech"], "Of those in benchmarks/workloads.py.")


def flops_per_example(name: str, *, alone: bool = False, bucketed: bool = False) -> float:
    overrides = [("data.batch_size", "1")] if alone else []
    config = Workload(MODELS[name], Path(DATA.value).absolute(), overrides).config()
    state, _ = ours.start(config, 0)
    steps, by_shapes, total = len(state.task.splits["train"]) // config.data.batch_size, {}, 0
    for batch in training_batches(state, Feed.of(config), range(steps), bucketed=bucketed):
        shapes = FlatTree(batch).signature()
        if shapes not in by_shapes:
            with torch.no_grad(), flops.Counter() as counter:
                apply_model(state, state.task.loss_fn, batch, train=True)
            by_shapes[shapes] = counter.flops
        total += by_shapes[shapes]
    return total / (steps * config.data.batch_size)


def main(_: list[str]) -> None:
    for name in NAMES.value:
        needed = flops_per_example(name, alone=True)
        own, buckets = (1 - needed / flops_per_example(name, bucketed=bucketed) for bucketed in (False, True))
        print(
            f"{MODELS[name].config} on {MODELS[name].folder}: {own:.1%} uncompiled, {buckets:.1%} in buckets"
        )


if __name__ == "__main__":
    app.run(main)
