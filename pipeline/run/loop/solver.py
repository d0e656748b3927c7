"""From a config to an optimizer and a first state."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial

import torch
from ml_collections import ConfigDict
from torch import Tensor

from pipeline import optim
from pipeline.core import patterns, schedules
from pipeline.core.batch_plan import BatchPlan
from pipeline.core.errors import InputError, did_you_mean
from pipeline.core.guards import Guards
from pipeline.core.parallel import DataParallel
from pipeline.core.state import TrainState, init_state
from pipeline.core.task import Task
from pipeline.data.padding import batch_plan
from pipeline.run.config import unused_keys
from pipeline.run.config.shared_keys import TORCH_RULES
from pipeline.run.loop.durations import Calendar

_RULE_KEYS = """name lr lr_batch_size momentum betas eps options weight_decay no_decay decay_vectors groups
    clip_norm warmup_steps warmup_start step_epochs milestones decay_drop decay_share"""
_OWN_RULES: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": optim.sgd,
    "adam": optim.adam,
    "amsgrad": partial(optim.adam, amsgrad=True),
    "adamw": optim.adamw,
    "muon": optim.muon,
}


def optimizer_for(task: Task, config: ConfigDict, horizon: int, calendar: Calendar) -> optim.Optimizer:
    """The task's own optimizer, or else the one that `config.optim` describes."""
    if task.optimizer_fn is None:
        return build_optimizer(config, horizon, calendar)
    # A plateau scales the rates of any optimizer, through the state.
    replaced = [*_RULE_KEYS.split(), *([] if config.optim.schedule == "plateau" else ["schedule"])]
    unused_keys.warn_if_replaced(config, [f"optim.{key}" for key in replaced], by="an optimizer_fn")
    return task.optimizer_fn(horizon)


def build_optimizer(config: ConfigDict, horizon: int, calendar: Calendar) -> optim.Optimizer:
    settings = config.optim
    lr = settings.lr * (config.data.batch_size / settings.lr_batch_size if settings.lr_batch_size else 1)

    def decays(name: str, param: Tensor) -> bool:
        return (settings.decay_vectors or param.ndim > 1) and not patterns.matches(name, settings.no_decay)

    decay_schedule = None
    if settings.decay_drop:
        drops = [settings.decay_drop * step for step in _milestones(settings.milestones, horizon)]
        decay_schedule = schedules.milestones(at=drops, gamma=settings.gamma)
    shared = {
        "weight_decay": settings.weight_decay,
        "clip_norm": settings.clip_norm or None,
        "schedule": _schedule(settings, horizon, calendar),
        "decay_schedule": decay_schedule,
        "groups": [optim.Group(*group) for group in settings.groups],
        "mask": decays,
    }
    name, options = settings.name.lower(), dict(settings.options)
    if taken := options.keys() & {"lr", *shared}:
        raise InputError(
            f"config.optim.options sets {min(taken)}, which has a key of its own in config.optim."
        )
    usual = {"momentum": settings.momentum, "betas": tuple(settings.betas), "eps": settings.eps}
    if name in _OWN_RULES:
        rule, arguments = _OWN_RULES[name], inspect.signature(_OWN_RULES[name]).parameters
    else:
        rule, arguments = (
            partial(optim.from_torch, TORCH_RULES[name]),
            inspect.signature(TORCH_RULES[name]).parameters,
        )
    if name != "muon" and (unknown := options.keys() - arguments.keys()):
        raise InputError(
            f"config.optim.options: {name} has no {min(unknown)}.{did_you_mean(min(unknown), arguments)}"
        )
    # Adafactor's `eps` is a pair, with another meaning.
    taken_over = {
        key: value for key, value in usual.items() if key in arguments and (name, key) != ("adafactor", "eps")
    }
    return rule(lr, **shared, **taken_over | options)


def first_state(
    config: ConfigDict, task: Task, optimizer: optim.Optimizer, device: torch.device, group: DataParallel
) -> TrainState:
    """The state at step 0. It takes over the module's tensors, so the weights are in memory once."""
    guard, switches = config.guard, config.parallel
    group = DataParallel(
        group.rank, group.size, switches.sync_batchnorm, switches.shard_optimizer, switches.shard_weights
    )
    _move(task, device, group)
    return init_state(
        task,
        optimizer,
        config.seed,
        precision=config.precision,
        accum_steps=config.train.accum_steps,
        ema_decay=config.optim.ema_decay,
        freeze=config.optim.freeze,
        unfreeze_at=dict(config.optim.unfreeze),
        guards=Guards(guard.nonfinite, guard.max_loss, guard.max_loss_after, guard.max_empty_share),
        batch_size=batch_plan(config, group).own_size,
        parallel=group,
        device=device,
        donate=True,
    )


def weights_only_state(
    config: ConfigDict, task: Task, device: torch.device, group: DataParallel
) -> TrainState:
    """A state for evaluation, whose optimizer has no moments."""
    _move(task, device, group)
    return init_state(
        task,
        optim.sgd(0.0),
        config.seed,
        precision=config.precision,
        ema_decay=config.optim.ema_decay,
        freeze=config.optim.freeze,
        batch_size=1,
        parallel=group,
        device=device,
        donate=True,
    )


def _move(task: Task, device: torch.device, group: DataParallel) -> None:
    """Weights that are sharded, or have no values yet, reach the device one by one in `init_state`."""
    weights = (*task.model.parameters(), *task.model.buffers())
    if not (group.weights_sharded or any(weight.is_meta for weight in weights)):
        task.model.to(device)


def check_batch_size(plan: BatchPlan, task: Task) -> None:
    batch_size, parts = plan.batch_size, plan.accum_steps * plan.group.size
    sharing = f"{plan.group.size} process(es) x train.accum_steps={plan.accum_steps}"
    if batch_size < parts:
        raise InputError(
            f"config.data.batch_size={batch_size} cannot be shared by {sharing}. Use at least {parts}."
        )
    if task.recurrence and batch_size % parts:
        raise InputError(
            f"A recurrent task needs config.data.batch_size={batch_size} to be a multiple of {sharing}."
        )


def _schedule(settings: ConfigDict, horizon: int, calendar: Calendar) -> schedules.Schedule | None:
    """The factor on the rate. A plateau's factor is not a function of the count: it is in the state."""
    ends = {"warmup_steps": settings.warmup_steps, "start": settings.warmup_start, "floor": settings.floor}
    if settings.schedule == "cosine":
        return schedules.warmup_cosine(total_steps=horizon, **ends)
    if settings.schedule == "linear":
        return schedules.linear(total_steps=horizon, **ends)
    if settings.schedule == "warmup_stable_decay":
        return schedules.warmup_stable_decay(
            total_steps=horizon, decay_steps=round(settings.decay_share * horizon), **ends
        )
    if settings.schedule == "one_cycle":
        # A key that is left at 0 takes the value of torch's OneCycleLR.
        start = settings.warmup_start or 1 / 25
        return schedules.one_cycle(
            total_steps=horizon,
            pct_start=min(settings.warmup_steps / horizon, 1) or 0.3,
            div_factor=1 / start,
            final_div_factor=start / settings.floor if settings.floor else 1e4,
        )
    if settings.schedule == "step":
        schedule = schedules.step_decay(every=calendar.mean_steps(settings.step_epochs), gamma=settings.gamma)
    elif settings.schedule == "milestones":
        schedule = schedules.milestones(at=_milestones(settings.milestones, horizon), gamma=settings.gamma)
    elif settings.warmup_steps:
        schedule = schedules.constant()
    else:
        return None
    return schedules.warmup(schedule, steps=settings.warmup_steps, start=settings.warmup_start)


def _milestones(milestones: Sequence[float], horizon: int) -> list[int]:
    return [round(at * horizon if at < 1 else at) for at in milestones]
