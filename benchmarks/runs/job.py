"""What a peer's script is given: a module, its batches, a way to score it, and the run's settings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.user_models import USER_MODELS, loss_fn


@dataclass(frozen=True)
class Settings:
    """The values of purestep's config. They travel as JSON, so that a user's script need not import it."""

    model: str
    data: str | None
    overrides: list[tuple[str, str | None]]
    folder: str
    device: str
    precision: str
    steps: int
    eval_every: int
    log_every: int
    batch_size: int
    dropout: float
    lr: float
    eps: float
    weight_decay: float
    clip_norm: float


@dataclass(frozen=True)
class Job:
    settings: Settings
    module: nn.Module
    """Batch -> loss."""
    batches: Iterator[Any]
    """Endless, and on the device."""
    score: Callable[[], float]
    """The monitored metric on the validation split, for a module in eval mode."""
    conclude: Callable[[], object] = lambda: None
    """Any scoring that only the end of a run does."""

    def params(self) -> list[Tensor]:
        return [param for param in self.module.parameters() if param.requires_grad]

    def adamw(self, fused: bool) -> torch.optim.AdamW:
        s = self.settings
        return torch.optim.AdamW(
            self.params(), s.lr, eps=s.eps, weight_decay=s.weight_decay, fused=fused or None
        )

    def autocast(self) -> torch.autocast:
        device, low = torch.device(self.settings.device), self.settings.precision == "bf16"
        return torch.autocast(device.type, torch.bfloat16, enabled=low)

    def validate(self, fn: Callable[[], Any] | None = None) -> Any:
        self.module.eval()
        with torch.no_grad(), self.autocast():
            result = (fn or self.score)()
        self.module.train()
        return result


class _WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: list[Tensor]) -> Tensor:
        return loss_fn(self.model, batch)


def user_job(settings: Settings) -> Job:
    user, device, size = USER_MODELS[settings.model], settings.device, settings.batch_size
    torch.manual_seed(0)
    module, splits = _WithLoss(user.build(settings.dropout)).to(device), user.splits()

    def read(loader: DataLoader[Any]) -> Iterator[list[Tensor]]:
        return ([part.to(device, non_blocking=True) for part in batch] for batch in loader)

    def batches() -> Iterator[list[Tensor]]:
        loader = DataLoader(splits["train"], size, shuffle=True, drop_last=True, pin_memory=device != "cpu")
        while True:
            yield from read(loader)

    def score() -> float:
        total = sum(module(batch) * len(batch[0]) for batch in read(DataLoader(splits["val"], size)))
        return float(total) / len(splits["val"])

    return Job(settings, module, batches(), score)
