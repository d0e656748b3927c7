"""A tiny config, and the parts of the loop that the task's tests need."""

import numpy as np
import torch

from pipeline.configs.sgg import get_config
from pipeline.core.task import Request
from pipeline.tasks.sgg import build_task
from pipeline.tasks.sgg.loading import load_data


def tiny_config(root, preset="demo", **changes):
    """Keys are written with two underscores for the dot."""
    config = get_config(preset)
    config.data.update(root=str(root), batch_size=4)
    if preset == "demo":
        config.model.update(image_size=64, levels=3, mlp_dim=16, geometry_dim=8, embed_dim=4, hidden_dim=8)
        config.model.update(ffn_dim=8, heads=2, roi_channels=4)
    config.update_from_flattened_dict({key.replace("__", "."): value for key, value in changes.items()})
    return config


def load(root, request=None, **changes):
    return load_data(tiny_config(root, **changes), request or Request())


def build(root, request=None, **changes):
    torch.manual_seed(0)
    task = build_task(tiny_config(root, **changes), request)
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


def metrics_of(task, split, eval_fn=None):
    batch = batch_of(task, split)
    return task.summarize_fn(task.score_fn(batch, outputs_of(task, batch, eval_fn))).metrics
