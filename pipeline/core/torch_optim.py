"""Any `torch.optim.Optimizer` class as a rule whose whole state is tensors in the `TrainState`."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.core import host_calls, rng
from pipeline.core.errors import InputError
from pipeline.core.optim import DecayMask, Group, Optimizer, OptState, ParamGroup, SlotFn
from pipeline.core.schedules import Schedule
from pipeline.core.torch_optim_state import Layout, entries

_ELEMENTWISE = (
    "ASGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
)
_TRIAL_UPDATES = 3


def from_torch(
    kind: type[torch.optim.Optimizer],
    lr: float | Schedule | None = None,
    *,
    weight_decay: float | None = None,
    clip_norm: float | None = None,
    schedule: Schedule | None = None,
    decay_schedule: Schedule | None = None,
    groups: Sequence[Group] = (),
    mask: DecayMask | None = None,
    **options: Any,
) -> Optimizer:
    """The rule of a `torch.optim.Optimizer` class, torch's own or a third party's.

    Its `step` runs as it is, as one node of a compiled step, which is then not replayed as a CUDA graph.

    Args:
        kind: The class, not an instance.
        lr: A number or a schedule. Like `weight_decay`, it has the class's default.
        clip_norm, schedule, decay_schedule, groups, mask: As for `sgd`.
        options: The class's other arguments.
    """
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise InputError(
            f"from_torch takes a class such as torch.optim.RMSprop, not a {type(kind).__name__}."
        )
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(
            f"{kind.__name__} evaluates the loss again inside its update, through a closure, but here an "
            "update gets one set of gradients. Choose a rule that needs no closure."
        )
    lr = _default(kind, "lr") if lr is None else lr
    if lr is None:
        raise InputError(f"{kind.__name__} has no default rate. Pass lr=.")
    if weight_decay and "weight_decay" not in inspect.signature(kind).parameters:
        raise InputError(f"{kind.__name__} has no weight_decay. Set it to 0.")
    if weight_decay is None:
        weight_decay = _default(kind, "weight_decay") or 0.0
    return TorchOptimizer(
        kind.__name__, lr, weight_decay, clip_norm, schedule=schedule, decay_schedule=decay_schedule,
        groups=groups, mask=mask, kind=kind, options=options,
    )  # fmt: skip


def _default(kind: type, name: str) -> float | None:
    argument = inspect.signature(kind).parameters.get(name)
    return argument.default if argument and isinstance(argument.default, int | float) else None


@dataclass(frozen=True)
class TorchOptimizer(Optimizer):
    """What `from_torch` returns. `torch_optim_state` describes its `opt_state`."""

    kind: type[torch.optim.Optimizer] = torch.optim.SGD
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def slots(self) -> tuple[str, ...]:
        return ()

    def start(
        self, params: Mapping[str, Tensor], shares: Mapping[str, Tensor] | None, starts: Mapping[str, int]
    ) -> tuple[OptState, tuple[Any, ...]]:
        if shares:
            self.require_elementwise()
        arguments = inspect.signature(self.kind).parameters
        base_lr = (_default(self.kind, "lr") or 1.0) if callable(self.lr) else self.lr
        builder = _Builder(self, self.param_groups(params), base_lr, "weight_decay" in arguments)
        try:
            layout, state = _try_out(builder, shares or params, arguments)
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            hint = (
                " optim.muon gives it only the matrices."
                if self.name == "Muon" and "2D" in str(error)
                else ""
            )
            raise InputError(
                f"{self.name} cannot update this model: {str(error).rstrip('.')}.{hint}"
            ) from error
        return {**self.init(params), **state}, (_Plan(builder, layout),)

    def require_elementwise(self) -> None:
        if self.name not in _ELEMENTWISE or self.kind is not getattr(torch.optim, self.name):
            raise InputError(
                f"Sharding hands each process some rows of every parameter, and {self.name} is not known "
                "to treat each element on its own. Switch sharding off, or choose another optimizer."
            )

    def map_slots(self, fn: SlotFn, opt_state: OptState, groups: Sequence[Any]) -> OptState:
        shaped, slots = groups[0].layout.shaped_slots, opt_state["slots"]
        return {
            **opt_state,
            "slots": {key: fn(slot) if key in shaped else slot for key, slot in slots.items()},
        }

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
        plan, names = groups[0], tuple(grads)
        update = plan.updates.setdefault(names, _Update(plan.builder, plan.layout, names))
        written = [*(params[name] for name in plan.builder.names), *plan.layout.tensors(opt_state)]
        scalars = [apply, opt_state["count"], lr, decay, torch.ones_like(lr) if clip is None else clip]
        host_calls.call_(update, written, [*scalars, *grads.values()])


@dataclass(frozen=True)
class _Builder:
    """Makes an instance of the class. Each update gets a new one, so nothing outside the state can last."""

    rule: TorchOptimizer
    groups: tuple[ParamGroup, ...]
    base_lr: float
    decays: bool

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]

    def build(self, params: Mapping[str, Tensor], lr: float, decay: float) -> torch.optim.Optimizer:
        groups = [
            {"params": [params[name] for name in group.names], "lr": self.base_lr * group.lr_scale}
            | ({"weight_decay": decay * group.decay_scale} if self.decays else {})
            for group in self.groups
        ]
        settings = {"lr": self.base_lr} | ({"weight_decay": self.rule.weight_decay} if self.decays else {})
        build: Any = self.rule.kind
        optimizer = build(groups, **settings, **self.rule.options)
        for own, group in zip(optimizer.param_groups, self.groups, strict=True):
            own["lr"] = lr * group.lr_scale
        return optimizer


@dataclass(frozen=True)
class _Plan:
    builder: _Builder
    layout: Layout
    updates: dict[tuple[str, ...], "_Update"] = field(default_factory=dict, compare=False)
    """By the names of the gradients. They are kept because a compiled step refers to them."""


@dataclass(frozen=True, eq=False)
class _Update:
    builder: _Builder
    layout: Layout
    grad_names: tuple[str, ...]

    def run_(self, written: list[Tensor], read: list[Tensor]) -> None:
        apply, count, lr, decay, clip, *grads = read
        if not apply:
            return
        names = self.builder.names
        weights, stored = dict(zip(names, written, strict=False)), written[len(names) :]
        params = {name: nn.Parameter(weight.detach()) for name, weight in weights.items()}
        for name, grad in zip(self.grad_names, grads, strict=True):
            # A copy in the parameter's layout, because some rules overwrite their gradients.
            params[name].grad = torch.mul(grad, clip, out=torch.empty_like(weights[name]))
        with torch.no_grad(), rng.seeded(rng.derive_seed("optimizer", int(count)), lr.device):
            optimizer = self.builder.build(params, _as_typed(lr), _as_typed(decay))
            fresh = entries(optimizer, params)
            self.layout.load(stored, optimizer, params)
            optimizer.step()
            self.layout.store_(stored, fresh, entries(optimizer, params), self.builder.rule.name)
            for name, param in params.items():
                if param.data_ptr() != weights[name].data_ptr():
                    weights[name].copy_(param)


def _as_typed(value: Tensor) -> float:
    """The shortest decimal for a float32, so that a rate of 0.01 reaches the rule as exactly 0.01."""
    return float(str(np.float32(float(value)))) if value.dtype == torch.float32 else float(value)


def _try_out(builder: _Builder, weights: Mapping[str, Tensor], arguments: Any) -> tuple[Layout, OptState]:
    """Runs a few updates on copies to learn what state the rule keeps, which it creates on first use."""
    device, rule = next(iter(weights.values())).device, builder.rule

    def gradients(number: int) -> list[Tensor]:
        with rng.seeded(number, device):
            return [torch.randn_like(weight) / 100 for weight in weights.values()]

    params = {name: nn.Parameter(weight.clone()) for name, weight in weights.items()}
    scalars = [
        torch.tensor(n, dtype=torch.float64, device=device) for n in (builder.base_lr, rule.weight_decay, 1)
    ]
    optimizer = None
    for number in range(_TRIAL_UPDATES):
        for param, grad in zip(params.values(), gradients(number), strict=True):
            param.grad = grad
        with torch.no_grad(), rng.seeded(rng.derive_seed("optimizer", number), device):
            if optimizer is None:
                optimizer = builder.build(params, builder.base_lr, rule.weight_decay)
                fresh = entries(optimizer, params)
            optimizer.step()
    assert optimizer is not None
    layout, state = Layout.of(fresh, entries(optimizer, params), params, arguments)
    if rule.kind.__module__.startswith("torch.optim"):
        return layout, state

    # A third party's rule may keep state where we do not look. It then gives other weights on our route.
    del optimizer
    copies = {name: weights[name].clone() for name in builder.names}
    stored, update = (
        [tensor.clone() for tensor in layout.tensors(state)],
        _Update(builder, layout, tuple(weights)),
    )
    for number in range(_TRIAL_UPDATES):
        update.run_(
            [*copies.values(), *stored],
            [torch.tensor(True), torch.tensor(number), *scalars, *gradients(number)],
        )
    if not all(torch.equal(copies[name], param) for name, param in params.items()):
        raise InputError(
            f"{rule.name} keeps state outside its `state`, its `param_groups` and its numeric attributes, "
            "where a checkpoint cannot hold it."
        )
    return layout, state
