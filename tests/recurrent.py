"""A user's recurrent task: the running mean of sequences of 7 numbers, in windows of 3, 3 and 1."""

import torch
from torch import nn

import pipeline
from tests import toy

WIDTH, WINDOW = 5, 3


def make_model():
    return nn.ModuleDict({"cell": nn.GRUCell(1, WIDTH), "head": nn.Linear(WIDTH, 1)})


def unroll(model, window, hidden):
    errors = []
    for value, target in zip(window["x"].unbind(1), window["y"].unbind(1), strict=True):
        hidden = model["cell"](value[:, None], hidden)
        errors.append((model["head"](hidden)[:, 0] - target).square())
    return torch.stack(errors).mean(), hidden


def loss_fn(model, window, carry):
    loss, hidden = unroll(model, window, carry["hidden"])
    return pipeline.Loss(loss, carry={"hidden": hidden})


def cut(batch, index):
    window = {key: value[:, index * WINDOW : (index + 1) * WINDOW] for key, value in batch.items()}
    return {**window, "starts": torch.full((len(batch["x"]),), index == 0)}


RECURRENCE = pipeline.Recurrence(
    init_fn=lambda rows: {"hidden": torch.zeros(rows, WIDTH)},
    starts_fn=lambda window: window["starts"],
    windows=3,
    window_fn=cut,
)


def sequences(count, seed=0):
    x = torch.randn(count, 7, generator=torch.Generator().manual_seed(seed))
    return {"x": x, "y": x.cumsum(1) / torch.arange(1, 8)}


def build_task(config):
    examples = [{"x": x, "y": y} for x, y in zip(*sequences(40).values(), strict=True)]
    return pipeline.Task(make_model(), loss_fn, recurrence=RECURRENCE, splits={"train": examples})


def get_config():
    config = toy.get_config()
    config.task = build_task
    config.data.batch_size = 12
    return config
