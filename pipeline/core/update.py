"""The second half of a training step: guards, clipping, the optimizer, buffers and averages."""

import collections
import dataclasses
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.core import carry as carries
from pipeline.core import guards, kernels, modes, precision, sharded, shards
from pipeline.core.batches import map_tensors
from pipeline.core.errors import InputError, listed
from pipeline.core.gradients import Aux, Grads
from pipeline.core.progress import Progress
from pipeline.core.state import TrainState

Metrics = dict[str, Tensor]


def apply_grads(state: TrainState, grads: Grads, aux: Aux) -> TrainState:
    """The new state of `apply_update`, without the metrics.

    Args:
        state, grads, aux: As for `apply_update`.
    """
    return apply_update(state, grads, aux)[0]


def apply_update(state: TrainState, grads: Grads, aux: Aux) -> tuple[TrainState, Metrics]:
    """The state after one update, and the metrics of `train_step`. No argument is changed.

    Args:
        state: The state to update.
        grads: Gradients of some or all of `state.params`. The others do not move, nor do their moments.
        aux: From `compute_grads`. It holds the loss that the guards judge, the buffers and the carry.
    """
    check_grads(state, grads)
    return update(state, grads, aux)


def update(state: TrainState, grads: Grads, aux: Aux) -> tuple[TrainState, Metrics]:
    """`apply_update` for gradients that are known to fit."""
    new_state, progress = state.clone(), state.settings.progress
    if progress is not None:
        return _update_within_step(new_state, grads, aux, progress)
    metrics = overwrite(new_state, grads, aux)
    return new_state.replace(step=state.step + 1), metrics


def check_grads(state: TrainState, grads: Grads) -> None:
    if unknown := grads.keys() - state.params.keys():
        raise InputError(f"grads and state.params differ in {listed(sorted(unknown))}.")
    for name, grad in grads.items():
        param = state.params[name]
        if grad.shape != param.shape or grad.dtype != param.dtype:
            raise InputError(
                f"The gradient of {name} is {grad.dtype} {tuple(grad.shape)}, "
                f"but the parameter is {param.dtype} {tuple(param.shape)}."
            )


@torch.no_grad()
def overwrite(state: TrainState, grads: Grads, aux: Aux) -> Metrics:
    """Applies an update to the state's own tensors, all but `step`, and returns the step's metrics."""
    settings, group = state.settings, state.settings.parallel
    whole_step = settings.progress is None  # Otherwise `finish_step` does what is done once a step.
    metrics = dict(aux["metrics"])
    params, opt_state = state.params, state.opt_state
    if group.weights_sharded and grads:
        grads, opt_state = sharded.own_shares(grads, group), sharded.shares_of(opt_state)
        metrics["grad_norm"] = shards.norm(list(grads.values()), group)
    else:
        metrics["grad_norm"] = kernels.global_norm(
            list(grads.values()) or [torch.zeros_like(metrics["loss"])]
        )
    if state.loss_scale:
        metrics["loss_scale"] = state.loss_scale["scale"].clone()
    apply = guards.should_apply_(
        settings.guards,
        state.counters,
        state.loss_scale,
        # The sum equals `state.step`, and is on the device.
        step=lambda: state.opt_state["count"] + state.counters["skipped"] if whole_step else state.step,
        loss=metrics["loss"],
        grad_norm=metrics["grad_norm"],
        empty_share=aux.get("empty_share"),
    )
    if group.sharded:
        params = sharded.own_shares(params, group)
        grads = grads if group.shard_weights else sharded.own_shares(grads, group)
    with precision.without_callers_autocast(state.device):
        rates = state.optimizer.update_(
            params,
            grads,
            opt_state,
            settings.param_groups,
            metrics["grad_norm"],
            apply,
            sharded=group.sharded,
        )
    if len(grads) < len(params):
        params = {name: params[name] for name in grads}
        if whole_step:
            _warn_of_uneven_updates(state, [grads])
    if group.sharded and not group.shard_weights:
        shards.join_into(state.params, params, group)
    _overwrite_buffers(state, aux["buffers"], apply)
    if state.ema and whole_step:
        _overwrite_averages(state, params, apply)
    if state.task.recurrence:
        carry = aux["carry"]
        if settings.guards.nonfinite or state.loss_scale:
            carry = carries.without_nonfinite(state.task.recurrence, carry)
        pytree.tree_map(torch.Tensor.copy_, state.carry, carry)
    return {**metrics, **rates, "skipped": (~apply).float()}


def with_progress(state: TrainState, progress: Progress | None) -> TrainState:
    return state.replace(settings=dataclasses.replace(state.settings, progress=progress))


def _update_within_step(
    state: TrainState, grads: Grads, aux: Aux, progress: Progress
) -> tuple[TrainState, Metrics]:
    """Overwrites `state` with one of a step's updates.

    Updates of different parameters, such as a critic's and a generator's, form one round and count as one.
    So one optimizer for both keeps the schedule and the bias correction that two optimizers would have.
    """
    names, counts = frozenset(grads), state.optimizer.counts(state.opt_state)
    reached = tuple(count.clone() for count in counts)
    if not progress.updated or names & progress.round_names:
        progress = dataclasses.replace(progress, round_names=frozenset(), round_counts=reached)
    for count, start in zip(counts, progress.round_counts, strict=True):
        count.copy_(start)
    metrics = overwrite(state, grads, aux)
    for count, earlier in zip(counts, reached, strict=True):
        count.copy_(torch.maximum(count, earlier))
    progress = Progress(
        (*progress.updated, names),
        (*progress.metrics, dict(metrics)),
        progress.round_names | names,
        progress.round_counts,
    )
    return with_progress(state, progress), metrics


@torch.no_grad()
def finish_step(
    old: TrainState, new: TrainState, metrics: Mapping[str, Tensor]
) -> tuple[TrainState, Metrics]:
    """Makes one step of the updates that led from `old` to `new`. If one was skipped, all are undone."""
    progress = new.settings.progress or Progress()
    _warn_of_uneven_updates(old, progress.updated)
    counters = guards.counted_once(old.counters, new.counters)
    apply = counters["skipped"] == old.counters["skipped"]
    kept = {name: _select(apply, getattr(new, name), getattr(old, name)) for name in _UNDONE}
    state = with_progress(new, None).replace(**kept, step=old.step + 1, counters=counters)
    if state.ema:
        state = state.replace(ema=map_tensors(torch.clone, state.ema))
        group = state.settings.parallel
        params = sharded.own_shares(state.params, group) if group.sharded else state.params
        _overwrite_averages(state, params, apply)
    return state, {**_summary(old, progress.metrics), **metrics, "skipped": (~apply).float()}


_UNDONE = ("params", "buffers", "opt_state", "ema")


def _select(apply: Tensor, new: Any, old: Any) -> Any:
    if isinstance(new, dict):
        return {key: _select(apply, new[key], value) for key, value in old.items()}
    if new is old or new.shape != old.shape:
        return new
    if apply.is_cpu and not (modes.is_tracing() or modes.is_transformed()):
        return new if apply else old
    return torch.where(apply.to(new.device), new, old)


def _summary(state: TrainState, updates: Sequence[Metrics]) -> Metrics:
    """The metrics that every step has: the updates' losses added up, their joint norm, the first's rates."""
    if not updates:
        lr, decay = state.optimizer.rates(state.opt_state)
        return {
            "loss": torch.zeros_like(lr),
            "grad_norm": torch.zeros_like(lr),
            "lr": lr,
            "weight_decay": decay,
        }
    first: Metrics = {
        name: updates[0][name] for name in ("lr", "weight_decay", "loss_scale") if name in updates[0]
    }
    losses, norms = (torch.stack([update[name] for update in updates]) for name in ("loss", "grad_norm"))
    return {"loss": losses.sum(), "grad_norm": torch.linalg.vector_norm(norms), **first}


def _warn_of_uneven_updates(state: TrainState, updated: Sequence[Collection[str]]) -> None:
    times = collections.Counter(name for names in updated for name in names)
    for names in state.optimizer.sharing_a_count(state.settings.param_groups):
        if len({times[name] for name in names}) > 1:
            warnings.warn(
                "Some parameters are updated more often than others, but Adam corrects its bias by one count "
                "for all of them. Give each part its own optimizer with optim.partition.",
                stacklevel=2,
            )


def _overwrite_buffers(state: TrainState, buffers: dict[str, Tensor], apply: Tensor) -> None:
    same_shape = []
    for name, buffer in buffers.items():
        if buffer.shape == state.buffers[name].shape:
            same_shape.append(name)
        elif modes.is_tracing():
            raise modes.UntraceableError(f"the buffer {name} changes shape")
        else:  # A table that the model regrew, such as rotary embeddings for a longer input.
            state.buffers[name] = buffer.clone()
            if state.ema:
                state.ema[name] = precision.wide(buffer).clone()
    if same_shape:
        kernels.copy_if_(
            [state.buffers[name] for name in same_shape], [buffers[name] for name in same_shape], apply
        )


def _overwrite_averages(state: TrainState, params: dict[str, Tensor], apply: Tensor) -> None:
    rate = state.opt_state["hyperparams"]["ema_rate"]
    if params:
        values = [precision.wide(param) for param in params.values()]
        ema = sharded.shares_of(state.ema) if state.settings.parallel.shard_weights else state.ema
        kernels.average_([ema[name] for name in params], values, rate * apply)
    averages = []
    for name, buffer in state.buffers.items():
        if buffer.is_floating_point():  # Masks hold infinities, which have no average.
            buffer = precision.wide(buffer)
            buffer = torch.where(
                buffer.isfinite(), state.ema[name].lerp(buffer, rate.to(buffer.dtype)), buffer
            )
        averages.append(buffer)
    if averages:
        kernels.copy_if_([state.ema[name] for name in state.buffers], averages, apply)
