"""The training and evaluation steps."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.core import carry as carries
from pipeline.core import losses, modes, precision, rng
from pipeline.core.batches import digest, leading_size
from pipeline.core.errors import InputError
from pipeline.core.gradients import compute_grads
from pipeline.core.state import TrainState
from pipeline.core.task import Batch
from pipeline.core.update import overwrite

Metrics = dict[str, Tensor]


def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    """One update: `compute_grads`, then `apply_grads`. It changes neither argument.

    The metrics are scalar tensors: `loss`, its terms, the task's own metrics, `grad_norm` before
    clipping, `lr`, `weight_decay`, `skipped` (0 or 1) and, in fp16, `loss_scale`.
    """
    grads, aux = compute_grads(state, batch)
    new_state = state.clone()
    metrics = overwrite(new_state, grads, aux)
    return new_state.replace(step=state.step + 1), metrics


def train_in_place(state: TrainState, batch: Batch) -> Metrics:
    """`train_step` for a donated state: it overwrites every tensor but `step`."""
    return overwrite(state, *compute_grads(state, batch))


def eval_step(
    state: TrainState, batch: Batch, *, ema: bool = False, carry: Any = None, index: int | None = None
) -> Any:
    """`task.eval_fn(model, batch)` in eval mode; without one, the batch's `loss`, terms and metrics.

    Args:
        ema: Uses the moving averages in place of the weights.
        carry: For a recurrent task without `eval_fn`, `outputs["carry"]` of the previous window.
        index: The batch's number in its split. Random draws depend on the state's seed and on this
            number alone. By default, a digest of the batch's content stands in for it.
    """
    if state.task.eval_fn is None:
        values, counts = evaluate_loss(state, batch, ema=ema, carry=carry, index=index)
        return {
            **losses.shares(values, counts, counts),
            **({"carry": values.carry} if state.task.recurrence else {}),
        }
    with torch.no_grad(), precision.autocast(state.settings.precision, state.device):
        return apply_model(state, state.task.eval_fn, batch, ema=ema, seed=eval_seed(state, batch, index))


def evaluate_loss(
    state: TrainState, batch: Batch, *, ema: bool, carry: Any, index: int | None = None
) -> tuple[losses.Values, losses.Counts]:
    """`loss_fn` in eval mode, and the counts of its sums. The arguments are those of `eval_step`."""
    task, arguments = state.task, []
    if task.recurrence:
        fresh = carries.initial(task.recurrence, leading_size(batch), state.device)
        arguments = [fresh if carry is None else carries.restart(task.recurrence, carry, batch)]
    with torch.no_grad(), precision.autocast(state.settings.precision, state.device):
        output = apply_model(
            state, task.loss_fn, batch, *arguments, ema=ema, seed=eval_seed(state, batch, index)
        )
    return losses.read_loss(output), losses.count(task, batch)


def eval_seed(state: TrainState, batch: Batch, index: int | None) -> int | None:
    if modes.is_tracing() or modes.is_transformed():
        return None
    return rng.derive_seed("eval", int(state.rng), digest(batch) if index is None else index)


def apply_model(
    state: TrainState,
    fn: Callable[..., Any],
    *args: Any,
    params: Mapping[str, Tensor] | None = None,
    ema: bool = False,
    train: bool = False,
    seed: int | None = None,
) -> Any:
    """`fn(model, *args)` with the state's weights in place. Changes to buffers are dropped.

    Args:
        params: Stand in for those of the same names; torch.func can differentiate or map over them.
        ema: Uses the moving averages in place of the weights.
        train: Runs in training mode.
        seed: Alone decides the random draws. By default, the state's seed, step and rank do.
    """
    state.require_live()
    weights = {**state.frozen, **state.params, **state.buffers, **(_averages(state) if ema else {})}
    weights.update({name: weights[name].clone() for name in state.buffers})
    if params is not None:
        if unknown := params.keys() - weights.keys():
            raise InputError(f"The model has no weight named {min(unknown)!r}.")
        weights.update(params)
    with state.seeded("train" if train else "eval") if seed is None else rng.seeded(seed, state.device):
        return state.settings.binding.call(weights, fn, *args, train=train)[0]


def _averages(state: TrainState) -> dict[str, Tensor]:
    if not state.ema:
        raise InputError("This state has no moving averages. Start it with init_state(..., ema_decay=).")
    if state.settings.parallel.sharded:
        raise InputError(
            "The averages are sharded. Call pipeline.gather_state(state) on every process first."
        )
    return state.ema
