"""The scene graph training step: a plain eager PyTorch loop, ours uncompiled, and ours compiled.

    python benchmarks/sgg_step.py --config=configs/sgg.py:small --config.data.root=PATH_TO_VRD

All three train the same model on the same examples, with AdamW and clipping, in interleaved rounds.
The plain loop's batches are packed like ours and not padded to any bucket, so it does the least work.
With --config.model.dropout=0, the routes' mean losses over the first round agree.
"""

import copy
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from absl import app, flags
from ml_collections import config_flags
from torch import Tensor
from torch.utils import _pytree as pytree

import pipeline
from pipeline import optim
from pipeline.tasks.sgg import build_task

CONFIG = config_flags.DEFINE_config_file("config", "configs/sgg.py", "The task's config.")
BATCHES = flags.DEFINE_integer("batches", 100, "Steps in a round.")
ROUNDS = flags.DEFINE_integer("rounds", 9, "Timed rounds.")

Step = Callable[[Any], Tensor]
_RATE, _DECAY, _CLIP = 1e-3, 0.01, 1.0
_EPS = 1e-4  # The default would amplify rounding in biases that have no true gradient.


def plain_loop(task: pipeline.Task, device: torch.device) -> Step:
    model = copy.deepcopy(task.model).to(device).train()
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, _RATE, eps=_EPS, weight_decay=_DECAY)

    def step(batch: Any) -> Tensor:
        assert task.count_fn is not None
        optimizer.zero_grad()
        terms: Any = task.loss_fn(model, batch)
        counts = task.count_fn(batch)
        loss = torch.stack([total / counts[name] for name, total in terms.items()]).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, _CLIP)
        optimizer.step()
        return loss.detach()

    return step


def our_loop(task: pipeline.Task, device: torch.device, jitted: Any) -> Step:
    optimizer = optim.adamw(_RATE, eps=_EPS, weight_decay=_DECAY, clip_norm=_CLIP)
    state = pipeline.init_state(task, optimizer, device=device)

    def step(batch: Any) -> Tensor:
        nonlocal state
        state, metrics = jitted(state, batch)
        return metrics["loss"]

    return step


def make_task(config: Any, mode: str, device: torch.device) -> tuple[pipeline.Task, list[Any]]:
    """The task and its batches as the loop would make them under `config.compile=mode`."""
    config = copy.deepcopy(config)
    config.compile = mode
    torch.manual_seed(config.seed)
    np.random.seed(config.seed)
    task = build_task(config)
    task.model.to(device)
    if task.prepare_fn:
        task.prepare_fn(task.model)
    collate = task.bucket_fn or task.collate_fn
    assert collate is not None
    dataset, batches = task.splits["train"], []
    for _ in range(BATCHES.value):
        batch = collate([dataset[i] for i in np.random.permutation(len(dataset))[: config.data.batch_size]])
        batch = task.encode_fn(task.model, batch) if task.encode_fn else batch
        batches.append(pytree.tree_map(lambda leaf: leaf.to(device), batch))
    return task, batches


class Round(NamedTuple):
    seconds: float
    cpu_seconds: float
    loss: float


def run(step: Step, batches: Sequence[Any]) -> Round:
    start, cpu_start = time.perf_counter(), time.process_time()
    loss = torch.stack([step(batch) for batch in batches]).mean().item()  # Reading it waits for the device.
    return Round(time.perf_counter() - start, time.process_time() - cpu_start, loss)


def print_speeds(rounds: Mapping[str, Sequence[Round]], warm_up: Mapping[str, Round]) -> None:
    """Medians, against the first route. On a busy machine, use one thread and read the speed by CPU time."""
    print(f"{'':26}{'ms/step':>9}{'speed':>8}{'range':>12}{'by CPU time':>13}{'first loss':>12}")
    plain = np.array(next(iter(rounds.values())))
    for name, results in rounds.items():
        seconds = np.array(results)[:, 0]
        speeds, cpu_speeds, _ = (plain / np.array(results)).T
        print(
            f"{name:26}{1000 * np.median(seconds) / BATCHES.value:9.2f}{np.median(speeds):7.2f}x"
            f"{speeds.min():7.2f}-{speeds.max():.2f}{np.median(cpu_speeds):12.2f}x{warm_up[name].loss:12.5f}"
        )


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    config = CONFIG.value
    device = torch.device(config.device.replace("auto", "cuda" if torch.cuda.is_available() else "cpu"))
    (task, unpadded), (padded_task, padded) = (make_task(config, mode, device) for mode in ("off", "on"))
    compiled = pipeline.jit(pipeline.train_step, donate=True)
    uncompiled = pipeline.jit(pipeline.train_step, donate=True, compile=False)
    routes = {
        "plain eager loop": (plain_loop(task, device), unpadded),
        "uncompiled (compile=off)": (our_loop(task, device, uncompiled), unpadded),
        "compiled (compile=on)": (our_loop(padded_task, device, compiled), padded),
    }
    first_step = run(our_loop(padded_task, device, compiled), padded[:1]).seconds
    warm_up = {name: run(*route) for name, route in routes.items()}
    graphs = compiled.num_graphs

    rounds: dict[str, list[Round]] = {name: [] for name in routes}
    for _ in range(ROUNDS.value):
        for name, route in routes.items():
            rounds[name].append(run(*route))

    print(
        f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads, load "
        f"{os.getloadavg()[0]:.1f}"
    )
    print_speeds(rounds, warm_up)
    for part in ("pairs", "objects"):
        print(
            f"padding: {1 - torch.cat([batch[part].real for batch in padded]).float().mean():.1%} of "
            f"the {part}"
        )
    print(
        f"{len({batch['ends'].shape for batch in padded})} buckets, {graphs} graphs after the first "
        f"round and {compiled.num_graphs} at the end; the first compiled step took {first_step:.0f} s"
    )
    if compiled.fallback:
        raise SystemExit(f"The step did not compile: {compiled.fallback}")


if __name__ == "__main__":
    app.run(main)
