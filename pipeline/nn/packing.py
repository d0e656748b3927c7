"""Rows of many examples laid end to end, and the grid on which each example attends to its own rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def take_rows(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]` for a table [rows, width] and an index of any shape.

    The gradient of plain indexing adds up in an order that varies between runs on several CPU threads.
    """
    # The CPU copies whole rows only if the index is contiguous. Otherwise it goes element by element.
    rows = table.gather(0, index.contiguous().view(-1, 1).expand(-1, table.shape[1]))
    return rows.reshape(*index.shape, table.shape[1])


class Packing(NamedTuple):
    """Where packed rows [rows, ...] lie on a grid [examples, slots, ...]. Zero-padding does no harm."""

    row: Tensor
    """[examples, slots]: the row in each slot; 0 in an empty one."""
    filled: Tensor
    """[examples, slots]: True where a slot holds a row."""
    example: Tensor
    """[rows]: each row's example; 0 for padding."""
    slot: Tensor
    """[rows]: each row's position in its example; 0 for padding."""
    real: Tensor
    """[rows]: False for padding."""

    def to_grid(self, rows: Tensor) -> Tensor:
        """[rows, width] -> [examples, slots, width]. Empty slots hold arbitrary rows."""
        return take_rows(rows, self.row)

    def to_rows(self, grid: Tensor) -> Tensor:
        """[examples, slots, width] -> [rows, width]. Padding rows hold arbitrary slots."""
        return take_rows(grid.flatten(0, 1), self.example * grid.shape[1] + self.slot)


def pack(counts: Sequence[int], *, rows: int = 1, examples: int = 1, slots: int = 1) -> Packing:
    """The packing of examples with `counts` rows each, padded to at least the given sizes."""
    sizes = np.array([*counts] + [0] * (examples - len(counts)))
    filled = np.arange(max([slots, *counts])) < sizes[:, None]
    total = sum(counts)
    row = np.zeros(filled.shape, np.int64)
    row[filled] = np.arange(total)
    places = np.zeros((2, max(rows, total)), np.int64)
    places[:, :total] = filled.nonzero()
    return Packing(*map(torch.from_numpy, (row, filled, *places, np.arange(places.shape[1]) < total)))
