"""Lightning, with a fused optimizer and without its progress bar."""

from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from benchmarks.runs.job import Job

_PRECISIONS: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed"}


class _Module(lightning.LightningModule):
    def __init__(self, job: Job, compile: bool) -> None:
        super().__init__()
        self.job, self.params = job, job.params()
        self.loss: Any = torch.compile(job.module) if compile else job.module
        self.scores: list[float] = []

    def training_step(self, batch: Any) -> Tensor:
        loss = self.loss(batch)
        self.log("loss", loss.detach(), batch_size=self.job.settings.batch_size)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step % self.job.settings.eval_every == 0:
            self.scores.append(self.job.validate())
            self.logger.log_metrics({"val": self.scores[-1]}, self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.params  # The other routes do not store frozen weights either.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.job.adamw(fused=True)

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        # The Trainer's own clipping refuses a fused optimizer under mixed precision.
        torch.nn.utils.clip_grad_norm_(self.params, self.job.settings.clip_norm, foreach=True)

    def transfer_batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        return batch  # It is there already.


def train(job: Job, compile: bool) -> list[float]:
    settings, module = job.settings, _Module(job, compile)
    trainer = lightning.Trainer(
        accelerator=torch.device(settings.device).type,
        devices=1,
        precision=_PRECISIONS[settings.precision],
        max_steps=settings.steps,
        logger=TensorBoardLogger(settings.folder),
        log_every_n_steps=settings.log_every,
        callbacks=[ModelCheckpoint(settings.folder, every_n_train_steps=settings.eval_every)],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, job.batches)
    return module.scores
