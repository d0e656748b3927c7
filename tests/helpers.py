"""Small models, batches and comparisons that many tests use."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import pipeline


def classify(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def mlp(dropout=0.0, batchnorm=False, seed=0):
    torch.manual_seed(seed)
    norm = nn.BatchNorm1d(8) if batchnorm else nn.Identity()
    return nn.Sequential(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))


def mlp_task(**options):
    return pipeline.Task(mlp(**options), classify)


def make_batch(seed=0, size=12):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 4, generator=generator)
    return {"x": x, "y": x[:, :3].argmax(1)}


def run_steps(state, batches, step=None):
    for batch in batches:
        state, metrics = (step or pipeline.train_step)(state, batch)
    return state, metrics


def assert_close(actual, expected, atol=1e-6, rtol=1e-5):
    actual, expected = (
        {pytree.keystr(path): leaf for path, leaf in pytree.tree_leaves_with_path(tree)}
        for tree in (actual, expected)
    )
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol)


def assert_same(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0)
