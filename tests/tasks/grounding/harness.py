"""A tiny config, and the parts of the loop that the task's tests need."""

import numpy as np
import torch

from pipeline.configs.grounding import get_config
from pipeline.core.task import Request
from pipeline.tasks.grounding import build_task
from pipeline.tasks.grounding.loading import load_data
from tests.runs import configured


def tiny_config(root, preset="demo", **changes):
    """Keys are written with two underscores for the dot."""
    settings = {key.replace("__", "."): value for key, value in changes.items()}
    return configured({"data.root": str(root), "data.batch_size": 2, **settings}, get_config(preset))


def load(root, request=None, **changes):
    return load_data(tiny_config(root, **changes), request or Request())


def build(root, request=None, **changes):
    torch.manual_seed(0)
    return build_task(tiny_config(root, **changes), request)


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
