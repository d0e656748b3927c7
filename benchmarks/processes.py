"""Two one-thread processes against one, on the same batch of a compute-bound model, and the bytes they send.

OMP_NUM_THREADS=1 torchrun --nproc-per-node=2 --master-addr=127.0.0.1 benchmarks/processes.py
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import pipeline
from pipeline import optim
from pipeline.core.deferred import Deferred

BATCH_SIZE, STEPS, ROUNDS = 64, 3, 9


class Traffic(TorchDispatchMode):
    """Counts collectives, and the bytes that this process hands to them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls = self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Deferred) for kind in types):
            return NotImplemented  # A sharded weight goes first, so that the gathering is seen here.
        if func.namespace == "_c10d_functional" and "wait" not in func.__name__:
            self.calls, self.bytes = self.calls + 1, self.bytes + args[0].nbytes
        return func(*args, **(kwargs or {}))


def loss_fn(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return F.mse_loss(model(batch["x"]), batch["y"])


def stepper(group: pipeline.DataParallel, device: torch.device) -> Callable[[], float]:
    """A function that takes one step on this process's share of the batch, and returns the global loss."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    task = pipeline.Task(nn.TransformerEncoder(layer, 4, enable_nested_tensor=False), loss_fn)
    batch = {key: torch.randn(BATCH_SIZE, 64, 256).chunk(group.size)[group.rank].to(device) for key in "xy"}
    state = pipeline.init_state(
        task, optim.adamw(1e-3, eps=1e-4, clip_norm=1.0), device=device, parallel=group
    )
    return steps_from(state, batch)


def steps_from(state: pipeline.TrainState, batch: Any) -> Callable[[], float]:
    jitted = pipeline.jit(pipeline.train_step, donate=True, compile=False)

    def step() -> float:
        nonlocal state
        state, metrics = jitted(state, batch)
        return float(metrics["loss"])

    return step


def main() -> None:
    group, device = pipeline.init_distributed()
    if group.size == 1:
        raise SystemExit(__doc__)
    routes = {
        "alone": stepper(pipeline.DataParallel(), device) if group.rank == 0 else lambda: 0.0,
        "together": stepper(group, device),
        "optimizer": stepper(pipeline.DataParallel.current(shard_optimizer=True), device),
        "weights": stepper(pipeline.DataParallel.current(shard_weights=True), device),
    }
    traffic = {name: Traffic() for name in routes}
    for name, step in routes.items():
        step()  # Sharded weights are fetched ahead from the second step on.
        with traffic[name]:
            step()
    seconds: dict[str, list[float]] = {name: [] for name in routes}
    losses = {}
    for _ in range(ROUNDS):
        for name, step in routes.items():
            dist.barrier()
            start = time.perf_counter()
            losses[name] = [step() for _ in range(STEPS)][-1]
            seconds[name].append((time.perf_counter() - start) / STEPS)
    if group.rank == 0:
        print(f"torch {torch.__version__}, {device}, {group.size} x {torch.get_num_threads()} thread(s)")
        for name, times in seconds.items():
            ratios = [alone / ours for alone, ours in zip(seconds["alone"], times, strict=True)]
            print(
                f"{name:>9}: {1000 * statistics.median(times):6.0f} ms, {statistics.median(ratios):.2f}x "
                f"({min(ratios):.2f}-{max(ratios):.2f}), {traffic[name].calls} collectives, "
                f"{traffic[name].bytes / 1e6:.2f} MB, last loss {losses[name]:.5f}"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
