"""The training and evaluation steps, and the means to compose others."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.core import carry as carries
from pipeline.core import lending, loss_state, losses, precision, rng, shards, unfreezing, update
from pipeline.core.batches import leading_size, map_tensors
from pipeline.core.errors import InputError
from pipeline.core.gradients import Aux, Grads, compute_grads
from pipeline.core.progress import Progress
from pipeline.core.state import TrainState
from pipeline.core.task import Batch
from pipeline.core.update import Metrics

Step = Callable[[TrainState, Batch], tuple[TrainState, Metrics]]
InPlaceStep = Callable[[TrainState, Batch], Metrics]


def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    """One update: `compute_grads`, then `apply_update`. It changes neither argument.

    The metrics are scalar tensors: `loss`, its terms, the task's own metrics, `grad_norm` before
    clipping, `lr`, `weight_decay`, `skipped` (0 or 1) and, in fp16, `loss_scale`.

    Args:
        state: From `init_state`, or from an earlier step.
        batch: A tree of tensors, or `MicroBatches`.
    """
    return update.update(state, *compute_grads(state, batch))


def train_in_place(state: TrainState, batch: Batch) -> Metrics:
    """`train_step` for a donated state: it overwrites every tensor but `step`."""
    return update.overwrite(state, *compute_grads(state, batch))


_IN_PLACE: "weakref.WeakKeyDictionary[Any, InPlaceStep]" = weakref.WeakKeyDictionary(
    {train_step: train_in_place}
)


def in_place_form(step: Callable[..., Any]) -> InPlaceStep | None:
    """The form of `step` that overwrites its state, if it is known not to read the old state afterwards."""
    return _IN_PLACE.get(step) if isinstance(step, type(train_step)) else None


def make_step(grads_fn: Callable[[TrainState, Batch], tuple[Grads, Aux]]) -> Step:
    """A step like `train_step` that takes its gradients from `grads_fn`.

    Under `jit(step, donate=True)` it updates the state in place, and is replayed as a CUDA graph.

    Args:
        grads_fn: (state, batch) -> (grads, aux), usually made of calls of `compute_grads`.
    """

    def gradients(state: TrainState, batch: Batch) -> tuple[Grads, Aux]:
        with state.seeded("step"), precision.without_callers_autocast(state.device):
            result = grads_fn(state, batch)
        if not (_is_pair(result, Mapping) and "metrics" in result[1]):
            raise InputError("make_step needs a function that returns (grads, aux), as compute_grads does.")
        grads, aux = result
        update.check_grads(state, grads)
        # A metric may be one of the state's own tensors, which the update is about to overwrite.
        return grads, {**aux, "metrics": map_tensors(torch.clone, aux["metrics"])}

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        return update.update(state, *gradients(state, batch))

    _IN_PLACE[step] = lambda state, batch: update.overwrite(state, *gradients(state, batch))
    return step


def one_step(step_fn: Callable[[TrainState, Batch], Any]) -> Step:
    """`step_fn` as the training loop runs it: one call is one step, however many updates it makes.

    During the call `state.step` stands still, and each update is followed by new random draws. After it,
    the step advances by one and the averages move once. If the guards skip any update, the whole step is
    undone and counted as skipped. The metrics gain those of `train_step` that they lack.

    Args:
        step_fn: Any pure (state, batch) -> (state, metrics).
    """
    if in_place_form(step_fn):
        return step_fn

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        if state.settings.progress is not None:  # An enclosing call finishes the step.
            return step_fn(state, batch)
        with state.seeded("step"), precision.without_callers_autocast(state.device):
            result = step_fn(update.with_progress(state, Progress()), batch)
        if not _is_pair(result, TrainState):
            raise InputError("A step function must return (state, metrics), where metrics is a dict.")
        return update.finish_step(state, *result)

    return step


def _is_pair(result: Any, first: type) -> bool:
    pair = isinstance(result, tuple) and len(result) == 2
    return pair and isinstance(result[0], first) and isinstance(result[1], Mapping)


def eval_step(
    state: TrainState, batch: Batch, *, ema: bool = False, carry: Any = None, index: int | None = None
) -> Any:
    """`task.eval_fn(model, batch)` in eval mode; without one, the batch's `loss`, terms and metrics.

    Args:
        state: It is only read.
        batch: A tree of tensors.
        ema: Uses the moving averages in place of the weights.
        carry: For a recurrent task without `eval_fn`, `outputs["carry"]` of the previous window.
        index: The batch's number in its split. Random draws depend on the state's seed and on this
            number alone. By default, a digest of the batch's content stands in for it.
    """
    if state.task.eval_fn is not None:
        return _evaluate(state, state.task.eval_fn, batch, ema=ema, index=index)
    values, counts = evaluate_loss(state, batch, ema=ema, carry=carry, index=index)
    return {
        **losses.shares(values, counts, counts),
        **({"carry": values.carry} if state.task.recurrence else {}),
    }


def evaluate_loss(
    state: TrainState, batch: Batch, *, ema: bool, carry: Any, index: int | None = None
) -> tuple[losses.Values, losses.Counts]:
    """`loss_fn` in eval mode, and the counts of its sums. The arguments are those of `eval_step`."""
    task, arguments = state.task, []
    if task.recurrence:
        fresh = carries.initial(task.recurrence, leading_size(batch), state.device)
        arguments = [fresh if carry is None else carries.restart(task.recurrence, carry, batch)]
    values = losses.read_loss(_evaluate(state, task.loss_fn, batch, *arguments, ema=ema, index=index))
    detached = map_tensors(Tensor.detach, (values.terms, values.metrics, values.carry))
    return losses.Values(*detached), losses.count(task, batch)


def _evaluate(
    state: TrainState, fn: Callable[..., Any], batch: Batch, *args: Any, ema: bool, index: int | None
) -> Any:
    given = loss_state.with_state(fn, state)

    def run(weights: dict[str, Tensor]) -> Any:
        with (
            rng.stream(state.device, "eval", state.rng, rng.Content(batch) if index is None else index),
            precision.without_callers_autocast(state.device),
            precision.autocast(state.settings.precision, state.device),
            loss_state.running("evaluation"),
        ):
            return state.settings.binding.call(weights, given, batch, *args, train=False)[0]

    def attempt(lend: lending.Lend) -> Any:
        try:
            with torch.no_grad():
                return run(_weights(state, ema, lend))
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
        # The function differentiates something itself, as a gradient penalty does.
        weights = _weights(state, ema, lend)
        with torch.enable_grad():
            result = run(weights | {name: weights[name].detach().requires_grad_() for name in state.params})
        return map_tensors(Tensor.detach, result)

    return lending.with_weights(state, attempt)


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
        state: It is only read.
        fn: Any function of the model.
        params: Stand in for those of the same names; torch.func can differentiate or map over them.
        ema: Uses the moving averages in place of the weights.
        train: Runs in training mode.
        seed: Alone decides the random draws. By default the state's seed, step and rank do, and inside a
            loss the draws go on from the loss's own.
    """
    draws: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if seed is not None:
        draws = rng.stream(state.device, "given", seed)
    elif not loss_state.is_running():
        draws = state.seeded("train" if train else "eval")
    stage = unfreezing.stage_at(state.settings.stages, state.step) if train else None

    def call(lend: lending.Lend) -> Any:
        weights = _weights(state, ema, lend)
        if params is not None:
            if unknown := params.keys() - weights.keys():
                raise InputError(f"The model has no weight named {min(unknown)!r}.")
            weights.update(lend(dict(params)))
        with draws:
            return (stage or state.settings).binding.call(weights, fn, *args, train=train)[0]

    return lending.with_weights(state, call)


def _weights(state: TrainState, ema: bool, lend: lending.Lend) -> dict[str, Tensor]:
    state.require_live()
    weights = lend({**state.frozen, **state.params, **state.buffers})
    if ema:
        weights |= {name: average.to(weights[name].dtype) for name, average in lend(_averages(state)).items()}
    return weights | {name: weights[name].clone() for name in state.buffers}


def _averages(state: TrainState) -> dict[str, Tensor]:
    if not state.ema:
        raise InputError("This state has no moving averages. Start it with init_state(..., ema_decay=).")
    group = state.settings.parallel
    if not group.sharded or group.shard_weights:
        return state.ema
    if not loss_state.is_training():
        raise InputError(
            "The averages are sharded. Call pipeline.gather_state(state) on every process first."
        )
    # Every process runs the training loss, so they can gather the averages here.
    return state.ema | shards.joined({name: state.ema[name] for name in state.params}, state.params, group)
