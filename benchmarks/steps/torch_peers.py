"""A plain PyTorch step, and one with torch.compile and fused AdamW."""

import itertools
from typing import Any

import torch

from benchmarks.steps import ours
from benchmarks.steps.pacing import Pacer
from benchmarks.task_module import TaskModule
from benchmarks.workloads import Workload
from pipeline.core import precision
from pipeline.run.loop import allocator


def run(workload: Workload, tuned: bool, pacer: Pacer) -> None:
    config = workload.config(("compile", "off"))
    state, batches = ours.start(config, workload.model.batches)
    module, optim = TaskModule(config, state.device), config.optim
    params = [param for param in module.parameters() if param.requires_grad]
    pacer.ready()
    optimizer = torch.optim.AdamW(
        params, optim.lr, eps=optim.eps, weight_decay=optim.weight_decay, fused=tuned or None
    )
    if tuned:
        module.spare_recurrent_layers()
    forward: Any = torch.compile(module) if tuned else module
    with allocator.keeping_freed_memory():
        for batch in itertools.cycle(batches):
            pacer.tick()
            with precision.autocast(config.precision, state.device):
                loss = forward(batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(params, optim.clip_norm, foreach=tuned or None)
            optimizer.step()
            optimizer.zero_grad()
            pacer.record(loss.detach())
