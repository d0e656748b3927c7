"""SGD, Adam, AMSGrad and AdamW: torch.optim's arithmetic, with state under Optax's names."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pipeline.core import kernels, patterns
from pipeline.core.errors import InputError
from pipeline.core.schedules import Schedule, on_tensors

__all__ = ["Group", "Optimizer", "adam", "adamw", "sgd"]

OptState = dict[str, Any]
SlotFn = Callable[[dict[str, Tensor]], dict[str, Tensor]]
DecayMask = Callable[[str, Tensor], bool]


@dataclass(frozen=True)
class Group:
    """Scales the rate and the decay of the parameters that match. Several matching groups multiply."""

    pattern: str
    lr_scale: float = 1.0
    decay_scale: float = 1.0


@dataclass(frozen=True)
class ParamGroup:
    """Parameters that one kernel call updates."""

    names: tuple[str, ...]
    lr_scale: float
    decay_scale: float
    start: int = 0
    """The step from which they train. Adam counts the updates of a late group separately."""


@dataclass(frozen=True)
class Optimizer:
    """An update rule. Build one with a function of `pipeline.optim`.

    This class is SGD, Adam and AdamW. Its subclasses wrap other libraries' rules, or combine several.
    """

    name: str
    lr: float | Schedule
    weight_decay: float = 0.0
    clip_norm: float | None = None
    momentum: float = 0.0
    nesterov: bool = False
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    amsgrad: bool = False
    schedule: Schedule | None = None
    decay_schedule: Schedule | None = None
    groups: Sequence[Group] = ()
    mask: DecayMask | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", tuple(self.groups))
        object.__setattr__(self, "betas", tuple(self.betas))
        for key in ("lr", "schedule", "decay_schedule"):
            object.__setattr__(self, key, on_tensors(getattr(self, key)))
        if type(self) is Optimizer and self.name not in ("sgd", "adam", "adamw"):
            raise InputError(f"name must be sgd, adam or adamw, not {self.name!r}. See optim.from_torch.")
        numbers = {
            "lr": self.lr,
            "weight_decay": self.weight_decay,
            "momentum": self.momentum,
            "eps": self.eps,
        }
        for key, value in numbers.items():
            if not callable(value) and not 0 <= value < math.inf:
                raise InputError(f"{key} must be a finite number >= 0, not {value!r}.")
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise InputError(f"clip_norm must be positive or None, not {self.clip_norm!r}.")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"betas must be two numbers in [0, 1), not {self.betas!r}.")
        if self.nesterov and not self.momentum:
            raise InputError("nesterov needs a positive momentum.")

    @property
    def slots(self) -> tuple[str, ...]:
        """The entries of the optimizer state that hold a tensor for each parameter."""
        if self.name in ("adam", "adamw"):
            return ("mu", "nu", "nu_max") if self.amsgrad else ("mu", "nu")
        return ("trace",) if self.momentum else ()

    def start(
        self, params: Mapping[str, Tensor], shares: Mapping[str, Tensor] | None, starts: Mapping[str, int]
    ) -> tuple[OptState, tuple[Any, ...]]:
        """The first optimizer state, and the `groups` argument of `update_`.

        Args:
            params: The trained parameters.
            shares: This process's share of each, if the state is sharded.
            starts: The step from which each late parameter trains.
        """
        groups = tuple(
            replace(group, names=tuple(n for n in group.names if starts.get(n, 0) == start), start=start)
            for group in self.param_groups(params)
            for start in sorted({starts.get(name, 0) for name in group.names})
        )
        opt_state = self.init(shares or params)
        if late := {str(group.start): opt_state["count"].clone() for group in groups if group.start}:
            opt_state["late_counts"] = late
        return opt_state, groups

    def require_matches(self, names: Collection[str]) -> None:
        """Refuses a pattern of this optimizer that matches none of the model's parameter `names`."""
        patterns.require_matches([group.pattern for group in self.groups], names, "optimizer group")

    def require_elementwise(self) -> None:
        """Refuses sharding if the rule would not compute the same on some rows of the parameters."""

    def map_slots(self, fn: SlotFn, opt_state: OptState, groups: Sequence[Any]) -> OptState:
        """`opt_state` with `fn` applied to each dict of tensors that are shaped as their parameters."""
        return {**opt_state, **{slot: fn(opt_state[slot]) for slot in self.slots}}

    def counts(self, opt_state: OptState) -> list[Tensor]:
        """Every count of updates in `opt_state`."""
        return [opt_state["count"], *opt_state.get("late_counts", {}).values()]

    def sharing_a_count(self, groups: Sequence[Any]) -> list[set[str]]:
        """The sets of parameters for which Adam corrects its bias by one count."""
        starts = {group.start for group in groups} if "mu" in self.slots else set()
        return [{name for group in groups if group.start == at for name in group.names} for at in starts]

    def init(self, params: Mapping[str, Tensor]) -> OptState:
        first = next(iter(params.values()))
        dtype = torch.promote_types(first.dtype.to_real(), torch.float32)
        numbers = {
            "learning_rate": 1.0 if callable(self.lr) else self.lr,
            "lr_scale": 1.0,
            "weight_decay": self.weight_decay,
            **({} if self.clip_norm is None else {"clip_norm": self.clip_norm}),
        }
        return {
            "count": torch.zeros((), dtype=torch.int32, device=first.device),
            "hyperparams": {key: first.new_tensor(value, dtype=dtype) for key, value in numbers.items()},
            **{
                slot: {name: torch.zeros_like(param) for name, param in params.items()} for slot in self.slots
            },
        }

    def param_groups(self, params: Mapping[str, Tensor]) -> tuple[ParamGroup, ...]:
        members: dict[tuple[float, float, torch.dtype], list[str]] = {}
        for name, param in params.items():
            matching = [group for group in self.groups if patterns.matches(name, [group.pattern])]
            decays = self.mask is None or self.mask(name, param)
            lr_scale = math.prod(group.lr_scale for group in matching)
            decay_scale = math.prod(group.decay_scale for group in matching) if decays else 0.0
            members.setdefault((lr_scale, decay_scale, param.dtype), []).append(name)
        return tuple(ParamGroup(tuple(names), lr, decay) for (lr, decay, _), names in members.items())

    def rates(self, opt_state: OptState) -> tuple[Tensor, Tensor]:
        """The learning rate and the weight decay of the next update."""
        count, numbers = opt_state["count"], opt_state["hyperparams"]
        lr, decay = numbers["learning_rate"] * numbers["lr_scale"], numbers["weight_decay"].clone()
        for schedule in (self.lr, self.schedule):
            if callable(schedule):
                lr = lr * schedule(count)
        if self.decay_schedule is not None:
            decay = decay * self.decay_schedule(count)
        dtype = numbers["learning_rate"].dtype
        return lr.to(dtype), decay.to(dtype)

    def clip_factor(self, opt_state: OptState, grad_norm: Tensor) -> Tensor | None:
        """What the gradients are multiplied by, if the optimizer clips them."""
        if self.clip_norm is None:
            return None
        return (opt_state["hyperparams"]["clip_norm"] / (grad_norm + 1e-6)).clamp(max=1)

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
        """If `apply` holds, overwrites the `params` in `grads` and their `opt_state`. Returns the rates.

        With `sharded`, the tensors are this process's shares. `grad_norm` is always that of the whole.
        """
        (lr, decay), clip = self.rates(opt_state), self.clip_factor(opt_state, grad_norm)
        if grads:
            self._apply_(params, grads, opt_state, groups, lr, decay, clip, apply)
        opt_state["count"].add_(apply)
        return {"lr": lr, "weight_decay": decay}

    def _apply_(
        self,
        params: Mapping[str, Tensor],
        grads: Mapping[str, Tensor],
        opt_state: OptState,
        groups: Sequence[Any],
        lr: Tensor,
        decay: Tensor,
        clip: Tensor | None,
        apply: Tensor,
    ) -> None:
        """The rule itself. `clip` is the factor on the gradients."""
        late_counts = {}
        for group in groups:
            names = group.names if len(grads) == len(params) else [n for n in group.names if n in grads]
            if not names:
                continue
            count = opt_state["count"]
            if group.start:
                count = late_counts[group.start] = opt_state["late_counts"][str(group.start)]
            trees = [params, grads, *(opt_state[slot] for slot in self.slots)]
            weights, gradients, *moments = ([_real(tree[name]) for name in names] for tree in trees)
            group_lr = lr if group.lr_scale == 1 else lr * group.lr_scale
            scalars = (group_lr, decay * group.decay_scale if group.decay_scale else None, clip, apply)
            if self.name == "sgd":
                trace = moments[0] if moments else []
                kernels.sgd_(weights, gradients, trace, *scalars, self.momentum, self.nesterov)
            else:
                mu, nu, nu_max = moments[0], moments[1], moments[2] if self.amsgrad else []
                rule = (*self.betas, self.eps, self.name == "adamw")
                kernels.adam_(weights, gradients, mu, nu, nu_max, count, *scalars, *rule)
        for count in late_counts.values():
            count.add_(apply)


def sgd(
    lr: float | Schedule,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    *,
    nesterov: bool = False,
    clip_norm: float | None = None,
    schedule: Schedule | None = None,
    decay_schedule: Schedule | None = None,
    groups: Sequence[Group] = (),
    mask: DecayMask | None = None,
) -> Optimizer:
    """`torch.optim.SGD`: trace = momentum * trace + grad + weight_decay * param; param -= lr * trace.

    Args:
        lr: A number, or a function of the count of applied updates, which is a tensor. An Optax
            schedule serves too.
        momentum, weight_decay, nesterov: As in torch.
        clip_norm: The largest global gradient norm, as in `torch.nn.utils.clip_grad_norm_`.
        schedule: A function of the count that multiplies the rate.
        decay_schedule: A function of the count that multiplies the weight decay.
        groups: Rate and decay scales by name pattern.
        mask: (name, parameter) -> whether it decays. By default, all do.
    """
    return Optimizer(
        "sgd", lr, weight_decay, clip_norm, momentum, nesterov,
        schedule=schedule, decay_schedule=decay_schedule, groups=groups, mask=mask,
    )  # fmt: skip


def adam(
    lr: float | Schedule,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    amsgrad: bool = False,
    clip_norm: float | None = None,
    schedule: Schedule | None = None,
    decay_schedule: Schedule | None = None,
    groups: Sequence[Group] = (),
    mask: DecayMask | None = None,
) -> Optimizer:
    """`torch.optim.Adam`: the decay joins the gradient.

    Args:
        lr, weight_decay, clip_norm, schedule, decay_schedule, groups, mask: As for `sgd`.
        betas: The decay rates of the two moments.
        eps: Added to the root of the second moment.
        amsgrad: Divides by the largest second moment so far.
    """
    return Optimizer(
        "adam", lr, weight_decay, clip_norm, betas=betas, eps=eps, amsgrad=amsgrad,
        schedule=schedule, decay_schedule=decay_schedule, groups=groups, mask=mask,
    )  # fmt: skip


def adamw(
    lr: float | Schedule,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    *,
    amsgrad: bool = False,
    clip_norm: float | None = None,
    schedule: Schedule | None = None,
    decay_schedule: Schedule | None = None,
    groups: Sequence[Group] = (),
    mask: DecayMask | None = None,
) -> Optimizer:
    """`torch.optim.AdamW`: param *= 1 - lr * weight_decay, then Adam.

    Args:
        lr, weight_decay, clip_norm, schedule, decay_schedule, groups, mask: As for `sgd`.
        betas: The decay rates of the two moments.
        eps: Added to the root of the second moment.
        amsgrad: Divides by the largest second moment so far.
    """
    return Optimizer(
        "adamw", lr, weight_decay, clip_norm, betas=betas, eps=eps, amsgrad=amsgrad,
        schedule=schedule, decay_schedule=decay_schedule, groups=groups, mask=mask,
    )  # fmt: skip


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
