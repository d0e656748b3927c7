"""A diffusion model of points on a circle. A hook draws its samples into TensorBoard and pictures/.

python main.py --config=docs/examples/tasks/diffusion.py
"""

import itertools
import math
from collections.abc import Callable

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

import pipeline
from pipeline.configs.base import get_config as base_config


def velocity(model: nn.Module, noisy: Tensor, angle: Tensor) -> Tensor:
    """`angle` [n, 1] runs from 0, for clean points, to pi / 2, for pure noise."""
    return model(torch.cat([noisy, angle.cos(), angle.sin()], dim=1))


def loss_fn(model: nn.Module, points: Tensor) -> Tensor:
    noise, angle = torch.randn_like(points), torch.rand_like(points[:, :1]) * math.pi / 2
    noisy = angle.cos() * points + angle.sin() * noise
    return (velocity(model, noisy, angle) - (angle.cos() * noise - angle.sin() * points)).square().mean()


def sample(model: nn.Module, like: Tensor) -> Tensor:
    """Deterministic DDIM steps from noise."""
    points = torch.randn_like(like)
    for angle, lower in itertools.pairwise(torch.linspace(math.pi / 2, 0, 21).tolist()):
        predicted = velocity(model, points, torch.full_like(points[:, :1], angle))
        points = math.cos(angle - lower) * points - math.sin(angle - lower) * predicted
    return points


def draw_samples(state: pipeline.TrainState, log: Callable[..., None]) -> None:
    points = pipeline.apply_model(state, sample, torch.empty(4000, 2, device=state.device), ema=True)
    counts = torch.histogramdd(points.cpu(), bins=96, range=[-3.0, 3.0, -3.0, 3.0]).hist
    log("samples", counts / counts.max())


def circle(size: int, seed: int) -> Tensor:
    angles = 2 * math.pi * torch.rand(size, generator=torch.Generator().manual_seed(seed))
    return 2 * torch.stack([angles.cos(), angles.sin()], dim=1)


def build_task(config: ConfigDict) -> pipeline.Task:
    return pipeline.Task(
        model=nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2)),
        loss_fn=loss_fn,
        splits={"train": circle(4096, seed=0), "val": circle(512, seed=1)},
        eval_fn=sample,
        score_fn=lambda points, samples: {"off_circle": (samples.norm(dim=1) - 2).abs()},
        hooks=[pipeline.Hook(draw_samples, every=200)],
    )


def get_config() -> ConfigDict:
    config = base_config()
    config.task = build_task
    config.data.batch_size = 64
    config.train.update(steps=600, eval_every=200, eval_every_epochs=0.0, log_every=100)
    config.optim.update(name="muon", lr=0.02, schedule="warmup_stable_decay", warmup_steps=20, ema_decay=0.95)
    return config
