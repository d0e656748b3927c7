"""Several optimizers as one, each for its own part of the parameters."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.core import kernels, patterns, shards
from pipeline.core.errors import InputError, listed
from pipeline.core.optim import DecayMask, Group, Optimizer, OptState, SlotFn, adamw
from pipeline.core.parallel import DataParallel
from pipeline.core.schedules import Schedule
from pipeline.core.torch_optim import from_torch

Selector = str | Callable[[str, Tensor], bool]


def partition(parts: Mapping[Selector, Optimizer], *, clip_norm: float | None = None) -> Optimizer:
    """Gives each parameter to the first part that selects it. Each part counts its own updates.

    Args:
        parts: A name pattern, or a function (name, parameter) -> bool, and the optimizer for what it selects.
            A part's own `clip_norm` applies to that part's gradients.
        clip_norm: The largest norm of all the gradients of an update together.
    """
    if not parts or not all(isinstance(part, Optimizer) for part in parts.values()):
        raise InputError('partition takes a dict such as {"encoder": optim.adam(1e-4), "*": optim.sgd(0.1)}.')
    return Partition("partition", 1.0, clip_norm=clip_norm, parts=tuple(parts.items()))


def muon(
    lr: float | Schedule,
    momentum: float = 0.95,
    weight_decay: float = 0.1,
    *,
    exclude: Sequence[str] = (),
    adamw_lr: float | Schedule | None = None,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    clip_norm: float | None = None,
    schedule: Schedule | None = None,
    decay_schedule: Schedule | None = None,
    groups: Sequence[Group] = (),
    mask: DecayMask | None = None,
    **options: Any,
) -> Optimizer:
    """`torch.optim.Muon` for the parameters with two axes, and `adamw` for all others.

    Args:
        lr, momentum, weight_decay: As in `torch.optim.Muon`. AdamW takes the same decay.
        exclude: Patterns of matrices that AdamW updates. Muon's authors advise it for embeddings and heads.
        adamw_lr: AdamW's rate; by default, `lr`.
        betas, eps: AdamW's.
        clip_norm, schedule, decay_schedule, groups, mask: As for `sgd`. They cover both parts.
        options: The other arguments of `torch.optim.Muon`, such as `adjust_lr_fn="match_rms_adamw"`.
    """
    both: dict[str, Any] = {
        "schedule": schedule,
        "decay_schedule": decay_schedule,
        "groups": groups,
        "mask": mask,
    }
    matrices = from_torch(
        torch.optim.Muon, lr, weight_decay=weight_decay, momentum=momentum, **both, **options
    )
    others = adamw(lr if adamw_lr is None else adamw_lr, betas, eps, weight_decay, **both)
    return partition({_Matrices(patterns.as_patterns(exclude)): matrices, "*": others}, clip_norm=clip_norm)


@dataclass(frozen=True)
class _Matrices:
    exclude: tuple[str, ...]

    def __call__(self, name: str, param: Tensor) -> bool:
        return param.ndim == 2 and not param.is_complex() and not patterns.matches(name, self.exclude)


@dataclass(frozen=True)
class _Part:
    """A part that has parameters."""

    number: int
    names: tuple[str, ...]
    groups: tuple[Any, ...]


@dataclass(frozen=True)
class Partition(Optimizer):
    """What `partition` returns. `opt_state["parts"][str(n)]` is the state of part n."""

    parts: tuple[tuple[Selector, Optimizer], ...] = ()

    def start(
        self, params: Mapping[str, Tensor], shares: Mapping[str, Tensor] | None, starts: Mapping[str, int]
    ) -> tuple[OptState, tuple[Any, ...]]:
        left, states, plans = dict(params), {}, []
        for number, (selector, optimizer) in enumerate(self.parts):
            own = {name: left.pop(name) for name in list(left) if _selects(selector, name, params[name])}
            if own:
                own_shares = shares and {name: shares[name] for name in own}
                states[str(number)], groups = optimizer.start(own, own_shares, starts)
                plans.append(_Part(number, tuple(own), groups))
        if left:
            raise InputError(f'No part of the partition takes {listed(left)}. End it with the pattern "*".')
        opt_state = self.init(params)
        del opt_state["hyperparams"]["learning_rate"], opt_state["hyperparams"]["weight_decay"]
        return {**opt_state, "parts": states}, tuple(plans)

    def require_matches(self, names: Collection[str]) -> None:
        for selector, optimizer in self.parts:
            own = [selector] if isinstance(selector, str) else getattr(selector, "exclude", ())
            patterns.require_matches(own, names, "optimizer's")
            optimizer.require_matches(names)

    def require_elementwise(self) -> None:
        for _, optimizer in self.parts:
            optimizer.require_elementwise()

    def map_slots(self, fn: SlotFn, opt_state: OptState, groups: Sequence[Any]) -> OptState:
        mapped = (
            optimizer.map_slots(fn, state, part.groups)
            for optimizer, state, part in self._each(opt_state, groups)
        )
        return {**opt_state, "parts": dict(zip(opt_state["parts"], mapped, strict=True))}

    def counts(self, opt_state: OptState) -> list[Tensor]:
        states = opt_state["parts"].items()
        return [
            opt_state["count"],
            *(n for key, state in states for n in self.parts[int(key)][1].counts(state)),
        ]

    def sharing_a_count(self, groups: Sequence[Any]) -> list[set[str]]:
        return [names for part in groups for names in self.parts[part.number][1].sharing_a_count(part.groups)]

    def rates(self, opt_state: OptState) -> tuple[Tensor, Tensor]:
        """The learning rate and the weight decay of the first part's next update."""
        key, state = next(iter(opt_state["parts"].items()))
        return self.parts[int(key)][1].rates(_scaled(state, opt_state))

    def update_(
        self,
        params: Mapping[str, Tensor],
        grads: Mapping[str, Tensor],
        opt_state: OptState,
        groups: Sequence[Any],
        grad_norm: Tensor,
        apply: Tensor,
        *,
        sharded: bool = False,
    ) -> dict[str, Tensor]:
        """Updates the parts that have gradients, and returns the rates of the first of them."""
        clip, rates = self.clip_factor(opt_state, grad_norm), []
        for optimizer, state, part in self._each(opt_state, groups):
            own = {
                name: grads[name] if clip is None else grads[name] * clip
                for name in part.names
                if name in grads
            }
            if not own:
                continue
            norm = grad_norm
            if optimizer.clip_norm is not None:
                tensors = list(own.values())
                norm = (
                    shards.norm(tensors, DataParallel.current()) if sharded else kernels.global_norm(tensors)
                )
            weights, state = {name: params[name] for name in part.names}, _scaled(state, opt_state)
            rates.append(optimizer.update_(weights, own, state, part.groups, norm, apply, sharded=sharded))
        opt_state["count"].add_(apply)
        return rates[0] if rates else dict(zip(("lr", "weight_decay"), self.rates(opt_state), strict=True))

    def _each(
        self, opt_state: OptState, groups: Sequence[_Part]
    ) -> Iterator[tuple[Optimizer, OptState, _Part]]:
        return ((self.parts[part.number][1], opt_state["parts"][str(part.number)], part) for part in groups)


def _selects(selector: Selector, name: str, param: Tensor) -> bool:
    return patterns.matches(name, [selector]) if isinstance(selector, str) else selector(name, param)


def _scaled(state: OptState, whole: OptState) -> OptState:
    """A part's state, sharing its tensors, with the `lr_scale` of the whole applied."""
    numbers = state["hyperparams"]
    return {
        **state,
        "hyperparams": {**numbers, "lr_scale": numbers["lr_scale"] * whole["hyperparams"]["lr_scale"]},
    }
