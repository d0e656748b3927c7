"""`to_optax` and `from_optax`: the optimizer's moments and count, wherever an Optax state keeps them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import torch

from pipeline.core.errors import InputError, listed
from pipeline.core.optim import Optimizer
from pipeline.core.sharding import gather_state
from pipeline.core.state import TrainState
from pipeline.interop import layout, states
from pipeline.interop.jax import leaves, pairing

_SLOTS = ("mu", "nu", "nu_max", "trace")
_KINDS = ("ScaleByAdamState", "ScaleByAmsgradState", "TraceState")
# A `count` with other neighbours, such as that of `reduce_on_plateau`, does not count updates.
_BESIDE_COUNT = {"count", *_SLOTS, "hyperparams", "hyperparams_states", "inner_state", "key", "rng_key"}


def to_optax(state: TrainState, like: Any, *, renames: Mapping[str, str] | None = None) -> Any:
    """`like`, which is `tx.init(params)`, with the state's moments and its count of updates.

    `params` may come from `to_jax` or `to_flax`. Rates and other hyperparameters stay those of `tx`.

    Args:
        renames: As for `to_flax`.
    """
    found = _OptaxState.of(like)
    tensors: dict[str, Any] = dict.fromkeys(found.counts, state.opt_state["count"])
    for pairs in _pair_slots(state, found, renames).values():
        tensors |= pairs.outgoing()
    return leaves.filled(like, tensors)


def from_optax(
    opt_state: Any, like: TrainState, *, count: int | None = None, renames: Mapping[str, str] | None = None
) -> TrainState:
    """A copy of `like` with the moments and the count of an Optax state; `step` moves as the count does.

    Args:
        opt_state: The state of an Optax chain that holds the same rule.
        like: A state of the same model and optimizer.
        count: The updates made so far, such as a Flax `TrainState.step`. Plain SGD does not keep it.
        renames: As for `to_flax`.
    """
    found = _OptaxState.of(opt_state)
    pairings = _pair_slots(like, found, renames)
    counts = {path: int(found.leaves[path]) for path in found.counts}
    counts |= {} if count is None else {"count=": int(count)}
    if not counts:
        raise InputError("This Optax state does not count its updates. Pass their number as count=.")
    if len(set(counts.values())) > 1:
        raise InputError(f"The counts of updates differ: {listed(f'{k} {n}' for k, n in counts.items())}.")
    updates = next(iter(counts.values()))
    if not 0 <= updates < 2**31:
        raise InputError(f"The count of updates must be from 0 to 2**31 - 1, not {updates}.")
    tensors = {
        "opt_state.count": torch.full_like(like.opt_state["count"], updates),
        "step": like.step + (updates - int(like.opt_state["count"])),
    }
    for slot, pairs in pairings.items():
        tensors |= states.prefixed(f"opt_state.{slot}", pairs.incoming(found.leaves))
    pending = [path for path in found.accumulated if found.leaves[path].any()]
    if pending:
        raise InputError(f"optax.MultiSteps is between two updates: {pending[0]} would be lost.")
    return states.updated(like, tensors)


@dataclass(frozen=True)
class _OptaxState:
    """An Optax state sorted by role. It is read by names, which also hold after Orbax has made it dicts."""

    leaves: dict[str, Any]
    counts: list[str]
    moments: dict[str, dict[str, str]]
    """Slot -> the parameter's path under it -> the leaf's whole path."""
    accumulated: list[str]

    @classmethod
    def of(cls, tree: Any) -> "_OptaxState":
        _require_known_kinds(tree)
        found = cls(leaves.named(tree), [], defaultdict(dict), [])
        for path, leaf in found.leaves.items():
            parts = path.split(".")
            # The outermost such name counts: a layer may be called "mu" too.
            slot = next((part for part in parts if part in (*_SLOTS, "acc_grads")), None)
            if slot == "acc_grads":
                found.accumulated.append(path)
            elif slot:
                inner = ".".join(parts[parts.index(slot) + 1 :])
                if (other := found.moments[slot].setdefault(inner, path)) != path:
                    raise InputError(f"The Optax state keeps one moment twice: {other} and {path}.")
            elif getattr(leaf, "shape", ()):
                raise InputError(f"The Optax state has {path}, for which our optimizers have no place.")
            elif _counts_updates(path.removesuffix(".value"), found.leaves):
                found.counts.append(path)
        return found


def _counts_updates(path: str, paths: Mapping[str, Any]) -> bool:
    field = path.rpartition(".")[2]
    if field != "count":
        return field == "gradient_step"
    above = path.removesuffix(field)
    return {p.removeprefix(above).partition(".")[0] for p in paths if p.startswith(above)} <= _BESIDE_COUNT


def _require_known_kinds(tree: Any) -> None:
    """AdaBelief and others have fields of the same names, with other meanings."""

    def has_moments(node: Any) -> bool:
        return isinstance(node, tuple) and any(field in _SLOTS for field in getattr(node, "_fields", ()))

    for node in jax.tree.leaves(tree, is_leaf=has_moments):
        if has_moments(node) and type(node).__name__ not in _KINDS:
            raise InputError(f"{type(node).__name__} is not the state of SGD, Adam, AMSGrad or AdamW.")
        if callable(node):
            raise InputError("Pass the Optax state, tx.init(params), not the optimizer itself.")


def _pair_slots(
    state: TrainState, found: _OptaxState, renames: Mapping[str, str] | None
) -> dict[str, pairing.Pairing]:
    state.require_live()
    if type(state.optimizer) is not Optimizer:
        raise InputError(
            f"Only the moments of optim.sgd, adam and adamw have a place in an Optax state, not those of "
            f"{state.optimizer.name}. to_jax(state)['opt_state'] holds them as they are."
        )
    if "late_counts" in state.opt_state:
        raise InputError(
            "With unfreeze_at, Adam counts the late parts' updates apart, and Optax has one count."
        )
    model, slots = state.task.model, state.optimizer.slots
    if set(found.moments) != set(slots):
        theirs, ours = (listed(names) or "no moments" for names in (found.moments, slots))
        raise InputError(
            f"The Optax state has {theirs}, but this {state.optimizer.name} optimizer has {ours}."
        )
    layouts = [layout.flax_rules(model, renames), *([] if renames else [layout.torch_rules(model)])]
    opt_state, pairings = gather_state(state).opt_state, {}
    for slot in slots:
        inner = found.moments[slot]
        rules = layout.closest(layouts, inner)
        # A frozen weight has no moments here. Optax may keep some, and mask their updates.
        unused = {name for frozen in state.frozen for name in rules[frozen].names}
        paths = {
            name: inner[at] for name, at in layout.flax_names(inner, rules).items() if name not in unused
        }
        pairings[slot] = pairing.pair(rules, opt_state[slot], found.leaves, paths, f"Optax's {slot}")
    return pairings
