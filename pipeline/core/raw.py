"""A tensor's bytes."""

import torch
from torch import Tensor


def raw_bytes(tensor: Tensor) -> memoryview:
    """The elements in row-major order, whatever the device, dtype and layout."""
    flat = tensor.detach().cpu().resolve_conj().contiguous()
    # A single element counts as contiguous with any stride, which `view` would refuse.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data
