"""Turns a state that is spread over the processes into a whole one and back, and tells its parts."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

from pipeline.core import lending, modes, sharded, shards, state_tree
from pipeline.core.precision import wide
from pipeline.core.sharded import Sharded, share_of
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

    def split(shares: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: Sharded(share, len(state.params[name]), group) if share.ndim else share
            for name, share in shares.items()
        }

    def part(leaf: Tensor) -> Part:
        rows = shards.own_rows(len(leaf), group.rank, group.size) if isinstance(leaf, Sharded) else None
        return Part(tuple(leaf.shape), rows, share_of(leaf))

    marked = _convert(state, split, True, False) if group.sharded and not group.shard_weights else state
    leaves = state_tree.named_tensors(marked) | {FROZEN + name: w for name, w in marked.frozen.items()}
    return {name: part(leaf) for name, leaf in leaves.items()}


def with_parts(like: TrainState, values: Mapping[str, Tensor], source: str) -> TrainState:
    """`like` with a copy of `values`, on its devices and in its layouts. Nothing is communicated.

    Args:
        like: Sharded or not.
        values: By the names of `parts(like)`, what `Part.values` is to be. An array that is left out stays
            that of `like`, and is not copied.
        source: Names the values in the error, if their names, shapes or dtypes do not fit.
    """
    tensors = state_tree.named_tensors(like) | {FROZEN + name: w for name, w in like.frozen.items()}
    # Earlier releases kept the averages of 16-bit weights in 16 bits.
    values = {name: wide(value) if name.startswith("ema.") else value for name, value in values.items()}
    expected = {name: share_of(tensor) for name, tensor in tensors.items() if name in values}
    state_tree.require_same_layout(values, expected, source)
    for name, value in values.items():
        tensors[name] = state_tree.empty_like(tensors[name])
        share_of(tensors[name]).copy_(value)
    frozen = {name: tensors[FROZEN + name] for name in like.frozen}
    return state_tree.holding(like, tensors).replace(frozen=frozen)


def gather_state(state: TrainState) -> TrainState:
    """The state with whole weights, moments and averages. If it is sharded, every process must call this.

    Args:
        state: Sharded or not; one that is not is returned as it is.
    """
    group = state.settings.parallel
    if not group.sharded:
        return state

    def join(shares: dict[str, Tensor]) -> dict[str, Tensor]:
        if group.shard_weights:
            return {name: t.whole() if isinstance(t, Sharded) else t for name, t in shares.items()}
        return shards.joined(shares, state.params, group)

    whole = _convert(state, join, False, False)
    return (
        whole.replace(params=join(state.params), frozen=join(state.frozen)) if group.shard_weights else whole
    )


def shard_state(state: TrainState) -> TrainState:
    """The state with only this process's share of the moments and of the parameters' averages.

    If `gather_state` made it from a state with sharded weights, these are sharded again too.

    Args:
        state: A whole state of several processes. Any other is returned as it is.
    """
    group, names = state.settings.parallel, {name for block in state.settings.blocks for name in block}
    if group.sharded or group.size == 1:
        return state
    state.optimizer.require_elementwise()
    if not names:
        return _convert(state, lambda tensors: shards.take(tensors, group), True, False)
    group = dataclasses.replace(group, shard_weights=True)

    def split(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: sharded.split(t, group) if name in names else t for name, t in tensors.items()}

    return _convert(state, split, False, True).replace(params=split(state.params), frozen=split(state.frozen))


@contextlib.contextmanager
def evaluating(state: TrainState) -> Iterator[TrainState]:
    """Gives a state on which each process may call `eval_step` and `apply_model` as often as it likes.

    Every process must enter the block. With `shard_weights`, a process that reaches its end serves its shares
    until the others do. With `shard_optimizer`, the averages are gathered. Any other state is given as it is.

    Args:
        state: It is only read.
    """
    if not state.settings.parallel.weights_sharded:
        yield gather_state(state) if state.ema else state
        return
    if modes.is_tracing():
        raise modes.UntraceableError("it enters pipeline.evaluating")
    with lending.loan(state, "an evaluation") as loan:
        yield state
        loan.end()


def _convert(
    state: TrainState,
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]],
    shard_optimizer: bool,
    shard_weights: bool,
) -> TrainState:
    averages = convert({name: state.ema[name] for name in state.params}) if state.ema else {}
    group = dataclasses.replace(
        state.settings.parallel, shard_optimizer=shard_optimizer, shard_weights=shard_weights
    )
    return state.replace(
        opt_state=state.optimizer.map_slots(convert, state.opt_state, state.settings.param_groups),
        ema={**state.ema, **averages},
        settings=dataclasses.replace(state.settings, parallel=group),
    )
