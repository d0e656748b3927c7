"""A task's torchmetrics objects, updated with every batch of a split.

Each process feeds its own copies with the batches of all processes, in the split's order. So any metric is
exact, whether or not its state can be added up, and no example is repeated to even out the processes.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.core.batches import to_device
from pipeline.core.errors import InputError


class MetricObjects:
    def __init__(self, metrics: Mapping[str, Any], device: torch.device) -> None:
        self._metrics = {name: copy.deepcopy(metric).to(device) for name, metric in metrics.items()}
        self._device = device
        for metric in self._metrics.values():
            metric.reset()
            for part in metric.modules():
                part.distributed_available_fn = lambda: False  # Its own synchronisation would count twice.

    def update(self, inputs: Any) -> None:
        """`inputs` are `update`'s arguments: a tuple, a dict of keywords, or a single one."""
        inputs = to_device(inputs, self._device)
        for metric in self._metrics.values():
            if isinstance(inputs, Mapping):
                metric.update(**inputs)
            else:
                metric.update(*(inputs if isinstance(inputs, tuple) else [inputs]))

    def compute(self) -> dict[str, float]:
        """A dict's entries become "name/key", and a vector's "name/0", "name/1" and so on."""
        return _numbers({name: metric.compute() for name, metric in self._metrics.items()}, "")


def _numbers(values: Mapping[Any, Any], prefix: str) -> dict[str, float]:
    numbers: dict[str, float] = {}
    for key, value in values.items():
        if isinstance(value, Tensor):
            value = value.item() if value.ndim == 0 else value.tolist()
        if isinstance(value, int | float):
            numbers[f"{prefix}{key}"] = float(value)
        elif isinstance(value, Mapping | list | tuple):
            numbers |= _numbers(
                value if isinstance(value, Mapping) else dict(enumerate(value)), f"{prefix}{key}/"
            )
        else:
            raise InputError(f"The metric {prefix}{key} gave a {type(value).__name__}, not numbers.")
    return numbers
