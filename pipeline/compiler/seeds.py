"""How a compiled step is seeded: by the stream that drew while it was traced, with this call's values."""

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from pipeline.compiler.hidden_state import node_of
from pipeline.compiler.redraws import KeptDraws
from pipeline.core import modes, rng

_ATEN = torch.ops.aten
_COPIES = (_ATEN.clone.default, _ATEN.detach.default, _ATEN.alias.default)


@dataclass(frozen=True)
class Input:
    """The value of one of the graph's inputs, plus a number."""

    place: int
    offset: int = 0


@dataclass(frozen=True)
class _Content:
    nodes: tuple[Node | None, ...]


STEP = Input(0)


class StreamTracer(modes.Tracer):
    """Names each random stream by the inputs that seed it. The graph's first input is `state.step`."""

    def __init__(self, step: int | None, restores_modules: bool) -> None:
        self.restores_modules = restores_modules
        self.draws = KeptDraws()
        self._step = step
        self._places: dict[Node | None, int] = {}

    def set_inputs(self, inputs: Sequence[Tensor]) -> None:
        self._places = {node_of(tensor): place for place, tensor in enumerate(inputs)}
        self.lender = None

    def stream(self, parts: tuple[Any, ...]) -> contextlib.AbstractContextManager[None]:
        return self.draws.stream(tuple(map(self._symbol, parts)))

    def step_number(self, step: Tensor) -> int:
        if self._step is None or self._symbol(step) != STEP:
            raise modes.UntraceableError(
                "it takes several steps in one call, and unfreeze_at may act between them"
            )
        return self._step

    def _symbol(self, part: Any) -> Hashable:
        if isinstance(part, rng.Content):
            leaves = pytree.tree_leaves(part.batch)
            return _Content(tuple(node_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)))
        if not isinstance(part, Tensor):
            return part
        node: Any = node_of(part)
        if node is None:
            with torch.utils._python_dispatch._disable_current_modes():
                return int(part)
        offset = 0
        while node not in self._places:
            if node.target is _ATEN.add.Tensor and type(node.args[1]) is int and not node.kwargs:
                offset += node.args[1]
            elif node.target not in _COPIES:
                return node
            node = node.args[0]
        return Input(self._places[node], offset)


def seed_parts(names: Sequence[Any]) -> tuple[Any, ...] | None:
    """Of the streams that drew, the one that seeds the graph. None if the training stream serves."""
    if any(isinstance(part, Node) for name in names for part in name or ()):
        raise modes.UntraceableError("it computes a seed or a step number, and then draws from it")
    by_step = {name is None or any(isinstance(p, Input) and p.place == 0 for p in name) for name in names}
    if len(by_step) > 1:
        raise modes.UntraceableError("some of its random draws change with the step, and others do not")
    return None if by_step == {True} and len(names) > 1 else next(iter(names), None)


def evaluate(parts: tuple[Any, ...], tensors: Sequence[Tensor], arguments: Any) -> list[Any]:
    """The parts of `seed_parts` for one call, which has these input `tensors` and these `arguments`."""
    return [
        int(tensors[part.place]) + part.offset
        if type(part) is Input
        else (rng.Content(arguments) if type(part) is _Content else part)
        for part in parts
    ]
