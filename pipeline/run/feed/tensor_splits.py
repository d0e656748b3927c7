"""Takes a whole batch at once from data that is ready as tensors. It draws nothing, so it needs no seeds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from pipeline.core.task import Batch

Gather = Callable[[Sequence[int]], Batch]


def gather_fn(split: Any) -> Gather | None:
    """Indices -> what torch's default collation makes of those examples. None for any other kind of data.

    A subclass may do anything in `__getitem__`, so only the exact types count.
    """
    if type(split) is Subset:
        inner = gather_fn(split.dataset)
        return inner and (lambda indices: inner([split.indices[index] for index in indices]))
    tensors = split.tensors if type(split) is TensorDataset else [split]
    if not all(type(t) is Tensor and t.layout == torch.strided and not t.is_nested for t in tensors):
        return None

    def gather(indices: Sequence[int]) -> Batch:
        rows = torch.from_numpy(np.array(indices, np.int64))
        parts = [tensor.index_select(0, rows.to(tensor.device)) for tensor in tensors]
        return parts if type(split) is TensorDataset else parts[0]

    return gather
