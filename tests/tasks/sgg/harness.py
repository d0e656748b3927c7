"""A tiny config, and the parts of the loop that the task's tests need."""

from functools import partial

import numpy as np
import torch

from pipeline.configs.sgg import get_config
from tests.tasks.harness import build_with, changed, load_with


def tiny_config(root, preset="demo", **changes):
    config = get_config(preset)
    config.data.update(root=str(root), batch_size=4)
    if preset == "demo":
        config.model.update(image_size=64, levels=3, mlp_dim=16, geometry_dim=8, embed_dim=4, hidden_dim=8)
        config.model.update(ffn_dim=8, heads=2, roi_channels=4)
    return changed(config, changes)


load = partial(load_with, tiny_config)


def build(root, request=None, **changes):
    task = build_with(tiny_config, root, request, **changes)
    if task.prepare_fn:
        task.prepare_fn(task.model)
    return task


def examples_of(task, split, indices=None):
    dataset, examples = task.splits[split], []
    for index in range(len(dataset)) if indices is None else indices:
        np.random.seed(index)
        examples.append(dataset[index])
    return examples


def batch_of(task, split, indices=None):
    batch = (task.bucket_fn or task.collate_fn)(examples_of(task, split, indices))
    return task.encode_fn(task.model, batch) if task.encode_fn else batch


def outputs_of(task, batch, eval_fn=None):
    with torch.no_grad():
        return (eval_fn or task.eval_fn)(task.model.eval(), batch)


def totals_of(task, split, indices=None, eval_fn=None):
    batch, examples = batch_of(task, split, indices), examples_of(task, split, indices)
    return task.score_fn(batch, outputs_of(task, batch, eval_fn), examples=examples)


def metrics_of(task, split, eval_fn=None):
    return task.summarize_fn(totals_of(task, split, eval_fn=eval_fn)).metrics
