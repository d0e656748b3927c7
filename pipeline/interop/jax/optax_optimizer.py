"""An Optax transformation as the optimizer of a torch model."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from pipeline.core import host_calls, state_tree
from pipeline.core.errors import InputError
from pipeline.core.optim import Optimizer, OptState
from pipeline.interop.jax import arrays, leaves


@dataclass(frozen=True)
class OptaxOptimizer(Optimizer):
    """What `optim.from_optax` returns. `opt_state["optax"]` holds the leaves of Optax's state, by path."""

    transformation: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(callable(getattr(self.transformation, name, None)) for name in ("init", "update")):
            raise InputError(
                "from_optax takes a transformation such as optax.lion(1e-4), "
                f"not a {type(self.transformation).__name__}."
            )
        if any(group.decay_scale != 1 for group in self.groups):
            raise InputError("An Optax transformation applies its own decay, so a Group cannot scale it.")

    def start(
        self, params: Mapping[str, Tensor], shares: Mapping[str, Tensor] | None, starts: Mapping[str, int]
    ) -> tuple[OptState, tuple[Any, ...]]:
        if shares:
            self.require_elementwise()
        if len({starts.get(name, 0) for name in params}) > 1:
            raise _partial_update()
        tree = state_tree.nest({name: _to_array(param, name) for name, param in params.items()})
        first = self.transformation.init(tree)
        try:
            # Some dtypes settle only with the first update.
            settled = jax.eval_shape(self.transformation.update, tree, first, tree)[1]
        except TypeError as error:
            raise InputError(
                f"This Optax transformation needs more than gradients and parameters: {error}. Rules that "
                "take the loss or evaluate it again, such as optax.lbfgs, cannot run here."
            ) from error
        first = jax.tree.map(
            lambda leaf, like: leaf if arrays.is_key(leaf) else jnp.asarray(leaf, like.dtype), first, settled
        )
        named, device = leaves.named(first), next(iter(params.values())).device
        tensors = {
            path or "state": arrays.to_tensor(_raw(leaf), path).to(device) for path, leaf in named.items()
        }
        scales = {name: group.lr_scale for group in self.param_groups(params) for name in group.names}
        keys = tuple(jax.random.key_impl(leaf) if arrays.is_key(leaf) else None for leaf in named.values())
        update = OptaxUpdate(
            self.transformation, tuple(scales.items()), tuple(tensors), keys, jax.tree.structure(first)
        )
        opt_state = self.init(params)
        return {**opt_state, "optax": tensors}, (update,)

    def require_elementwise(self) -> None:
        raise InputError(
            "Sharding hands each process some rows of every parameter, and an Optax transformation is not "
            "known to treat each element on its own. Switch sharding off, or choose another optimizer."
        )

    def _apply_(
        self,
        params: Mapping[str, Tensor],
        grads: Mapping[str, Tensor],
        opt_state: OptState,
        groups: Sequence[Any],
        lr: Tensor,
        decay: Tensor,
        clip: Tensor | None,
        apply: Tensor,
    ) -> None:
        if len(grads) < len(params):
            raise _partial_update()
        update: OptaxUpdate = groups[0]
        names = [name for name, _ in update.scales]
        written = [*(params[name] for name in names), *(opt_state["optax"][path] for path in update.paths)]
        scalars = [apply, lr, torch.ones_like(lr) if clip is None else clip]
        host_calls.call_(update, written, [*scalars, *(grads[name] for name in names)])


@dataclass(frozen=True)
class OptaxUpdate:
    """One update, on flat lists: the parameters and the state's leaves; three scalars and the gradients."""

    transformation: Any
    scales: tuple[tuple[str, float], ...]
    """Each parameter's name, and the factor that its groups put on its update."""
    paths: tuple[str, ...]
    key_kinds: tuple[Any, ...]
    """For each leaf of the state that is a random key, its implementation. The state holds its raw bits."""
    structure: Any = field(hash=False)

    def in_jax(self, written: Sequence[Any], read: Sequence[Any]) -> list[Any]:
        """The new values of `written`, as a pure function of JAX arrays."""
        (apply, lr, clip, *gradients), names = read, [name for name, _ in self.scales]
        params = dict(zip(names, written, strict=False))
        grads = {name: (grad * clip).astype(grad.dtype) for name, grad in zip(names, gradients, strict=True)}
        stored = zip(written[len(names) :], self.key_kinds, strict=True)
        state = self.structure.unflatten([_from_raw(leaf, kind) for leaf, kind in stored])
        updates, state = self.transformation.update(state_tree.nest(grads), state, state_tree.nest(params))
        updates = state_tree.unnest(updates)
        new = [params[name] + updates[name] * (lr * scale) for name, scale in self.scales]
        new += map(_raw, jax.tree.leaves(state))
        return [
            jnp.where(apply, after, before).astype(before.dtype)
            for after, before in zip(new, written, strict=True)
        ]

    @functools.cached_property
    def _compiled(self) -> Any:
        return jax.jit(self.in_jax)

    def run_(self, written: list[Tensor], read: list[Tensor]) -> None:
        inputs = ([_to_array(tensor, "The optimizer's state") for tensor in part] for part in (written, read))
        # The arrays share the tensors' memory, so JAX must have finished before any of it is overwritten.
        results = jax.block_until_ready(self._compiled(*inputs))
        for target, result in zip(written, results, strict=True):
            target.copy_(arrays.to_tensor(result, "The optimizer's state", copy=target.is_cuda))


def _to_array(tensor: Tensor, name: str) -> Any:
    on_host = jax.default_backend() == "cpu"
    return arrays.to_array(tensor.cpu() if on_host else tensor, name, copy=False)


def _raw(leaf: Any) -> Any:
    """A random key as int32, since torch has few operators for uint32. Any other leaf as it is."""
    return jax.random.key_data(leaf).view(jnp.int32) if arrays.is_key(leaf) else leaf


def _from_raw(leaf: Any, key_kind: Any) -> Any:
    return leaf if key_kind is None else jax.random.wrap_key_data(leaf.view(jnp.uint32), impl=key_kind)


def _partial_update() -> InputError:
    return InputError(
        "An Optax transformation updates all of its parameters at once, but wrt= or unfreeze_at selects only "
        "some. Give each part its own transformation with optim.partition."
    )
