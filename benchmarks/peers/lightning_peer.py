"""Lightning, with a compiled model and a fused optimizer. For the bare step, all else is switched off."""

from collections.abc import Iterator
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from benchmarks.peers.torch_peers import Peer
from benchmarks.peers.workloads import CLIP_NORM

_PRECISIONS: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


class _Module(lightning.LightningModule):
    def __init__(self, peer: Peer) -> None:
        super().__init__()
        self.peer, self.compiled = peer, torch.compile(peer.module)

    def training_step(self, batch: Any) -> Tensor:
        loss = self.compiled(batch)
        self.peer.pacer.record(loss.detach())
        if self.peer.folder:
            self.log("loss", loss.detach(), batch_size=self.peer.config.data.batch_size)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.peer.adamw(fused=True)

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        # The Trainer's own clipping refuses a fused optimizer under mixed precision.
        torch.nn.utils.clip_grad_norm_(self.peer.params(), CLIP_NORM, foreach=True)

    def transfer_batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        return batch  # It is there already.


class _Batches:
    """Has a length, or the Trainer would fetch one batch ahead, across the end of a round."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    def __len__(self) -> int:
        return 10**9

    def __iter__(self) -> Iterator[Any]:
        return self._peer.batches


def train(peer: Peer) -> None:
    options: dict[str, Any] = {"barebones": True}
    if peer.folder:
        options = {
            "logger": TensorBoardLogger(peer.folder),
            "log_every_n_steps": peer.config.train.log_every,
            "callbacks": [ModelCheckpoint(peer.folder, every_n_train_steps=peer.checkpoint_step + 1)],
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
    trainer = lightning.Trainer(
        accelerator=peer.device.type,
        devices=1,
        precision=_PRECISIONS[peer.config.precision],
        max_epochs=1,
        **options,
    )
    trainer.fit(_Module(peer), _Batches(peer))
