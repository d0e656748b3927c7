"""A Wasserstein GAN with a gradient penalty: two losses and two optimizers in one step.

python main.py --config=docs/examples/tasks/gan.py
"""

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

import pipeline
from pipeline import optim
from pipeline.configs.base import get_config as base_config


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs)
    )


def generate(model: nn.ModuleDict, like: Tensor) -> Tensor:
    return model["generator"](torch.randn_like(like))


def critic_loss(model: nn.ModuleDict, real: Tensor) -> dict[str, Tensor]:
    critic, fake = model["critic"], generate(model, real).detach()
    between = torch.lerp(real, fake, torch.rand_like(real[:, :1])).requires_grad_()
    [slope] = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return {
        "critic": critic(fake).mean() - critic(real).mean(),
        "penalty": (slope.norm(dim=1) - 1).relu().square().mean(),
    }


def generator_loss(model: nn.ModuleDict, real: Tensor) -> dict[str, Tensor]:
    return {"generator": -model["critic"](generate(model, real)).mean()}


def step_fn(state: pipeline.TrainState, real: Tensor) -> tuple[pipeline.TrainState, dict[str, Tensor]]:
    grads, aux = pipeline.compute_grads(state, real, loss_fn=critic_loss, wrt=["critic"])
    state, first = pipeline.apply_update(state, grads, aux)
    grads, aux = pipeline.compute_grads(state, real, loss_fn=generator_loss, wrt=["generator"])
    state, second = pipeline.apply_update(state, grads, aux)
    return state, {**second, **first}


def distance(real: Tensor, fake: Tensor) -> dict[str, Tensor]:
    """From each real point to the nearest generated one."""
    return {"distance": torch.cdist(real, fake).amin(1)}


def build_task(config: ConfigDict) -> pipeline.Task:
    points = 0.5 * torch.randn(4608, 2, generator=torch.Generator().manual_seed(0)) + torch.tensor(
        [3.0, -2.0]
    )
    rate, betas = config.optim.lr, (0.5, 0.9)
    return pipeline.Task(
        model=nn.ModuleDict({"generator": mlp(2, 2), "critic": mlp(2, 1)}),
        loss_fn=critic_loss,
        step_fn=step_fn,
        optimizer_fn=lambda total_steps: optim.partition(
            {"generator": optim.adam(rate, betas), "critic": optim.adam(4 * rate, betas)}
        ),
        splits={"train": points[:4096], "val": points[4096:]},
        eval_fn=generate,
        score_fn=distance,
    )


def get_config() -> ConfigDict:
    config = base_config()
    config.task = build_task
    config.data.batch_size = 128
    config.train.update(steps=400, eval_every=100, eval_every_epochs=0.0)
    config.optim.update(lr=5e-4, ema_decay=0.95)
    config.monitor.metric = "distance"
    return config
