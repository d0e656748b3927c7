"""A user's config with a search space, faults that a space can select, and a gate that holds a trial."""

import dataclasses
import json
import os
import signal
import time
from pathlib import Path

import torch

import pipeline
from tests import toy

EPOCH_STEPS = 3


class Gated(torch.utils.data.Dataset):
    """Waits while $GATE exists, once the trial whose record is $GATE_AFTER has been evaluated."""

    def __init__(self, points):
        self.points = points

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        record = Path(os.environ.get("GATE_AFTER", "/absent"))
        if record.exists() and json.loads(record.read_text())["evaluations"]:
            while Path(os.environ["GATE"]).exists():
                time.sleep(0.02)
        return self.points[index]


class Untouchable(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise AssertionError("A search read the test split.")


def build_task(config, request):
    task, fault = toy.build_task(config, request), config.toy.fault
    if config.toy.width % config.toy.heads:
        raise pipeline.InputError("config.toy.width must be a multiple of config.toy.heads.")

    def loss_fn(model, batch):
        losses = toy.loss_fn(model, batch)
        if model.training and fault == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if model.training and fault == "bug":
            raise KeyError("no such layer")
        if model.training and fault == "disk":
            raise OSError(28, "No space left on device")
        if model.training and fault == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        spoiled = fault == ("nan" if model.training else "nan score")
        return {name: loss * torch.nan for name, loss in losses.items()} if spoiled else losses

    splits = {**task.splits, "train": Gated(task.splits["train"])}
    splits |= {"test": Untouchable()} if config.toy.sealed_test else {}
    return dataclasses.replace(task, loss_fn=loss_fn, splits=splits)


def get_config():
    config = toy.get_config()
    config.task = build_task
    config.toy.update(fault="", sealed_test=False, width=8, heads=2, label="plain")
    config.optim.update(lr=0.002, schedule="cosine")
    config.guard.max_bad_steps = 2
    config.train.steps = 20
    config.tune.update(trials=6, epochs=4, epoch_examples=EPOCH_STEPS * config.data.batch_size)
    config.tune.spaces.optimizer = (
        ("optim.name", "choice", ("sgd", "adamw")),
        ("optim.lr", "log_uniform", 1e-4, 0.3),
        ("optim.momentum", "uniform", 0.5, 0.95, {"optim.name": "sgd"}),
    )
    return config
