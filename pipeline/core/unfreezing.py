"""Parts of a model that begin to train at a later step."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import Tensor

from pipeline.core import modes, patterns
from pipeline.core.binding import Binding, weight_aliases, with_parts_in_eval_mode
from pipeline.core.errors import InputError


@dataclass(frozen=True)
class Stage:
    """Before the step `until`, the parameters in `held` get no gradient and their layers are in eval mode."""

    until: int
    held: frozenset[str]
    binding: Binding


def first_steps(
    binding: Binding, unfreeze_at: Mapping[str, int], trainable: Collection[str]
) -> dict[str, int]:
    """The step from which each late parameter trains. The first matching pattern wins."""
    aliases = weight_aliases(binding.model)
    patterns.require_matches(unfreeze_at, aliases, "unfreeze_at")
    starts: dict[str, int] = {}
    for pattern, step in unfreeze_at.items():
        if not isinstance(step, int) or step < 0:
            raise InputError(f"unfreeze_at needs a step number for {pattern!r}, not {step!r}.")
        names = [n for alias, n in aliases.items() if n in trainable and patterns.matches(alias, [pattern])]
        if not names:
            raise InputError(
                f"unfreeze_at names {pattern!r}, which can never train: `freeze` also names it, or its "
                "parameters have requires_grad=False. unfreeze_at alone keeps it frozen until its step."
            )
        starts = dict.fromkeys(names, step) | starts
    return {name: step for name, step in starts.items() if step}


def stages(binding: Binding, starts: Mapping[str, int]) -> tuple[Stage, ...]:
    held = {at: frozenset(n for n in starts if starts[n] >= at) for at in sorted(set(starts.values()))}
    return tuple(Stage(at, names, with_parts_in_eval_mode(binding, names)) for at, names in held.items())


def stage_at(stages: tuple[Stage, ...], step: Tensor) -> Stage | None:
    """The stage that `step` is in, or None once everything trains."""
    if not stages:
        return None
    tracer = modes.tracer()
    number = tracer.step_number(step) if tracer else int(step)
    return next((stage for stage in stages if number < stage.until), None)
