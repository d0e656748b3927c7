"""A Transformer of 100 M parameters with AdamW: the sharded step against torch's, and a run's peak memory.

export OMP_NUM_THREADS=1
torchrun --nproc-per-node=2 --master-addr=127.0.0.1 -m benchmarks.sharding step
torchrun --nproc-per-node=2 --master-addr=127.0.0.1 -m benchmarks.sharding memory [weights|optimizer|nothing]
python -m benchmarks.sharding memory
"""

import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

import pipeline
from benchmarks import timing
from benchmarks.processes import steps_from
from pipeline import optim
from pipeline.configs.base import get_config
from pipeline.run.processes import exchange, launch

LAYERS, WIDTH, BATCH_SIZE, TOKENS, ROUNDS = 8, 1024, 8, 32, 5
RATE, EPS = 1e-4, 1e-4


def build_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0.0, batch_first=True) for _ in range(LAYERS))
    )


def examples(count: int) -> Tensor:
    return torch.randn(count, TOKENS, WIDTH, generator=torch.Generator().manual_seed(1))


def loss_fn(model: nn.Module, batch: Tensor) -> Tensor:
    return F.mse_loss(model(batch), batch.flip(1))


def our_step(batch: Tensor) -> Callable[[], float]:
    state = pipeline.init_state(
        pipeline.Task(build_model(), loss_fn),
        optim.adamw(RATE, eps=EPS, clip_norm=1.0),
        device=batch.device,
        parallel=pipeline.DataParallel.current(shard_weights=True),
        donate=True,
    )
    return steps_from(state, batch)


def torchs_step(batch: Tensor) -> Callable[[], float]:
    from torch.distributed.fsdp import fully_shard

    model, mesh = build_model(), dist.init_device_mesh(batch.device.type, (dist.get_world_size(),))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=EPS, fused=True)

    def step() -> float:
        loss = loss_fn(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        return float(total) / dist.get_world_size()

    return step


def compare_steps() -> None:
    group, device = pipeline.init_distributed()
    if group.size == 1:
        raise SystemExit(__doc__)
    batch = examples(BATCH_SIZE).chunk(group.size)[group.rank].to(device)
    routes = {"fully_shard": torchs_step(batch), "shard_weights": our_step(batch)}
    seconds, processor, losses = ({name: list[float]() for name in routes} for _ in range(3))
    for _ in range(ROUNDS + 1):
        for name, step in routes.items():
            dist.barrier()
            start, used = time.perf_counter(), time.process_time()
            losses[name].append(step())
            seconds[name].append(time.perf_counter() - start)
            processor[name].append(time.process_time() - used)
    torch.testing.assert_close(losses["shard_weights"], losses["fully_shard"], rtol=1e-4, atol=0)
    if group.is_main:
        print(f"{timing.describe(device)}, {group.size} processes")
        for name, times in seconds.items():
            ratios = [own / theirs for own, theirs in zip(times[1:], seconds["fully_shard"][1:], strict=True)]
            print(
                f"{name:>13}: {statistics.median(times[1:]):.2f} s a step, {statistics.median(ratios):.2f} "
                f"of fully_shard's ({min(ratios):.2f}-{max(ratios):.2f}), "
                f"{statistics.median(processor[name][1:]):.2f} s of processor time, "
                f"last loss {losses[name][-1]:.5f}"
            )


def build_task(config: Any) -> pipeline.Task:
    return pipeline.Task(build_model(), loss_fn, splits={"train": examples(64), "val": examples(BATCH_SIZE)})


def measure_memory(sharded: str = "weights") -> None:
    """A whole run of four steps that scores and saves after every second one."""
    group, device = pipeline.init_distributed()
    config = get_config()
    with config.ignore_type():
        config.task = build_task
    config.update(compile="off")
    config.data.update(batch_size=BATCH_SIZE)
    config.train.update(steps=4, eval_every=2)
    config.checkpoint.update(every=2)
    config.optim.update(name="adamw", lr=RATE, clip_norm=1.0)
    config.parallel.update(shard_weights=sharded == "weights", shard_optimizer=sharded == "optimizer")
    config.log.update(verbosity="warning", progress=False)
    workdir = exchange.on_main(group, tempfile.mkdtemp)
    try:
        pipeline.train(config, workdir)
    finally:
        if group.is_main:
            shutil.rmtree(workdir)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peaks = exchange.gather(group, torch.cuda.max_memory_allocated() if device.type == "cuda" else peak)
    if group.is_main:
        how = f"{group.size} processes, sharding {sharded}" if group.size > 1 else "one process"
        print(f"Peak on {device.type}, {how}: {', '.join(f'{peak / 1e9:.2f} GB' for peak in peaks)}")


def main(arguments: list[str]) -> None:
    if arguments == ["step"]:
        compare_steps()
    elif arguments[:1] == ["memory"] and arguments[1:] in ([], ["weights"], ["optimizer"], ["nothing"]):
        measure_memory(*arguments[1:])
    else:
        raise SystemExit(__doc__)
    launch.leave()


if __name__ == "__main__":
    main(sys.argv[1:])
