"""`as_jax`: a function of a torch model as a pure JAX function of its weights."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch
from torch import Tensor

from pipeline.compiler.tracing import Surroundings
from pipeline.core import precision, state_tree
from pipeline.core.errors import InputError
from pipeline.core.state import TrainState
from pipeline.interop import states
from pipeline.interop.jax import arrays, leaves
from pipeline.interop.jax.lowering.translation import MakeExamples, Translation, blank_examples

_FIELDS = ("params", "buffers", "frozen")


def as_jax(
    state: TrainState, fn: Callable[..., Any] | None = None, *, train: bool = False
) -> Callable[..., Any]:
    """`fn(model, *args)` as `apply(params, *args, buffers=, frozen=, key=)`, made of JAX primitives.

    `params`, `buffers` and `frozen` are those parts of `to_jax(state)`; the last two default to the state's
    own. `key` is a JAX random key, which dropout needs. Other keywords go to `fn`. It is traced once for each
    set of shapes, at the state's precision, and works under `jax.jit`, `grad`, `vmap` and sharding.

    Args:
        state: Gives the model, and the names of its weights.
        fn: As for `apply_model`. By default, the model's forward.
        train: Runs in training mode, and returns (outputs, the new buffers).
    """
    return jax_function(state, fn or (lambda model, *args, **kwargs: model(*args, **kwargs)), train)


def jax_function(
    state: TrainState, fn: Callable[..., Any], train: bool, make_examples: MakeExamples = blank_examples
) -> Callable[..., Any]:
    if not isinstance(state, TrainState):
        raise InputError(
            f"as_jax takes a TrainState, not a {type(state).__name__}. Make one with init_state."
        )
    state.require_live()
    settings, device, buffer_names = state.settings, state.device, list(state.buffers)

    def torch_fn(tensors: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> tuple[dict[str, Tensor], Any]:
        weights = {name.partition(".")[2]: tensor for name, tensor in tensors.items()}
        with torch.enable_grad(), precision.autocast(settings.precision, device):
            bound = functools.partial(fn, **kwargs)
            outputs, assigned = settings.binding.call(weights, bound, *args, train=train)
        buffers = {name: assigned.get(name, weights[name]).detach() for name in buffer_names if train}
        return states.prefixed("buffers", buffers), outputs

    like = {f"{field}.{name}": weight for field in _FIELDS for name, weight in getattr(state, field).items()}
    around = Surroundings(roots={"model": state.task.model})
    translation = Translation(
        torch_fn, like, around, device, differentiable=True, make_examples=make_examples
    )
    # A donating step overwrites the buffers, so they are copied now.
    own_buffers = on_demand({name: buffer.clone() for name, buffer in state.buffers.items()})
    own_frozen = on_demand(state.frozen)

    def apply(
        params: Any, *args: Any, buffers: Any = None, frozen: Any = None, key: Any = None, **kwargs: Any
    ) -> Any:
        given = {
            "params": params,
            "buffers": own_buffers() if buffers is None else buffers,
            "frozen": own_frozen() if frozen is None else frozen,
        }
        changed, outputs = translation(leaves.named(given), args, kwargs, key)
        return (outputs, state_tree.nest(changed).get("buffers", {})) if train else outputs

    return apply


def on_demand(tensors: Mapping[str, Tensor]) -> Callable[[], dict[str, Any]]:
    """The tensors as arrays that follow the other arguments to any device, made when first asked for."""

    @functools.cache
    def convert(x64: bool) -> dict[str, Any]:
        with jax.ensure_compile_time_eval():
            return {
                name: jax.numpy.asarray(arrays.to_numpy(tensor, name)) for name, tensor in tensors.items()
            }

    return lambda: convert(jax.config.jax_enable_x64)
