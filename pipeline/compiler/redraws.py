"""Lets a traced step recompute a part that draws random numbers, as activation checkpointing does.

Checkpointing rewinds torch's generator and draws again, which a graph cannot. So the graph keeps each such
draw, a dropout's mask for example, and the recomputation uses it a second time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.core.modes import UntraceableError

_DROPOUT = torch.ops.aten.native_dropout.default


class KeptDraws(TorchDispatchMode):
    """Tracing draws nothing, so the generator's seed is free to count the draws, and to be rewound."""

    def __init__(self) -> None:
        super().__init__()
        self._first_seed = torch.default_generator.initial_seed()
        self._draws: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_draw(func, args, kwargs):
            return func(*args, **kwargs)
        place = torch.default_generator.initial_seed() - self._first_seed
        if place == len(self._draws):
            result = func(*args, **kwargs)
            self._draws.append((func, result[1] if func is _DROPOUT else _copy(func, result)))
        elif _in_backward() and 0 <= place < len(self._draws) and self._draws[place][0] is func:
            result = _again(func, args, self._draws[place][1])
        else:
            raise UntraceableError("it seeds or rewinds torch's generator")
        torch.default_generator.manual_seed(self._first_seed + place + 1)
        return result


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _is_draw(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the call takes numbers from the global generator."""
    if torch.Tag.nondeterministic_seeded not in func.tags or "backward" in func.__name__:
        return False
    names = [argument.name for argument in func._schema.arguments]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    if given.get("generator") is not None or given.get("train") is False:
        return False
    return "dropout_p" not in names or bool(given.get("dropout_p"))


def _copy(func: Any, result: Any) -> Any:
    """Callers often scale a draw in place. Attention's results are saved for its backward, so none does."""
    return pytree.tree_map_only(
        Tensor, Tensor.detach if "attention" in func.__name__ else Tensor.clone, result
    )


def _again(func: Any, args: Sequence[Any], kept: Any) -> Any:
    if func is _DROPOUT:
        values, rate = args[:2]
        return values * kept * (1 / (1 - rate) if rate < 1 else 0), kept.detach()
    return args[0].copy_(kept) if func._schema.is_mutable else _copy(func, kept)
