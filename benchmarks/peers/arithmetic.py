"""How much of a step is matrix arithmetic, and how fast this machine does such arithmetic at best."""

import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers import workloads
from benchmarks.peers.torch_peers import LossModule
from benchmarks.peers.workloads import Workload
from pipeline.core import precision


def flops_per_step(workload: Workload) -> float:
    """Of the matrix products and convolutions, forward and backward, on batches without buckets."""
    config = workload.config(compile=False)
    _, state = workloads.build(config)
    batches = workloads.load_batches(state, config, workload.model.batches, bucketed=False)
    module = LossModule(state, config)
    # The counter cannot see into fused attention and recurrent kernels.
    with (
        FlopCounterMode(display=False) as counter,
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.backends.cudnn.flags(enabled=False),
    ):
        for batch in batches:
            module(batch).backward()
    return counter.get_total_flops() / len(batches)


def best_flops_per_second(device: torch.device, precision_name: str) -> float:
    """The fastest of ten products of two large square matrices."""
    side = 8192 if device.type == "cuda" else 1536
    matrix, seconds = torch.randn(side, side, device=device), []
    for _ in range(10):
        start = time.perf_counter()
        with precision.autocast(precision_name, device):
            (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)
