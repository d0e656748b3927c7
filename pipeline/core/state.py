"""The training state, and how it starts."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.core import block_exchange, patterns, placing, rng, sharded, unfreezing
from pipeline.core import guards as guarding
from pipeline.core import precision as precisions
from pipeline.core.batches import map_tensors
from pipeline.core.binding import Binding, bind, select
from pipeline.core.blocks import Blocks, divide
from pipeline.core.errors import InputError
from pipeline.core.guards import Guards
from pipeline.core.optim import Optimizer, OptState
from pipeline.core.parallel import DataParallel
from pipeline.core.progress import Progress
from pipeline.core.sharded import Sharded
from pipeline.core.task import Task
from pipeline.core.unfreezing import Stage


@dataclass(frozen=True)
class StepSettings:
    """What `init_state` fixed about the step."""

    binding: Binding
    param_groups: tuple[Any, ...]
    """What `Optimizer.start` worked out about the parameters."""
    precision: str
    accum_steps: int
    guards: Guards
    parallel: DataParallel
    stages: tuple[Stage, ...] = ()
    progress: Progress | None = dataclasses.field(default=None, compare=False)
    """Set only during a call of `steps.one_step`."""
    blocks: Blocks = ()
    """The weights that `shard_weights` shards, by the blocks that are gathered together."""


@dataclass(frozen=True, eq=False, repr=False)
class TrainState:
    """All that training changes, as a pytree of tensors. A part that is switched off is an empty dict."""

    step: Tensor
    """Attempted updates. Like `rng`, it stays on the CPU, so that seeding never waits for a device."""
    rng: Tensor
    params: dict[str, Tensor]
    buffers: dict[str, Tensor]
    opt_state: OptState
    ema: dict[str, Tensor]
    """Moving averages of `params` and `buffers`, under the same names and in at least float32."""
    loss_scale: dict[str, Tensor]
    counters: dict[str, Tensor]
    carry: Any
    frozen: dict[str, Tensor]
    """Weights that never change. All states that descend from one another share these tensors."""
    task: Task
    optimizer: Optimizer
    settings: StepSettings

    def replace(self, **changes: Any) -> "TrainState":
        """A state with these fields changed, which shares all others with this one."""
        self.require_live()
        if not changes.keys() <= vars(self).keys():
            raise TypeError(f"A TrainState has no field {min(changes.keys() - vars(self).keys())!r}.")
        if self.settings.parallel.shard_weights and "settings" not in changes:
            changes = sharded.split_like(changes, vars(self))
        new = object.__new__(type(self))  # Each step gets here, and dataclasses.replace is slow.
        vars(new).update(vars(self), **changes)
        return new

    def with_hyperparams(self, **values: float) -> "TrainState":
        """Sets `learning_rate`, `lr_scale`, `weight_decay`, `clip_norm` or `ema_rate`; nothing recompiles."""
        numbers = self.opt_state["hyperparams"]
        if unknown := values.keys() - numbers.keys():
            raise InputError(f"This state has no {', '.join(sorted(unknown))}; it has {', '.join(numbers)}.")
        changed = {key: torch.full_like(numbers[key], value) for key, value in values.items()}
        return self.replace(opt_state={**self.opt_state, "hyperparams": {**numbers, **changed}})

    def clone(self) -> "TrainState":
        """A copy that a donating step can consume without touching this one."""
        return self.replace(
            **{name: map_tensors(torch.clone, getattr(self, name)) for name in CHANGING_FIELDS}
        )

    @property
    def device(self) -> torch.device:
        return self.opt_state["count"].device

    def seeded(self, stream: str) -> contextlib.AbstractContextManager[None]:
        """Makes torch's randomness a function of the stream's name, the seed, the step and the rank."""
        progress = self.settings.progress
        later_update = [len(progress.updated)] if progress and progress.updated else []
        return rng.stream(
            self.device, stream, self.rng, self.step, self.settings.parallel.rank, *later_update
        )

    def require_live(self) -> None:
        if "consumed" in vars(self):
            raise RuntimeError(
                "This state was donated to a step, which has overwritten it. Use the state that the step "
                "returned, or pass it state.clone()."
            )

    def mark_consumed(self) -> None:
        vars(self)["consumed"] = True

    def __repr__(self) -> str:
        count = sum(param.numel() for param in self.params.values())
        return f"TrainState(step={self.step.tolist()}, {count:,} parameters on {self.device})"


CHANGING_FIELDS = ("step", "rng", "params", "buffers", "opt_state", "ema", "loss_scale", "counters", "carry")
TREE_FIELDS = (*CHANGING_FIELDS, "frozen")


def _flatten(state: TrainState) -> tuple[list[Any], tuple[Any, ...]]:
    """The leaves of a sharded state are its shares, which a compiler takes as ordinary tensors."""
    children = [getattr(state, name) for name in TREE_FIELDS]
    static = state.task, state.optimizer, state.settings
    if not state.settings.parallel.weights_sharded:
        return children, static
    leaves, structure = pytree.tree_flatten(children)
    lengths = tuple(len(leaf) if isinstance(leaf, Sharded) else None for leaf in leaves)
    return structure.unflatten(list(map(sharded.share_of, leaves))), (*static, lengths)


def _unflatten(children: Iterable[Any], static: tuple[Any, ...]) -> TrainState:
    settings, lengths = static[2], static[3:]
    if lengths:
        leaves, structure = pytree.tree_flatten(list(children))
        children = structure.unflatten(
            [
                Sharded(leaf, length, settings.parallel) if length is not None and _has_rows(leaf) else leaf
                for leaf, length in zip(leaves, lengths[0], strict=True)
            ]
        )
    return TrainState(*children, *static[:3])


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0


def _flatten_with_keys(state: TrainState) -> tuple[list[tuple[Any, Any]], Any]:
    children, static = _flatten(state)
    return list(zip(map(pytree.GetAttrKey, TREE_FIELDS), children, strict=True)), static


pytree.register_pytree_node(
    TrainState,
    _flatten,
    _unflatten,
    serialized_type_name="pipeline.TrainState",
    flatten_with_keys_fn=_flatten_with_keys,
)


def init_state(
    task: Task,
    optimizer: Optimizer,
    seed: int = 0,
    *,
    device: torch.device | str | None = None,
    precision: str = "fp32",
    accum_steps: int = 1,
    ema_decay: float | None = None,
    freeze: Sequence[str] = (),
    guards: Guards | None = None,
    batch_size: int | None = None,
    parallel: DataParallel | None = None,
    donate: bool = False,
    unfreeze_at: Mapping[str, int] | None = None,
) -> TrainState:
    """The state at step 0, with a copy of the module's present weights.

    Weights on the meta device first get values, in the module too: those that `load_weights` has found for
    them, or else those of their modules' `reset_parameters`.

    Args:
        task: The model and its loss. A part of the model that is in eval mode stays so, unless all are.
        optimizer: One of `pipeline.optim`.
        seed: Selects dropout and other randomness in the steps, and the values of meta weights.
        device: By default, that of the module's first parameter, or the CPU for one on the meta device.
        precision: "fp32", "bf16" or "fp16". The last two autocast; weights keep their dtype.
        accum_steps: Cuts each batch along its first axis into this many micro-batches.
        ema_decay: Keeps moving averages of the parameters and buffers.
        freeze: Patterns of parts that do not train and stay in eval mode, besides `task.freeze`.
            A parameter with `requires_grad=False` does not train either, but its layer keeps its mode.
        guards: By default, a step with a non-finite loss or gradient is skipped.
        batch_size: Rows of the carry on this process; only a recurrent task needs it.
        parallel: By default, torch.distributed's group if there is one. All start from rank 0's weights.
        donate: Takes the module's own tensors instead of copying them, so donating steps change the module.
        unfreeze_at: Pattern -> step. Such a part is frozen and in eval mode until that step, then trains.
    """
    guards, parallel = guards or Guards(), parallel or DataParallel.current()
    _check_options(task, optimizer, precision, accum_steps, ema_decay, guards, batch_size)
    binding = bind(task.model, (*patterns.as_patterns(task.freeze), *patterns.as_patterns(freeze)))
    module_params, module_buffers = dict(task.model.named_parameters()), dict(task.model.named_buffers())
    mutable = select(task.model, patterns.as_patterns(task.mutable), "mutable")
    untrained = binding.frozen_names | mutable
    trainable = [name for name, p in module_params.items() if p.requires_grad and name not in untrained]
    if not trainable:
        raise InputError("The model has nothing to train: it has no parameters, or all are frozen.")
    optimizer.require_matches(module_params)  # A pattern may name a part that is frozen.
    starts = unfreezing.first_steps(binding, unfreeze_at or {}, set(trainable))
    device = torch.empty(0, device=device or _device_of(module_params[trainable[0]])).device
    changing = mutable | (module_buffers.keys() - binding.frozen_names)
    del module_params, module_buffers  # Or the whole weights would outlive their sharding.

    if parallel.weights_sharded:
        optimizer.require_elementwise()
        block_exchange.host_group_name()
    weights = placing.place_weights(task.model, device, seed, parallel, mutable, donate)
    split = {name: weight for name, weight in weights.items() if isinstance(weight, Sharded)}
    params = {name: weights.pop(name) for name in trainable}
    buffers = {name: weights.pop(name) for name in list(weights) if name in changing}

    owned = sharded.own_shares(params, parallel) if parallel.sharded else params
    (opt_state, groups), ema = optimizer.start(params, owned if parallel.sharded else None, starts), {}
    if ema_decay:
        numbers = opt_state["hyperparams"]
        # Float32 holds 1 - 0.9999 far more precisely than it holds 0.9999.
        numbers["ema_rate"] = torch.full_like(numbers["lr_scale"], 1 - ema_decay)
        ema = {name: precisions.wide(weight).clone() for name, weight in {**owned, **buffers}.items()}
    if split:

        def as_sharded(shares: dict[str, Tensor]) -> dict[str, Tensor]:
            return {n: Sharded(t, len(split[n]), parallel) if n in split else t for n, t in shares.items()}

        opt_state, ema = optimizer.map_slots(as_sharded, opt_state, groups), as_sharded(ema)
    carry = {}
    if task.recurrence and batch_size:
        carry = map_tensors(lambda leaf: leaf.to(device).clone(), task.recurrence.init_fn(batch_size))
    return TrainState(
        step=torch.tensor(0, device="cpu"),
        rng=torch.tensor(seed, dtype=torch.int64, device="cpu"),
        params=params,
        buffers=buffers,
        opt_state=opt_state,
        ema=ema,
        loss_scale=precisions.init_loss_scale(precision, device),
        counters=guarding.init_counters(device),
        carry=carry,
        frozen=weights,
        task=task,
        optimizer=optimizer,
        settings=StepSettings(
            binding,
            groups,
            precision,
            accum_steps,
            guards,
            parallel,
            unfreezing.stages(binding, starts),
            blocks=divide(task.model, split) if split else (),
        ),
    )


def _device_of(weight: Tensor) -> torch.device:
    return torch.device("cpu") if weight.is_meta else weight.device


def _check_options(
    task: Task,
    optimizer: Optimizer,
    precision: str,
    accum_steps: int,
    ema_decay: float | None,
    guards: Guards,
    batch_size: int | None,
) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"Use an optimizer of pipeline.optim, not a {type(optimizer).__name__}. optim.from_torch takes "
            "a class of torch.optim, and optim.from_optax an Optax transformation."
        )
    if precision not in precisions.DTYPES:
        raise InputError(f"precision must be one of {', '.join(precisions.DTYPES)}, not {precision!r}.")
    if accum_steps < 1:
        raise InputError(f"accum_steps must be at least 1, not {accum_steps}.")
    if ema_decay is not None and not 0 <= ema_decay < 1:
        raise InputError(f"ema_decay must be in [0, 1), not {ema_decay}.")
    if guards.max_empty_share is not None and task.empty_fn is None:
        raise InputError("max_empty_share needs a task with an empty_fn, and this one has none.")
    if task.recurrence and not batch_size:
        raise InputError("A recurrent task needs init_state(..., batch_size=) to shape its carry.")
