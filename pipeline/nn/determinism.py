"""When a layer must replace a kernel whose GPU gradient is summed in no fixed order."""

import torch
from torch import Tensor


def must_be_deterministic(tensor: Tensor) -> bool:
    """Whether deterministic algorithms are on, and the tensor is on a device whose kernels may not be."""
    return torch.are_deterministic_algorithms_enabled() and not tensor.is_cpu
