"""The PyTorch loops that we compare with, as their users would write them."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from benchmarks.peers import workloads
from benchmarks.peers.pacing import Pacer
from benchmarks.peers.workloads import CLIP_NORM, EPS, WEIGHT_DECAY, Workload
from pipeline.core import carry as carries
from pipeline.core import losses, precision
from pipeline.core.batches import to_device
from pipeline.core.state import TrainState
from pipeline.core.task import Batch
from pipeline.data.order import Order
from pipeline.nn.crf import CRF
from pipeline.nn.recurrent import BiLSTM


class LossModule(nn.Module):
    """A task as an ordinary module: batch -> loss. Compiling it compiles the model and the loss."""

    def __init__(self, state: TrainState, config: ConfigDict) -> None:
        super().__init__()
        self.model, self.task, self.binding = state.task.model, state.task, state.settings.binding
        for name, param in self.model.named_parameters():
            param.requires_grad_(name in state.params)
        for module in self.model.modules():
            if isinstance(module, BiLSTM | CRF):  # Dynamo would unroll them over thousands of characters.
                module.forward = torch.compiler.disable(module.forward)  # type: ignore[method-assign]
        recurrence = self.task.recurrence
        self.carry = carries.initial(recurrence, config.data.batch_size, state.device) if recurrence else None
        self.train()

    def train(self, mode: bool = True) -> "LossModule":
        for module, flag in zip(self.binding.modules, self.binding.train_flags, strict=True):
            module.training = mode and flag
        return self

    def forward(self, batch: Batch) -> Tensor:
        recurrence = self.task.recurrence
        arguments = [carries.restart(recurrence, self.carry, batch)] if recurrence else []
        values, counts = (
            losses.read_loss(self.task.loss_fn(self.model, batch, *arguments)),
            losses.count(self.task, batch),
        )
        if recurrence:
            self.carry = pytree.tree_map(Tensor.detach, values.carry)
        return losses.shares(values, counts, counts)["loss"]


@dataclass
class Peer:
    """What each loop starts from."""

    module: LossModule
    config: ConfigDict
    device: torch.device
    batches: Iterator[Batch]
    pacer: Pacer
    folder: Path | None
    """For logs and a checkpoint. None when only the bare step is timed."""
    checkpoint_step: int

    def params(self) -> list[Tensor]:
        return [param for param in self.module.parameters() if param.requires_grad]

    def adamw(self, fused: bool) -> torch.optim.AdamW:
        lr = self.config.optim.lr
        return torch.optim.AdamW(self.params(), lr, eps=EPS, weight_decay=WEIGHT_DECAY, fused=fused or None)


def run(loop: Callable[[Peer], None], workload: Workload, whole: bool, pacer: Pacer) -> None:
    """With `whole`, the loop also loads its batches, logs, and saves one checkpoint."""
    config = workload.config(compile=False)
    _, state = workloads.build(config)
    if whole:
        source = _loaded(state, config)
    else:
        source = itertools.cycle(
            workloads.load_batches(state, config, workload.model.batches, bucketed=False)
        )

    def paced() -> Iterator[Batch]:
        while True:
            pacer.tick()
            yield next(source)

    with tempfile.TemporaryDirectory() as folder:
        module = LossModule(state, config)
        pacer.ready()
        loop(
            Peer(
                module,
                config,
                state.device,
                paced(),
                pacer,
                Path(folder) if whole else None,
                workload.steps // 2,
            )
        )


def _loaded(state: TrainState, config: ConfigDict) -> Iterator[Batch]:
    """A DataLoader over our batches' examples, with the task's own frozen stage and cache."""
    task, train = state.task, state.task.splits["train"]
    order = Order(len(train), config.data.batch_size, config.seed, task.sizes)
    loader = DataLoader(
        train,
        batch_sampler=map(order.batch, itertools.count()),  # type: ignore[arg-type]
        collate_fn=task.collate_fn,
        num_workers=config.data.num_workers,
        pin_memory=state.device.type == "cuda",
    )
    for batch in loader:
        with torch.no_grad():
            batch = task.encode_fn(task.model, batch) if task.encode_fn else batch
        cut = task.recurrence.window_fn if task.recurrence else None
        for index in range(task.recurrence.windows if task.recurrence else 1):
            yield to_device(cut(batch, index) if cut else batch, state.device)


def pytorch(peer: Peer, *, fused: bool, compile: bool) -> None:
    optimizer, params = peer.adamw(fused), peer.params()
    forward: Any = torch.compile(peer.module) if compile else peer.module
    board = SummaryWriter(peer.folder) if peer.folder else None
    for step, batch in enumerate(peer.batches):
        with precision.autocast(peer.config.precision, peer.device):
            loss = forward(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(params, CLIP_NORM, foreach=fused or None)
        optimizer.step()
        optimizer.zero_grad()
        peer.pacer.record(loss.detach())
        if board and step % peer.config.train.log_every == 0:
            board.add_scalar("loss", loss.item(), step)
        if peer.folder and step == peer.checkpoint_step:
            torch.save([params, optimizer.state_dict()], peer.folder / "checkpoint.pt")


def accelerate(peer: Peer) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(
        cpu=peer.device.type == "cpu",
        mixed_precision=peer.config.precision.replace("fp32", "no"),
        dynamo_backend="inductor",
        log_with="tensorboard" if peer.folder else None,
        project_dir=peer.folder,
    )
    params = peer.params()
    module, optimizer = accelerator.prepare(peer.module, peer.adamw(fused=True))
    accelerator.init_trackers("run")
    for step, batch in enumerate(peer.batches):
        loss = module(batch)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(params, CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        peer.pacer.record(loss.detach())
        if peer.folder and step % peer.config.train.log_every == 0:
            accelerator.log({"loss": loss.item()}, step)
        if peer.folder and step == peer.checkpoint_step:
            accelerator.save([params, optimizer.state_dict()], peer.folder / "checkpoint.pt")
