"""`as_jax_step`: a state's whole training step as a pure JAX function of its tree."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.compiler.jit import roots_of
from pipeline.compiler.tracing import Surroundings
from pipeline.core import losses, state_tree, steps
from pipeline.core.batches import MicroBatches
from pipeline.core.errors import InputError
from pipeline.core.state import TrainState
from pipeline.interop import states
from pipeline.interop.jax import arrays, leaves
from pipeline.interop.jax.functions import on_demand
from pipeline.interop.jax.lowering.translation import Translation


def as_jax_step(state: TrainState) -> Callable[[Any, Any], tuple[Any, dict[str, Any]]]:
    """The state's training step as `step(tree, batch) -> (tree, metrics)`, made of JAX primitives.

    `tree` is `to_jax(state)`, and goes back through `from_jax(tree, like=state)`. The step is the task's
    `step_fn`, or else `train_step`, traced once for each set of shapes, with torch's own backward pass.
    Random draws come from a JAX key that is a function of the tree's `rng` and `step`.

    Args:
        state: Gives the task, the optimizer and the settings of the step.
    """
    if not isinstance(state, TrainState):
        raise InputError(f"as_jax_step takes a TrainState, not a {type(state).__name__}.")
    if state.settings.parallel.size > 1:
        raise InputError(
            "as_jax_step takes the state of a single process. In JAX, shard the tree and the batch instead."
        )
    own_step: Any = state.task.step_fn
    step_fn, frozen = steps.one_step(own_step or steps.train_step), states.prefixed("frozen", state.frozen)
    like = {**state_tree.named_tensors(state), **frozen}
    del like["rng"]  # JAX holds the seed as a key, and the step does not read it.
    names = _names(state)
    seed = state.rng.clone()

    def torch_fn(tensors: Mapping[str, Tensor], batch: Any) -> tuple[dict[str, Tensor], Any]:
        _require_known_sizes(state, batch)
        before = pytree.tree_map(lambda name: seed if name == "rng" else tensors[name], names)
        if in_place := steps.in_place_form(step_fn):  # It spares the trace a copy of every tensor.
            metrics, after = in_place(before, batch), before.replace(step=before.step + 1)
        else:
            after, metrics = step_fn(before, batch)
        return {name: new for name, new in state_tree.named_tensors(after).items() if name != "rng"}, metrics

    # Each stage of `unfreeze_at` is a program of its own, and the step number selects one.
    starts, roots = [0, *(stage.until for stage in state.settings.stages)], roots_of(step_fn, state)
    stages = [
        Translation(torch_fn, like, Surroundings(roots, step=start), state.device, differentiable=False)
        for start in starts
    ]
    own_frozen = on_demand(frozen)

    def step(tree: Any, batch: Any) -> tuple[Any, dict[str, Any]]:
        named = leaves.named(tree)
        if "rng" not in named or "step" not in named:
            raise InputError("The step takes the whole tree that to_jax(state) gives, and then a batch.")
        key = named.pop("rng")
        key = key if arrays.is_key(key) else jax.random.wrap_key_data(jnp.asarray(key), impl="threefry2x32")
        named = named if "frozen" in tree else {**named, **own_frozen()}
        key, reached = jax.random.fold_in(key, named["step"]), sum(named["step"] >= n for n in starts[1:])
        runs = [functools.partial(stage, named, (batch,), {}, key) for stage in stages]
        changed, metrics = jax.lax.switch(reached, runs) if len(runs) > 1 else runs[0]()
        return leaves.map_named(changed.get, tree), metrics

    return step


def _names(state: TrainState) -> TrainState:
    """The state with each tensor's name in its place."""
    carry, structure = pytree.tree_flatten(state.carry)
    named = pytree.tree_map_with_path(lambda path, _: leaves.name_of(path), state)
    return named.replace(carry=structure.unflatten([f"carry.{place}" for place in range(len(carry))]))


def _require_known_sizes(state: TrainState, batch: Any) -> None:
    """A micro-batch is weighted by the length of its first tensor, and JAX sorts the keys of a dict."""
    for part in batch if isinstance(batch, MicroBatches) and len(batch) > 1 else ():
        lengths = {len(leaf) for leaf in pytree.tree_leaves(part) if isinstance(leaf, Tensor) and leaf.ndim}
        if len(lengths) > 1 and not isinstance(losses.count(state.task, part)[losses.EXAMPLES], Tensor):
            raise InputError(
                "The tensors of a micro-batch differ in their first axis, so its number of examples is "
                'unclear. Let count_fn give it, as a tensor named "examples".'
            )
