"""Trains a shipped task in float64, where two routes to one result must agree to many digits.

In float32, rounding can tip a ReLU whose input is about 0, and the gradients then differ by far more.
"""

import contextlib
import dataclasses
from unittest import mock

import torch

from pipeline import tasks
from pipeline.core.batches import map_tensors
from pipeline.run.config import config_files
from tests.runs import train

CACHED_STAGES = {"sgg": "backbone", "speech": "encoders"}  # Frozen, and run before the step: left in float32.


def train_in_float64(name, workdir, settings):
    """As `train_shipped`, with the weights, the batches and the loss's own float32 tensors all widened."""
    config = config_files.load_config(name)
    with config.ignore_type():
        config.task = lambda config, request: _widened(
            name, _as_shipped(tasks.builder(name))(config, request)
        )
    with _default_dtype(torch.float64):  # A graph reads it too, when it is compiled and when it runs.
        train(workdir, settings, config, val_only=True)


@contextlib.contextmanager
def _default_dtype(dtype):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def _as_shipped(fn):
    """The data is prepared in float32, and only then widened."""
    return fn and _default_dtype(torch.float32)(fn)


def _to(tensor, *arguments, **options):
    """Llama's norm layers compute in float32 by `to`, whatever they are given."""
    widened = (torch.float64 if argument is torch.float32 else argument for argument in arguments)
    return torch._C.TensorBase.to(tensor, *widened, **options)


def _widened(name, task):
    def encode_fn(model, batch):
        batch = _as_shipped(task.encode_fn)(model, batch) if task.encode_fn else batch
        return map_tensors(lambda tensor: tensor.double() if tensor.dtype == torch.float32 else tensor, batch)

    task.model.double()
    if name in CACHED_STAGES:
        task.model.get_submodule(CACHED_STAGES[name]).float()
    casts = {"float": torch.Tensor.double} | ({"to": _to} if name == "speech" else {})
    return dataclasses.replace(
        task,
        loss_fn=mock.patch.multiple(torch.Tensor, **casts)(task.loss_fn),
        collate_fn=_as_shipped(task.collate_fn),
        bucket_fn=_as_shipped(task.bucket_fn),
        encode_fn=encode_fn,
    )
