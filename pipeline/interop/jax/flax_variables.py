"""`to_flax` and `from_flax`: a state's weights under Flax's names and in its axis order."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from pipeline.core import patterns, state_tree
from pipeline.core.errors import InputError
from pipeline.core.sharding import gather_state
from pipeline.core.state import TrainState
from pipeline.interop import layout, states
from pipeline.interop.jax import arrays, leaves, pairing


def to_flax(
    state: TrainState,
    like: Any = None,
    *,
    renames: Mapping[str, str] | None = None,
    exclude: Sequence[str] = (),
    ema: bool = False,
) -> Any:
    """A copy of the weights, frozen ones included, as Linen's {"params": ..., "batch_stats": ...}.

    Args:
        like: Linen variables or `nnx.state(model)`. The result gets its structure and placement; a
            name, shape or dtype that differs is refused.
        renames: Torch module or weight -> its name in Flax, such as {"blocks.*": "Block_*"}.
        exclude: Patterns of weights, on either side, that do not cross.
        ema: Takes the moving averages.
    """
    rules, weights = layout.flax_rules(state.task.model, renames), _weights(state, ema)
    if like is not None:
        return leaves.filled(like, _pair(state, rules, weights, leaves.named(like), exclude).outgoing())
    skipped = _excluded(rules, [], exclude) | layout.optional_names(state.task.model)
    return state_tree.nest(
        {
            f"{rule.collection}.{flax_name}": arrays.to_array(piece, name)
            for name, rule in rules.items()
            if name not in skipped
            for flax_name, piece in rule.split(weights[name]).items()
        }
    )


def from_flax(
    variables: Any,
    like: TrainState,
    *,
    renames: Mapping[str, str] | None = None,
    exclude: Sequence[str] = (),
    ema: bool = False,
) -> TrainState:
    """A copy of `like` with the weights in Linen variables or an NNX state.

    Args:
        variables: Linen variables, or `nnx.state(model)`.
        like: A state of the same model.
        renames, exclude, ema: As for `to_flax`.
    """
    rules, found = layout.flax_rules(like.task.model, renames), leaves.named(variables)
    weights = _pair(like, rules, _weights(like, ema), found, exclude).incoming(found)
    fields = {
        name: "ema" if ema else field for field in ("params", "buffers") for name in getattr(like, field)
    }
    return states.updated(like, {f"{fields.get(name, 'frozen')}.{name}": w for name, w in weights.items()})


def _weights(state: TrainState, ema: bool) -> dict[str, Tensor]:
    state.require_live()
    if ema and not state.ema:
        raise InputError("ema=True needs a state with moving averages: init_state(..., ema_decay=).")
    state = gather_state(state) if ema or state.settings.parallel.shard_weights else state
    return {**state.params, **state.buffers, **state.frozen, **(state.ema if ema else {})}


def _pair(
    state: TrainState,
    rules: Mapping[str, layout.Rule],
    weights: Mapping[str, Tensor],
    found: Mapping[str, Any],
    exclude: Sequence[str],
) -> pairing.Pairing:
    paths = layout.flax_names(found, rules)
    skipped = _excluded(rules, list(paths), exclude)
    unwanted = {flax for name in skipped & rules.keys() for flax in rules[name].names} | skipped
    return pairing.pair(
        rules,
        {name: weight for name, weight in weights.items() if name not in skipped},
        found,
        {name: path for name, path in paths.items() if name not in unwanted},
        "The Flax tree",
        optional=layout.optional_names(state.task.model),
    )


def _excluded(rules: Mapping[str, layout.Rule], flax_names: list[str], exclude: Sequence[str]) -> set[str]:
    """The names, of either side, that the patterns select."""
    exclude = patterns.as_patterns(exclude)
    spellings = {name: [name] for name in flax_names} | {n: [n, *rule.names] for n, rule in rules.items()}
    patterns.require_matches(
        exclude, dict.fromkeys(s for group in spellings.values() for s in group), "exclude"
    )
    return {name for name, group in spellings.items() if any(patterns.matches(s, exclude) for s in group)}
