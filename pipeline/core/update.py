"""The second half of a training step: guards, clipping, the optimizer, buffers and averages."""

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.core import carry as carries
from pipeline.core import guards, kernels, modes, shards
from pipeline.core.errors import InputError, listed
from pipeline.core.gradients import Aux, Grads
from pipeline.core.state import TrainState


def apply_grads(state: TrainState, grads: Grads, aux: Aux) -> TrainState:
    """The state after one update with `grads`. `aux` comes from `compute_grads`; no argument is changed."""
    if differing := grads.keys() ^ state.params.keys():
        raise InputError(f"grads and state.params differ in {listed(sorted(differing))}.")
    for name, param in state.params.items():
        if (grads[name].shape, grads[name].dtype) != (param.shape, param.dtype):
            raise InputError(
                f"The gradient of {name} is {grads[name].dtype} {tuple(grads[name].shape)}, "
                f"but the parameter is {param.dtype} {tuple(param.shape)}."
            )
    new_state = state.clone()
    overwrite(new_state, grads, aux)
    return new_state.replace(step=state.step + 1)


@torch.no_grad()
def overwrite(state: TrainState, grads: Grads, aux: Aux) -> dict[str, Tensor]:
    """Applies an update to the state's own tensors, all but `step`, and returns the step's metrics."""
    settings, group = state.settings, state.settings.parallel
    metrics = {**aux["metrics"], "grad_norm": kernels.global_norm(list(grads.values()))}
    if state.loss_scale:
        metrics["loss_scale"] = state.loss_scale["scale"].clone()
    apply = guards.judge_(
        settings.guards,
        state.counters,
        state.loss_scale,
        count=state.opt_state["count"],
        loss=metrics["loss"],
        grad_norm=metrics["grad_norm"],
        empty_share=aux.get("empty_share"),
    )
    params = state.params
    if group.sharded:
        params, grads = shards.take(params, group), shards.take(grads, group)
    rates = state.optimizer.update_(
        params, grads, state.opt_state, settings.param_groups, metrics["grad_norm"], apply
    )
    if group.sharded:
        shards.join_into(state.params, params, group)
    _overwrite_buffers(state, aux["buffers"], apply)
    if state.ema:
        _overwrite_averages(state, params, apply)
    if state.task.recurrence:
        carry = aux["carry"]
        if settings.guards.nonfinite or state.loss_scale:
            carry = carries.without_nonfinite(state.task.recurrence, carry)
        pytree.tree_map(torch.Tensor.copy_, state.carry, carry)
    return {**metrics, **rates, "skipped": (~apply).float()}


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
                state.ema[name] = buffer.clone()
    if same_shape:
        kernels.copy_if_(
            [state.buffers[name] for name in same_shape], [buffers[name] for name in same_shape], apply
        )


def _overwrite_averages(state: TrainState, params: dict[str, Tensor], apply: Tensor) -> None:
    rate = state.opt_state["hyperparams"]["ema_rate"]
    kernels.average_([state.ema[name] for name in params], list(params.values()), rate * apply)
    averages = []
    for name, buffer in state.buffers.items():
        if buffer.is_floating_point():  # Masks hold infinities, which have no average.
            buffer = torch.where(
                buffer.isfinite(), state.ema[name].lerp(buffer, rate.to(buffer.dtype)), buffer
            )
        averages.append(buffer)
    if averages:
        kernels.copy_if_([state.ema[name] for name in state.buffers], averages, apply)
