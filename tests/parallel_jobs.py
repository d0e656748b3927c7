"""What the processes of the distributed tests run."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import pipeline
from pipeline import cli, optim
from pipeline.core import sharding
from pipeline.core.batches import even_bounds, take_rows
from pipeline.core.state_tree import named_tensors

BATCH_SIZE = 14


class NormAct(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(1, 3, 2, bias=False), NormAct(3), nn.Linear(12, 3)
        self.scale = nn.Parameter(torch.tensor(1.0))  # Fewer elements than processes.

    def forward(self, x):
        return self.scale * self.head(checkpoint(self.norm, self.conv(x), use_reentrant=False).flatten(1))


def loss_fn(model, batch):
    each = F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
    return {"counted": (each * batch["mask"]).sum(), "mean": each.mean()}


def ten_steps(optimizer, compile, group, poisoned_step=None):
    """Ten updates of two micro-batches, of which this process takes its share."""
    torch.manual_seed(group.rank)  # Every process builds other weights; all must start from rank 0's.
    task = pipeline.Task(Net(), loss_fn, count_fn=lambda batch: {"counted": batch["mask"].sum()})
    state = pipeline.init_state(task, optimizer, ema_decay=0.8, parallel=group)
    step = pipeline.jit(pipeline.train_step, donate=True, compile=bool(compile), backend=compile or "fx")
    losses = []
    for number in range(10):
        torch.manual_seed(number)
        batch = {"x": torch.randn(BATCH_SIZE, 1, 3, 3), "y": torch.randint(3, (BATCH_SIZE,))}
        batch["mask"] = torch.rand(BATCH_SIZE) > 0.5
        if number == poisoned_step:
            batch["mask"] = batch["mask"].float()
            batch["mask"][-1] = torch.nan
        start, stop = even_bounds(BATCH_SIZE // 2, group.size)[group.rank]
        parts = [take_rows(batch, offset + start, offset + stop) for offset in (0, BATCH_SIZE // 2)]
        state, metrics = step(state, pipeline.MicroBatches(parts))
        losses.append(metrics["loss"])
    assert step.fallback is None, step.fallback
    parts, whole = sharding.parts(state), sharding.parts(pipeline.gather_state(state))
    for name, part in parts.items():
        assert torch.equal(part.values, whole[name].values[part.rows or ...]), name
        assert part.shape == whole[name].shape, name
    state = sharding.with_parts(state, {name: part.values for name, part in parts.items()}, "The parts")
    held = sum(tensor.numel() for tensor in state.opt_state[optimizer.slots[0]].values())
    return {**named_tensors(pipeline.gather_state(state)), "losses": torch.stack(losses).nan_to_num(-1)}, held


CASES = {
    "sgd": (optim.sgd(0.1, momentum=0.9, clip_norm=0.5), None, False, None),
    "sharded adam": (optim.adamw(0.01, eps=1e-4, clip_norm=0.5), None, True, None),
    "traced sharded adam": (optim.adamw(0.01, eps=1e-4), "fx", True, None),
    "NaN on the last rank": (optim.sgd(0.1, momentum=0.9), None, True, 4),
    "inductor": (optim.sgd(0.1, momentum=0.9), "inductor", True, None),
}


def run_cases(folder, names):
    group, _ = pipeline.init_distributed("cpu")
    results = {}
    for name in names:
        optimizer, compile, shard, poisoned_step = CASES[name]
        own = pipeline.DataParallel.current(sync_batchnorm=True, shard_optimizer=shard)
        results[name] = ten_steps(optimizer, compile, own, poisoned_step)
    torch.save(results, folder / f"{group.rank}.pt")
    torch.distributed.destroy_process_group()


def commands(*command_lines):
    """Several commands in one group of processes, which each would otherwise leave at its end."""
    from pipeline.run.processes import launch

    leave, launch.leave = launch.leave, lambda: None
    status = max(cli.run(arguments) for arguments in command_lines)
    leave()
    return status
