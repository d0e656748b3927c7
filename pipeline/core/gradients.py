"""The first half of a training step: loss and gradients over all micro-batches and processes."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.core import carry as carries
from pipeline.core import losses, modes, parallel, precision, sync_batchnorm
from pipeline.core.batches import leading_size, micro_batches, take_rows
from pipeline.core.errors import InputError
from pipeline.core.state import TrainState
from pipeline.core.task import Batch

Grads = dict[str, Tensor]
Aux = dict[str, Any]


def compute_grads(state: TrainState, batch: Batch) -> tuple[Grads, Aux]:
    """The gradients of the whole update's loss, and what `apply_grads` needs besides.

    The gradients are keyed as `state.params`, free of the loss scale, not yet clipped, and equal on
    all processes. A parameter that the loss does not use gets zeros.
    """
    state.require_live()
    settings = state.settings
    parts = micro_batches(batch, settings.accum_steps)
    with_empty = settings.guards.max_empty_share is not None
    with state.seeded("train"), torch.enable_grad(), _batchnorm_mode(state):
        counts = [losses.count(state.task, part, with_empty) for part in parts]
        totals = losses.total_counts(counts, settings.parallel.size, state.device)
        differentiate = _with_func_grad if modes.is_transformed() else _with_backward
        grads, aux = differentiate(state, parts, counts, totals)
    if settings.parallel.size > 1:
        grads, aux = _reduce(grads, aux)
    if state.loss_scale:
        grads = {name: grad / state.loss_scale["scale"] for name, grad in grads.items()}
    if with_empty:
        aux["empty_share"] = totals[losses.EMPTY] / totals[losses.EXAMPLES]
    return grads, aux


def _with_backward(
    state: TrainState, parts: Sequence[Batch], counts: Sequence[losses.Counts], totals: losses.Counts
) -> tuple[Grads, Aux]:
    # Unlike torch.func.grad, `backward` on detached leaves takes activation checkpointing and old-style
    # autograd Functions, and it frees each micro-batch's graph before the next one is built.
    leaves = {name: param.detach().requires_grad_() for name, param in state.params.items()}
    _, aux = _run_model(state, leaves, parts, counts, totals, backward=True)
    grads = {}
    for name, leaf in leaves.items():
        grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        grads[name] = grad.to_dense() if grad.is_sparse else grad
    return grads, aux


def _with_func_grad(
    state: TrainState, parts: Sequence[Batch], counts: Sequence[losses.Counts], totals: losses.Counts
) -> tuple[Grads, Aux]:
    def objective(params: Grads) -> tuple[Tensor, Aux]:
        return _run_model(state, params, parts, counts, totals, backward=False)

    return torch.func.grad(objective, has_aux=True)(state.params)


def _run_model(
    state: TrainState,
    params: dict[str, Tensor],
    parts: Sequence[Batch],
    counts: Sequence[losses.Counts],
    totals: losses.Counts,
    backward: bool,
) -> tuple[Tensor, Aux]:
    """The scaled loss and the aux; with `backward`, gradients accumulate on `params`."""
    task, recurrence = state.task, state.task.recurrence

    def run(model: nn.Module) -> tuple[Tensor, Aux]:
        metrics: dict[str, Tensor] = {}
        objectives, new_carries = [], []
        for part, part_counts, arguments in zip(parts, counts, _carry_arguments(state, parts), strict=True):
            with precision.autocast(state.settings.precision, state.device):
                values = losses.read_loss(task.loss_fn(model, part, *arguments))
            shares = losses.shares(values, part_counts, totals)
            objective = shares["loss"] * state.loss_scale["scale"] if state.loss_scale else shares["loss"]
            # Activation checkpointing recomputes in here, while the state's weights are still in place.
            if backward:
                _backward(objective, list(params.values()))
            for name, share in shares.items():
                metrics[name] = metrics[name] + share.detach() if name in metrics else share.detach().clone()
            objectives.append(objective)
            new_carries.append(values.carry)
        carry = carries.join(new_carries, like=state.carry) if recurrence else {}
        return objectives[0] if backward else torch.stack(objectives).sum(), {
            "metrics": metrics,
            "carry": carry,
        }

    buffers = {name: buffer.clone() for name, buffer in state.buffers.items()}
    (objective, aux), assigned = state.settings.binding.call(
        {**state.frozen, **params, **buffers}, run, train=True
    )
    return objective, {
        **aux,
        "buffers": {name: assigned.get(name, buffers[name]).detach() for name in buffers},
    }


def _backward(objective: Tensor, leaves: list[Tensor]) -> None:
    if not objective.requires_grad:
        raise InputError("The loss does not depend on any trainable parameter. Is it detached?")
    # Naming the inputs keeps the tracer's tensors out of the `.grad` of, say, a teacher in a closure.
    named = modes.is_tracing() and not _has_reentrant_checkpoint(objective)
    objective.backward(inputs=leaves if named else None)


def _has_reentrant_checkpoint(objective: Tensor) -> bool:
    """That kind hides its parameters from the graph, and refuses named inputs."""
    pending, seen = [objective.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if "CheckpointFunction" in node.name():
                return True
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
    return False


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


def _reduce(grads: Grads, aux: Aux) -> tuple[Grads, Aux]:
    """Sums gradients and metrics, which already hold the global division. All keep rank 0's buffers."""
    metrics, buffers = aux["metrics"], aux["buffers"]
    summed = iter(parallel.sum_all([*grads.values(), *metrics.values()]))
    grads = {name: next(summed) for name in grads}
    metrics = {name: next(summed).clone() for name in metrics}  # A view would keep its whole bucket alive.
    buffers = dict(zip(buffers, parallel.from_first(list(buffers.values())), strict=True))
    return grads, {**aux, "metrics": metrics, "buffers": buffers}
