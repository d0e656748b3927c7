"""Turns a state whose moments and averages are spread over the processes into a whole one, and back."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.core import shards, state_tree
from pipeline.core.state import TrainState

FROZEN = "frozen."


@dataclasses.dataclass(frozen=True)
class Part:
    """What this process holds of one array of a checkpoint."""

    shape: tuple[int, ...]
    """That of the whole array."""
    rows: slice | None
    """The range of the first axis that this process holds, which may be empty. The ranges of all processes
    cover the axis once, in the order of their ranks. None if each process holds the whole array."""
    values: Tensor
    """`whole[rows]`, or the whole. It is the state's own memory, which a donating step overwrites."""


def parts(state: TrainState) -> dict[str, Part]:
    """This process's part of each array of a state, sharded or not. Nothing is copied or communicated.

    The names are those of `state_tree.named_tensors`, and "frozen.NAME". The carry counts as whole, although
    each process has other rows of the batch in it.
    """
    group = state.settings.parallel

    def split(shares: dict[str, Tensor]) -> dict[str, Any]:
        shapes = {name: tuple(state.params[name].shape) for name in shares}
        return {
            name: Part(shape, shards.own_rows(shape[0], group.rank, group.size), shares[name])
            if shape
            else shares[name]
            for name, shape in shapes.items()
        }

    marked = _convert(state, split, sharded=True) if group.sharded else state
    leaves = state_tree.named_tensors(marked) | {FROZEN + name: w for name, w in marked.frozen.items()}
    return {
        name: leaf if isinstance(leaf, Part) else Part(tuple(leaf.shape), None, leaf)
        for name, leaf in leaves.items()
    }


def with_parts(like: TrainState, values: Mapping[str, Tensor], source: str) -> TrainState:
    """`like` with a copy of `values`, on its devices and in its layouts. Nothing is communicated.

    Args:
        like: Sharded or not.
        values: By the names of `parts(like)`, what `Part.values` is to be. A frozen weight may be left out,
            and then stays that of `like`.
        source: Names the values in the error, if their names, shapes or dtypes do not fit.
    """
    frozen = {name.removeprefix(FROZEN): value for name, value in values.items() if name.startswith(FROZEN)}
    old = {name: weight for name, weight in like.frozen.items() if name in frozen}
    state_tree.require_same_layout(frozen, old, source)
    changing = {name: value for name, value in values.items() if not name.startswith(FROZEN)}
    return state_tree.with_tensors(like, changing, source).replace(
        frozen=like.frozen | {name: torch.empty_like(old[name]).copy_(frozen[name]) for name in old}
    )


def gather_state(state: TrainState) -> TrainState:
    """The state with whole moments and averages. If it is sharded, every process must call this.

    Args:
        state: Sharded or not; one that is not is returned as it is.
    """
    group = state.settings.parallel
    if not group.sharded:
        return state

    def join(shares: dict[str, Tensor]) -> dict[str, Tensor]:
        return shards.joined(shares, state.params, group)

    return _convert(state, join, sharded=False)


def shard_state(state: TrainState) -> TrainState:
    """The state with only this process's share of the moments and of the parameters' averages.

    Args:
        state: A whole state of several processes. Any other is returned as it is.
    """
    group = state.settings.parallel
    if group.sharded or group.size == 1:
        return state
    state.optimizer.require_elementwise()
    return _convert(state, lambda tensors: shards.take(tensors, group), sharded=True)


def _convert(
    state: TrainState, convert: Callable[[dict[str, Tensor]], dict[str, Tensor]], sharded: bool
) -> TrainState:
    averages = convert({name: state.ema[name] for name in state.params}) if state.ema else {}
    group = dataclasses.replace(state.settings.parallel, shard_optimizer=sharded)
    return state.replace(
        opt_state=state.optimizer.map_slots(convert, state.opt_state, state.settings.param_groups),
        ema={**state.ema, **averages},
        settings=dataclasses.replace(state.settings, parallel=group),
    )
