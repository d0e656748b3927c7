"""Sharpness-aware minimisation: the gradient is taken a short way uphill from the weights.

python main.py --config=docs/examples/tasks/sam.py
"""

import functools
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import pipeline
from pipeline.configs.base import get_config as base_config


def sam_grads(
    state: pipeline.TrainState, batch: list[Tensor], radius: float
) -> tuple[dict[str, Tensor], Any]:
    grads, aux = pipeline.compute_grads(state, batch)
    scale = radius / (torch.nn.utils.get_total_norm(grads.values()) + 1e-12)
    uphill = {name: param + scale * grads[name] for name, param in state.params.items()}
    sharp_grads, _ = pipeline.compute_grads(state.replace(params=uphill), batch)
    return sharp_grads, aux  # The loss that is logged, and any BatchNorm statistics, are the first pass's.


def rings(size: int, seed: int) -> TensorDataset:
    points = torch.randn(size, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(points, (points.norm(dim=1) > 1.2).long())


def build_task(config: ConfigDict) -> pipeline.Task:
    return pipeline.Task(
        model=nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(config.model.dropout), nn.Linear(32, 2)),
        loss_fn=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        step_fn=pipeline.make_step(functools.partial(sam_grads, radius=config.sam.radius)),
        splits={"train": rings(2048, seed=0), "val": rings(256, seed=1)},
        eval_fn=lambda model, batch: model(batch[0]).argmax(1),
        score_fn=lambda batch, predicted: {"accuracy": predicted == batch[1]},
    )


def get_config() -> ConfigDict:
    config = base_config()
    config.task = build_task
    config.sam = {"radius": 0.05}
    config.model.dropout = 0.1
    config.train.epochs = 3.0
    config.optim.update(name="sgd", lr=0.1)
    return config
