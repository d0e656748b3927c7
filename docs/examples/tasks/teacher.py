"""Mean teacher: a few points have labels, and on the rest the model must agree with its averaged weights.

python main.py --config=docs/examples/tasks/teacher.py
"""

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import pipeline
from pipeline.configs.base import get_config as base_config

RAMP_STEPS = 100


def loss_fn(model: nn.Module, batch: list[Tensor], *, state: pipeline.TrainState) -> dict[str, Tensor]:
    points, labels, labelled = batch
    with torch.no_grad():
        teacher = pipeline.apply_model(state, lambda averaged: averaged(points), ema=True).softmax(1)
    student = model(points + 0.2 * torch.randn_like(points))
    ramp = (state.step / RAMP_STEPS).clamp(max=1)  # The teacher knows nothing at first.
    return {
        "labels": (F.cross_entropy(student, labels, reduction="none") * labelled).sum(),
        "agreement": ramp * F.mse_loss(student.softmax(1), teacher),
    }


def clusters(size: int, seed: int, labelled_share: float) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (size,), generator=generator)
    points = torch.tensor([[1.0, 1], [1, -1], [-1, -1], [-1, 1]])[labels] + 0.3 * torch.randn(
        size, 2, generator=generator
    )
    return TensorDataset(points, labels % 2, torch.arange(size) < labelled_share * size)


def build_task(config: ConfigDict) -> pipeline.Task:
    train = clusters(2048, seed=0, labelled_share=0.02)
    return pipeline.Task(
        model=nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)),
        loss_fn=loss_fn,
        count_fn=lambda batch: {"labels": batch[2].sum()},  # That term is a mean over the labelled points.
        splits={"train": train, "val": clusters(256, seed=1, labelled_share=1)},
        sample_weights=1 + 15 * train.tensors[2],  # A quarter of each batch then has labels.
        eval_fn=lambda model, batch: model(batch[0]).argmax(1),
        score_fn=lambda batch, predicted: {"accuracy": predicted == batch[1]},
    )


def get_config() -> ConfigDict:
    config = base_config()
    config.task = build_task
    config.train.epochs = 3.0
    config.optim.update(lr=0.01, ema_decay=0.95)
    return config
