"""Your own task, with the loop's checkpoints, logs, early stopping and resuming.

purestep --config=own_task.py --workdir=runs/rings --config.model.width=64
purestep --config=own_task.py --workdir=runs/rings --mode=eval --split=test
purestep --config=own_task.py --workdir=runs/rings --mode=export --output=rings.safetensors
"""

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import pipeline
from pipeline.configs.base import get_config as base_config


def rings(size: int, seed: int) -> TensorDataset:
    points = torch.randn(size, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(points, (points.norm(dim=1) > 1.2).long())


def loss_fn(model: nn.Module, batch: list[Tensor]) -> Tensor:
    points, labels = batch
    return nn.functional.cross_entropy(model(points), labels)


def build_task(config: ConfigDict) -> pipeline.Task:
    width = config.model.width
    return pipeline.Task(
        model=nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 2)),
        loss_fn=loss_fn,
        splits={"train": rings(2048, seed=0), "val": rings(256, seed=1), "test": rings(256, seed=2)},
        eval_fn=lambda model, batch: model(batch[0]).argmax(1),
        score_fn=lambda batch, predicted: {"accuracy": predicted == batch[1]},  # Averaged over the split.
    )


def get_config() -> ConfigDict:
    config = base_config()
    config.task = build_task
    config.model.width = 32
    config.train.epochs = 3.0
    config.optim.lr = 0.02
    config.monitor.update(metric="accuracy", mode="max")
    return config
