"""How one update's examples are shared among micro-batches and processes."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipeline.core.batches import even_bounds
from pipeline.core.parallel import DataParallel


@dataclass(frozen=True)
class BatchPlan:
    """The whole batch is cut into micro-batches, and each process takes a share of each of them."""

    batch_size: int
    """Examples in one update, over all processes and micro-batches."""
    accum_steps: int = 1
    group: DataParallel = field(default_factory=DataParallel)
    may_compile: bool = False
    """Whether the step may be compiled, so that padding batches to a few shapes is worth planning."""

    @property
    def own_ranges(self) -> list[tuple[int, int]]:
        """For each micro-batch, the (start, stop) in the whole batch of this process's examples."""
        ranges = []
        for start, stop in even_bounds(self.batch_size, self.accum_steps):
            first, last = even_bounds(stop - start, self.group.size)[self.group.rank]
            ranges.append((start + first, start + last))
        return ranges

    @property
    def own_size(self) -> int:
        """The examples that this process has in one update."""
        return sum(stop - start for start, stop in self.own_ranges)

    @property
    def largest_share(self) -> int:
        """The most examples that any process collates at a time."""
        return -(-self.batch_size // (self.accum_steps * self.group.size))

    def own_rows(self, rows: Tensor) -> Tensor:
        """This process's rows of a tensor [batch_size, ...]."""
        return torch.cat([rows[start:stop] for start, stop in self.own_ranges])
