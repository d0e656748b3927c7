"""BatchNorm with statistics for each time step, for a network that is given a whole window at once."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from pipeline.core.sync_batchnorm import batch_sum

_STEPS = contextvars.ContextVar("steps", default=1)


@contextlib.contextmanager
def folded_steps(steps: int) -> Iterator[None]:
    """Inside, each `FrameBatchNorm` takes its batch for [rows * steps, ...]."""
    token = _STEPS.set(steps)
    try:
        yield
    finally:
        _STEPS.reset(token)


class FrameBatchNorm(nn.BatchNorm2d):
    """Computes what one call of `layer` for each time step would, running statistics included.

    Calling the backbone that often would make a compiled step's graph as many times larger.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def __init__(self, layer: nn.BatchNorm2d) -> None:
        super().__init__(layer.num_features, layer.eps, layer.momentum)
        self.load_state_dict(layer.state_dict())
        # timm's layers hold their activation too.
        self.drop, self.act = (getattr(layer, name, nn.Identity()) for name in ("drop", "act"))

    def forward(self, x: Tensor) -> Tensor:
        steps = _STEPS.get()
        if self.training and steps > 1:
            x = self._normalize(x.unflatten(0, (-1, steps))).flatten(0, 1)
        else:
            x = super().forward(x)
        return self.act(self.drop(x))

    def _normalize(self, x: Tensor) -> Tensor:
        """[rows, steps, channels, height, width]"""
        values = x.to(self.weight.dtype)
        own = x[:, 0, 0].numel()
        count = batch_sum(values.new_full((), own))
        mean = batch_sum(values.sum((0, 3, 4))) / count
        centred = values - mean[..., None, None]
        var = batch_sum(centred.square().sum((0, 3, 4))) / count
        with torch.no_grad():
            kept = (1 - self.momentum) ** torch.arange(len(mean), -1, -1, device=x.device, dtype=mean.dtype)
            unbiased = var * count / (count - 1).clamp(min=1)
            for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
                running.copy_(kept[0] * running + self.momentum * (kept[1:, None] * new).sum(0))
            self.num_batches_tracked.add_(len(mean))
        scale = self.weight * (var + self.eps).rsqrt()
        return torch.addcmul(self.bias[:, None, None], centred, scale[..., None, None]).to(x.dtype)


def use_frame_statistics(module: nn.Module) -> None:
    """Replaces every BatchNorm2d under `module`. The weights keep their names."""
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, FrameBatchNorm(child))
