"""The multiple-trajectory loss: only the mode that ends in the label's direction is regressed."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from pipeline.core.task import Loss
from pipeline.tasks.planning.model import Planner


def take_mode(trajectories: Tensor, modes: Tensor) -> Tensor:
    """[frames, modes, points, 3] and [frames] -> [frames, points, 3]."""
    return torch.take_along_dim(trajectories, modes[:, None, None, None], dim=1)[:, 0]


def frame_losses(logits: Tensor, trajectories: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each frame: the cross-entropy, the smooth L1 loss on each axis [frames, 3], the matched mode."""
    cosines = F.cosine_similarity(trajectories[:, :, -1].detach(), labels[:, None, -1], dim=-1, eps=1e-8)
    matched = (1 - cosines).argmin(1)
    regression = F.smooth_l1_loss(take_mode(trajectories, matched), labels, reduction="none").mean(1)
    return F.cross_entropy(logits, matched, reduction="none"), regression, matched


def loss_fn(
    model: Planner,
    window: Mapping[str, Tensor],
    carry: Mapping[str, Tensor],
    *,
    weight: float,
    window_frames: int,
) -> Loss:
    logits, trajectories, hidden = model(window["frames"], carry["hidden"])
    cls, reg, matched = frame_losses(*(x.flatten(0, 1) for x in (logits, trajectories, window["labels"])))
    axes = reg.mean(0)
    usage = (matched[:, None] == torch.arange(model.modes, device=matched.device)).float().mean(0)
    share = logits.shape[1] / window_frames  # A frame weighs the same in a shorter last window.
    return Loss(
        {"cls": share * cls.mean(), "reg": share * weight * axes.mean()},
        metrics={
            **{f"reg_{name}": value for name, value in zip("xyz", axes, strict=True)},
            **{f"mode_{mode}": value for mode, value in enumerate(usage)},
        },
        carry={"hidden": hidden},
    )
