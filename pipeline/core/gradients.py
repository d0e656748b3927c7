"""The first half of a training step: loss and gradients over all micro-batches and processes."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.core import carry as carries
from pipeline.core import (
    lending,
    loss_state,
    losses,
    modes,
    overlap,
    parallel,
    patterns,
    precision,
    sync_batchnorm,
    unfreezing,
)
from pipeline.core.batches import leading_size, micro_batches, take_rows
from pipeline.core.binding import Binding
from pipeline.core.errors import InputError
from pipeline.core.state import TrainState
from pipeline.core.task import Batch
from pipeline.core.weight_writes import WriteWatch

Grads = dict[str, Tensor]
Aux = dict[str, Any]
_NO_LOAN = contextlib.nullcontext()


@dataclass(frozen=True)
class _Objective:
    """The loss of one update, as a function of the parameters."""

    loss_fn: Callable[..., Any]
    binding: Binding
    parts: Sequence[Batch]
    counts: Sequence[losses.Counts]
    totals: losses.Counts
    loan: lending.Loan | None


def compute_grads(
    state: TrainState,
    batch: Batch,
    *,
    loss_fn: Callable[..., Any] | None = None,
    wrt: str | Sequence[str] | None = None,
) -> tuple[Grads, Aux]:
    """The gradients of the whole update's loss, and what `apply_grads` needs besides.

    The gradients are keyed as `state.params`, free of the loss scale, not yet clipped, and equal on
    all processes. A parameter that the loss does not use gets zeros. Two calls with the same state make
    the same random draws. With `shard_weights`, they are sharded as the parameters are.

    Args:
        state: It is only read.
        batch: A tree of tensors, or `MicroBatches`.
        loss_fn: Replaces the task's loss, and takes the same arguments.
        wrt: Name patterns of the parameters to differentiate. By default, all that train.
    """
    state.require_live()
    settings, group = state.settings, state.settings.parallel
    params, stage = state.params, unfreezing.stage_at(settings.stages, state.step)
    if wrt is not None:
        params = {name: params[name] for name in _selected(patterns.as_patterns(wrt), tuple(params))}
    if stage:
        params = {name: param for name, param in params.items() if name not in stage.held}
    parts = micro_batches(batch, settings.accum_steps)
    with_empty = settings.guards.max_empty_share is not None
    with (
        state.seeded("train"),
        torch.enable_grad(),
        precision.without_callers_autocast(state.device),
        _batchnorm_mode(state),
        lending.loan(state, "a training step", params) if group.weights_sharded else _NO_LOAN as loan,
    ):
        counts = [losses.count(state.task, part, with_empty) for part in parts]
        totals = losses.total_counts(counts, group.size, state.device)
        binding = stage.binding if stage else settings.binding
        objective = _Objective(loss_fn or state.task.loss_fn, binding, parts, counts, totals, loan)
        differentiate = _with_func_grad if modes.is_transformed() else _with_backward
        grads, aux = differentiate(state, params, objective)
    if state.loss_scale:
        grads = {name: grad / state.loss_scale["scale"] for name, grad in grads.items()}
    if with_empty:
        aux["empty_share"] = totals[losses.EMPTY] / totals[losses.EXAMPLES]
    return grads, aux


@functools.lru_cache(maxsize=32)
def _selected(wrt: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    if not wrt:
        raise InputError("wrt is empty. Leave it out to differentiate all parameters.")
    patterns.require_matches(wrt, names, "wrt")
    return [name for name in names if patterns.matches(name, wrt)]


def _with_backward(state: TrainState, params: Grads, objective: _Objective) -> tuple[Grads, Aux]:
    # Unlike torch.func.grad, `backward` on detached leaves takes activation checkpointing and old-style
    # autograd Functions, and it frees each micro-batch's graph before the next one is built.
    group, loan = state.settings.parallel, objective.loan
    leaves = {name: param.detach().requires_grad_() for name, param in _lent(params, loan).items()}

    def backward(loss: Tensor, is_last: bool) -> None:
        if total and is_last and not (loan or group.sync_batchnorm):
            total.overlap(loss)
        _backward(loss, list(leaves.values()))
        if loan:
            loan.send_grads()

    # Of sharded weights, only scalars have whole gradients.
    whole = {name: leaf for name, leaf in leaves.items() if not leaf.ndim} if loan else leaves
    total = overlap.GradientSum(whole) if group.size > 1 else None
    if loan:
        loan.collect_grads(leaves)
    _, aux = _run_model(state, leaves, objective, backward)
    if total is None:
        return {name: overlap.gradient_of(leaf) for name, leaf in leaves.items()}, aux
    shares, aux = loan.end(aux) if loan else ({}, aux)
    grads, metrics = total.finish(list(aux["metrics"].values()))
    return {name: grads[name] if name in grads else shares[name] for name in leaves}, _agreed(aux, metrics)


def _with_func_grad(state: TrainState, params: Grads, objective: _Objective) -> tuple[Grads, Aux]:
    grads, aux = torch.func.grad(lambda at: _run_model(state, at, objective, None), has_aux=True)(params)
    if state.settings.parallel.size == 1:
        return grads, aux
    sums = parallel.sum_all([*grads.values(), *aux["metrics"].values()])
    return dict(zip(grads, sums, strict=False)), _agreed(aux, sums[len(grads) :])


def _lent(weights: dict[str, Tensor], loan: lending.Loan | None) -> dict[str, Tensor]:
    return loan.lend(weights) if loan else weights


def _run_model(
    state: TrainState, params: Grads, objective: _Objective, backward: Callable[[Tensor, bool], None] | None
) -> tuple[Tensor, Aux]:
    """The scaled loss and the aux. `backward` gets each micro-batch's loss, and whether it is the last."""
    loss_fn, binding = loss_state.with_state(objective.loss_fn, state), objective.binding
    strict = objective.loss_fn is state.task.loss_fn  # Another loss need not return all that the task counts.

    def run(model: nn.Module) -> tuple[Tensor, Aux]:
        metrics: dict[str, Tensor] = {}
        scaled, new_carries = [], []
        carry_arguments = _carry_arguments(state, objective.parts)
        for part, counts, arguments in zip(objective.parts, objective.counts, carry_arguments, strict=True):
            with precision.autocast(state.settings.precision, state.device):
                values = losses.read_loss(loss_fn(model, part, *arguments))
            shares = losses.shares(values, counts, objective.totals, strict=strict)
            scaled.append(shares["loss"] * state.loss_scale["scale"] if state.loss_scale else shares["loss"])
            # Activation checkpointing recomputes in here, while the state's weights are still in place.
            if backward and params:
                backward(scaled[-1], len(scaled) == len(objective.parts))
            for name, share in shares.items():
                metrics[name] = metrics[name] + share.detach() if name in metrics else share.detach().clone()
            new_carries.append(values.carry)
        carry = carries.join(new_carries, like=state.carry) if state.task.recurrence else {}
        return scaled[0] if backward else torch.stack(scaled).sum(), {"metrics": metrics, "carry": carry}

    buffers = {name: buffer.clone() for name, buffer in state.buffers.items()}
    # The others are detached so that nothing the model does to a tensor object reaches the state's own.
    others = {} if len(params) == len(state.params) else {n: p.detach() for n, p in state.params.items()}
    if objective.loan:
        others = objective.loan.lend({name: p for name, p in state.params.items() if name not in params})
    exempt = binding.recurrent_names if state.device.type == "cuda" else ()
    watch = WriteWatch(_lent(state.frozen, objective.loan), others | params, exempt)
    with loss_state.running("training"):
        (loss, aux), assigned = binding.call(watch.weights | buffers, run, train=True)
    watch.check((assigned.keys() & binding.parameter_names) - buffers.keys())
    return loss, {**aux, "buffers": {name: assigned.get(name, buffers[name]).detach() for name in buffers}}


def _backward(objective: Tensor, leaves: list[Tensor]) -> None:
    if not objective.requires_grad:
        raise InputError("The loss does not depend on any trainable parameter. Is it detached?")
    # Without named inputs, a traced tensor would end up in the `.grad` of, say, a teacher in a closure.
    named = modes.is_tracing() and not _has_reentrant_checkpoint(objective)
    objective.backward(inputs=leaves if named else None)


def _has_reentrant_checkpoint(objective: Tensor) -> bool:
    """A reentrant checkpoint hides its parameters from autograd's graph, and refuses named inputs."""
    return any("CheckpointFunction" in node.name() for node in overlap.graph_nodes(objective))


def _carry_arguments(state: TrainState, parts: Sequence[Batch]) -> list[tuple[Any, ...]]:
    """For each micro-batch, its rows of the carry as extra arguments of `loss_fn`."""
    recurrence = state.task.recurrence
    if recurrence is None:
        return [()] * len(parts)
    sizes = [leading_size(part) for part in parts]
    if sum(sizes) != leading_size(state.carry):
        raise InputError(f"The batch has {sum(sizes)} rows, but the carry has {leading_size(state.carry)}.")
    starts = [sum(sizes[:index]) for index in range(len(parts))]
    return [
        (carries.restart(recurrence, take_rows(state.carry, start, start + size), part),)
        for part, start, size in zip(parts, starts, sizes, strict=True)
    ]


def _batchnorm_mode(state: TrainState) -> contextlib.AbstractContextManager[None]:
    group = state.settings.parallel
    if group.sync_batchnorm and group.size > 1:
        return sync_batchnorm.synchronised(state.settings.binding.modules)
    return contextlib.nullcontext()


def _agreed(aux: Aux, sums: Sequence[Tensor]) -> Aux:
    """The aux with the metrics' sums, which the global counts already divide, and with rank 0's buffers."""
    # A view would keep its whole bucket alive.
    metrics = {name: total.clone() for name, total in zip(aux["metrics"], sums, strict=True)}
    buffers = dict(zip(aux["buffers"], parallel.from_first(list(aux["buffers"].values())), strict=True))
    return {**aux, "metrics": metrics, "buffers": buffers}
