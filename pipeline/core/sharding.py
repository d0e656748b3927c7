"""Turns a state whose moments and averages are spread over the processes into a whole one, and back."""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from pipeline.core import shards
from pipeline.core.state import TrainState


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
