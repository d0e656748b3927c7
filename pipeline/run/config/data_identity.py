"""How a run knows its data: by content, so that the data may move but not change."""

import hashlib
import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from pipeline.core.raw import raw_bytes
from pipeline.core.task import Task
from pipeline.data import digests, order, streams

log = logging.getLogger(__name__)

_FEW_EXAMPLES = 16
_MOST_EXAMPLES = 1024
_MOST_EXAMPLE_BYTES = 2**24


@dataclass(frozen=True)
class DataIdentity:
    id: str
    """`Task.data_id`, or a digest of a few examples' numbers. It is in the default directory's name."""
    digest: str
    """Also covers text, files and sample weights. Runs of the first release have none."""

    @classmethod
    def of(cls, task: Task) -> "DataIdentity":
        parts = [digests.files_digest(task.data_files)]
        if task.sample_weights is not None:
            parts.append(digests.examples_digest([np.asarray(task.sample_weights, np.float64)]))
        with order.generators_kept():
            data_id = task.data_id or _numbers_digest(task.splits)
            if not task.data_id:
                parts += [_split_digest(name, split) for name, split in sorted(task.splits.items())]
        return cls(data_id, digests.examples_digest(parts))

    def matches(self, record: Mapping[str, Any]) -> bool:
        """Whether the run whose config.json is `record` had this data."""
        return record["data_id"] == self.id and record.get("data_digest", self.digest) == self.digest


def _split_digest(name: str, split: Any) -> str:
    if (held := _held_in_memory(split)) is not None:
        return digests.examples_digest([held])
    first, second = (_sample_digest(split, _FEW_EXAMPLES) for _ in range(2))
    if first != second:
        log.info(
            "The split %r gives other examples on each reading, so a change of its data would go unnoticed. "
            "Task.data_id or Task.data_files can identify it.",
            name,
        )
        return ""
    return first if isinstance(split, IterableDataset) else _sample_digest(split, _MOST_EXAMPLES)


def _held_in_memory(split: Any) -> Any:
    """All that the split holds, if it only indexes lists or arrays. Otherwise None."""
    if type(split) is Subset:
        return _held_in_memory(split.dataset)
    if type(split) is ConcatDataset:
        parts = [_held_in_memory(part) for part in split.datasets]
        return None if any(part is None for part in parts) else parts
    if type(split) is TensorDataset:
        return split.tensors
    return split if type(split) in (list, tuple, torch.Tensor, np.ndarray) else None


def _sample_digest(split: Any, count: int) -> str:
    return digests.examples_digest(_sample(split, count), _MOST_EXAMPLE_BYTES, least=_FEW_EXAMPLES)


def _sample(split: Any, count: int) -> Iterator[Any]:
    if isinstance(split, IterableDataset):
        order.seed_generators("digest")
        yield from itertools.islice(streams.fresh(split), count)
        return
    indices = _spread(len(split), count)
    for index in np.random.RandomState(0).permutation(indices).tolist():  # Any first few are spread out too.
        order.seed_generators("digest", index)
        yield split[index]


def _spread(length: int, count: int) -> list[int]:
    return np.unique(np.linspace(0, length - 1, min(length, count), dtype=int)).tolist()


def _numbers_digest(splits: Mapping[str, Any]) -> str:
    """Each split's length and the numbers in a few examples. Stored runs are named by it, so it is fixed."""
    sized = {name: split for name, split in sorted(splits.items()) if not isinstance(split, IterableDataset)}
    lengths = repr([(name, len(split)) for name, split in sized.items()])

    def digest() -> str:
        content = hashlib.sha256(lengths.encode())
        for split in sized.values():
            for index in _spread(len(split), _FEW_EXAMPLES):
                order.seed_generators("digest", index)
                for leaf in pytree.tree_leaves(split[index]):
                    content.update(_numbers_of(leaf))
        return content.hexdigest()

    first, second = digest(), digest()
    # A data set with a generator of its own never repeats itself, and is known by its lengths alone.
    return first if first == second else hashlib.sha256(lengths.encode()).hexdigest()


def _numbers_of(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        return bytes(raw_bytes(leaf))
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
        return leaf.tobytes()
    return repr(leaf).encode() if isinstance(leaf, int | float) else b""
