"""How much of a step is matrix arithmetic, and how fast this machine does such arithmetic at best."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Size
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers import workloads
from benchmarks.peers.torch_peers import LossModule
from benchmarks.peers.workloads import Workload
from pipeline.core import precision


@contextlib.contextmanager
def counting() -> Iterator[FlopCounterMode]:
    """torch's counter cannot see into fused attention and recurrent kernels, so they are unfused or told."""
    formulas = {
        torch.ops.aten.mkldnn_rnn_layer: _lstm_flops,
        torch.ops.aten.mkldnn_rnn_layer_backward: partial(_lstm_flops, passes=2),
    }
    with (
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.cudnn.flags(enabled=False),
    ):
        yield counter


def _lstm_flops(
    inputs: Size, input_weight: Size, hidden_weight: Size, *_: Any, passes: int = 1, **__: Any
) -> int:
    return 2 * passes * math.prod(inputs[:-1]) * (math.prod(input_weight) + math.prod(hidden_weight))


def flops_per_step(workload: Workload) -> float:
    """Of the matrix products and convolutions, forward and backward, on batches without buckets."""
    config = workload.config(compile=False)
    _, state = workloads.build(config)
    batches = workloads.load_batches(state, config, workload.model.batches, bucketed=False)
    module = LossModule(state, config)
    with counting() as counter:
        for batch in batches:
            module(batch).backward()
    return counter.get_total_flops() / len(batches)


def best_flops_per_second(device: torch.device, precision_name: str, clock: Callable[[], float]) -> float:
    """The fastest of ten products of two large square matrices."""
    side = 8192 if device.type == "cuda" else 1536
    matrix, seconds = torch.randn(side, side, device=device), []
    for _ in range(10):
        start = clock()
        with precision.autocast(precision_name, device):
            (matrix @ matrix)[0, 0].item()
        seconds.append(clock() - start)
    return 2 * side**3 / min(seconds)
