"""A task as a peer takes it: an ordinary module."""

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from pipeline.core import carry as carries
from pipeline.core import losses
from pipeline.core.binding import bind
from pipeline.core.task import Batch, Request, Task
from pipeline.nn.crf import CRF
from pipeline.nn.recurrent import BiLSTM
from pipeline.run.config import building


class TaskModule(nn.Module):
    """Batch -> loss. Compiling it compiles the model and the loss."""

    def __init__(self, config: ConfigDict, device: torch.device) -> None:
        super().__init__()
        self.task: Task = building.build_task(config, Request(device=device))
        self.model, recurrence = self.task.model.to(device), self.task.recurrence
        self.binding = bind(self.model, (*self.task.freeze, *config.optim.freeze))
        for name, param in self.model.named_parameters():
            param.requires_grad_(param.requires_grad and name not in self.binding.frozen_names)
        self.carry = carries.initial(recurrence, config.data.batch_size, device) if recurrence else None
        if self.task.prepare_fn:
            with torch.no_grad():
                self.task.prepare_fn(self.model.eval())
        self.train()

    def train(self, mode: bool = True) -> "TaskModule":
        for module, flag in zip(self.binding.modules, self.binding.train_flags, strict=True):
            module.training = mode and flag
        return self

    def spare_recurrent_layers(self) -> None:
        """Keeps torch.compile out of them, since it would unroll them over thousands of characters."""
        for module in self.model.modules():
            if isinstance(module, BiLSTM | CRF):
                module.forward = torch.compiler.disable(module.forward)  # type: ignore[method-assign]

    def forward(self, batch: Batch) -> Tensor:
        recurrence = self.task.recurrence
        arguments = [carries.restart(recurrence, self.carry, batch)] if recurrence else []
        values = losses.read_loss(self.task.loss_fn(self.model, batch, *arguments))
        counts = losses.count(self.task, batch)
        if recurrence:
            self.carry = pytree.tree_map(Tensor.detach, values.carry)
        return losses.shares(values, counts, counts)["loss"]
