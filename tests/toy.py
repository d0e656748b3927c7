"""A user's own task and config, small enough to train in a fraction of a second."""

import os
import random
import time

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import pipeline
from pipeline.configs.base import get_config as base_config


class Points(torch.utils.data.Dataset):
    """Three classes in four dimensions. Training visits add noise from all three global generators."""

    def __init__(self, count, seed, settings, noisy=False):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
        self.settings, self.noisy = settings, noisy

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        label = x[:3].argmax()
        if self.noisy:
            x = x + 0.05 * (torch.randn(4) + np.random.randn() + random.random())
            if index == int(os.environ.get("TOY_BAD_RECORD", -1)):
                raise pipeline.InputError(f"points.txt, record {index}: not a point.")
            time.sleep(float(os.environ.get("TOY_SLEEP", 0)))
        return {"x": x, "y": label, "index": index, "counted": index % 3 > 0}


def loss_fn(model, batch):
    losses = F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
    return {"fit": (losses * batch["counted"]).sum(), "all": 0.1 * losses.mean()}


def build_task(config, request):
    toy = config.toy
    norm = nn.BatchNorm1d(8) if toy.batchnorm else nn.Identity()
    model = nn.Sequential(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(config.model.dropout), nn.Linear(8, 3))
    splits = {"train": Points(toy.examples, toy.data_seed, toy, noisy=True), "test": Points(20, 2, toy)}
    splits |= {name: Points(toy.val_examples, 100 + place, toy) for place, name in enumerate(toy.val_splits)}
    return pipeline.Task(
        model,
        loss_fn,
        count_fn=lambda batch: {"fit": batch["counted"].sum()},
        eval_fn=lambda model, batch: model(batch["x"]),
        empty_fn=lambda batch: ~batch["counted"],
        splits={"predict": Points(11, 3, toy)} if request.mode == "predict" else splits,
        score_fn=lambda batch, logits: {"accuracy": logits.argmax(1) == batch["y"]},
        baselines={"first class": lambda model, batch: F.one_hot(0 * batch["y"], 3)},
        predict_fn=lambda examples, logits: [
            {"id": f"../{example['index']}", "label": row.argmax()}
            for example, row in zip(examples, logits, strict=True)
        ],
        draw_fn=lambda example, record: Image.new("RGB", (8, 8), (80 * int(example["y"]), 0, 0)),
        assets={"classes": ["a", "b", "c"]},
        data_id=f"points-{toy.data_seed}",
    )


def get_config():
    config = base_config()
    config.task = build_task
    config.device = "cpu"
    config.toy = dict(examples=50, val_examples=21, val_splits=("val",), batchnorm=True, data_seed=0)  # noqa: C408
    config.model.dropout = 0.1
    config.data.batch_size = 8
    config.train.steps = 12
    config.train.log_every = 2
    config.optim.lr = 0.03
    config.log.tensorboard = False
    config.log.pictures = 0
    return config
