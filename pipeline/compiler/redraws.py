"""Lets a traced step draw the same random numbers twice.

Activation checkpointing rewinds torch's generator, and two calls of `compute_grads` with one state seed it
alike. A graph can do neither. So it keeps each draw, a dropout's mask for example, and uses it again.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.core.modes import UntraceableError

_DROPOUT = torch.ops.aten.native_dropout.default


@dataclass
class _Draw:
    """A draw of a stream, and the draws that have been seen to follow it, by operator and arguments."""

    kept: Any = None
    following: dict[Hashable, "_Draw"] = field(default_factory=dict)


class KeptDraws(TorchDispatchMode):
    """Tracing draws nothing, so the generator's seed is free to count the draws, and to be rewound."""

    def __init__(self) -> None:
        super().__init__()
        self._first_seed = torch.default_generator.initial_seed()
        self._draws: list[tuple[Any, Any]] = []
        self._last = _Draw()
        self._streams: dict[Any, _Draw] = {None: self._last}

    @property
    def streams(self) -> list[Any]:
        """The names of the streams that drew something. None stands for draws outside any stream."""
        return [name for name, start in self._streams.items() if start.following]

    @contextlib.contextmanager
    def stream(self, name: Hashable) -> Iterator[None]:
        """Starts the stream's draws anew: those that it has made before come out the same again."""
        outer, self._last = self._last, self._streams.setdefault(name, _Draw())
        try:
            yield
        finally:
            self._last = outer

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Shares no draw with what comes before or after, as if it were another call of the step."""
        outer = self._last, self._streams
        self._last, self._streams = _Draw(), {}
        try:
            yield
        finally:
            self._last, self._streams = outer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_draw(func, args, kwargs):
            return func(*args, **kwargs)
        place = torch.default_generator.initial_seed() - self._first_seed
        if place == len(self._draws):
            result = self._next(func, args, kwargs)
            self._draws.append((func, self._last.kept))
        elif _in_backward() and 0 <= place < len(self._draws) and self._draws[place][0] is func:
            result = _again(func, args, self._draws[place][1])
        else:
            raise UntraceableError("it seeds or rewinds torch's generator")
        torch.default_generator.manual_seed(self._first_seed + place + 1)
        return result

    def _next(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = func, repr(pytree.tree_map_only(Tensor, lambda t: (t.shape, t.dtype), (args, kwargs)))
        draw = self._last.following.get(call)
        if draw is None:
            result = func(*args, **kwargs)
            draw = self._last.following[call] = _Draw(result[1] if func is _DROPOUT else _copy(func, result))
        elif _depends_on_values(func, args, kwargs):
            raise UntraceableError(f"it runs the model twice with one seed, and a graph cannot repeat {func}")
        else:
            result = _again(func, args, draw.kept)
        self._last = draw
        return result


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _is_draw(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the call takes numbers from the global generator."""
    if torch.Tag.nondeterministic_seeded not in func.tags or "backward" in func.__name__:
        return False
    names = [argument.name for argument in func._schema.arguments]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    if given.get("generator") is not None or given.get("train") is False or given.get("training") is False:
        return False
    return "dropout_p" not in names or bool(given.get("dropout_p"))


def _depends_on_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the numbers depend on a tensor's values, as `multinomial`'s do, and not only on its shape."""
    tensors = sum(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves((args, kwargs)))
    takes_shape = func is _DROPOUT or func._schema.is_mutable or "_like" in func.__name__
    return tensors > takes_shape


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
