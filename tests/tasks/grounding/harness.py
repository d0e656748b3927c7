"""A tiny config, and the parts of the loop that the task's tests need."""

from functools import partial

import numpy as np
import torch

from pipeline.configs.grounding import get_config
from tests.tasks.harness import build_with, changed, load_with


def tiny_config(root, preset="demo", **changes):
    return changed(get_config(preset), {"data.root": str(root), "data.batch_size": 2, **changes})


load = partial(load_with, tiny_config)
build = partial(build_with, tiny_config)


def examples_of(task, split):
    np.random.seed(0)
    return [task.splits[split][index] for index in range(len(task.splits[split]))]


def batch_of(task, examples, collate_fn=None):
    batch = (collate_fn or task.collate_fn)(examples)
    return task.encode_fn(task.model.eval(), batch) if task.encode_fn else batch


def detect(task, examples):
    with torch.no_grad():
        return task.eval_fn(task.model.eval(), batch_of(task, examples))


def named_boxes(data):
    """Split -> image -> [(name, box)], as the writers take it."""

    def name(sample, label):
        text = sample.text_of(sample.phrases[label]) if sample.caption else data.categories[label].name
        return text.replace(" ", "_")

    return {
        split: {
            s.image.name: [
                (name(s, label), box) for label, box in zip(s.labels, s.boxes.tolist(), strict=True)
            ]
            for s in samples
        }
        for split, samples in data.splits.items()
    }


def noted(holder, words):
    """The note that holds `words`, or ""."""
    return next((note for note in holder.notes if words in note), "")
