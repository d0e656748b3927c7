"""torch's views and in-place writes, over JAX's immutable arrays."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from pipeline.interop.jax.lowering import integers
from pipeline.interop.jax.lowering.integers import Bound
from pipeline.interop.jax.lowering.rules.common import with_gradient_of


class Slot:
    """A tensor that owns its memory. A write replaces its array."""

    def __init__(self, value: Any, example: Any, bound: Bound) -> None:
        self.value, self.example, self.bound = value, example, bound
        self.version = 0

    @property
    def base(self) -> "Slot":
        return self

    def read(self) -> Array:
        return self.value

    def write(self, value: Array) -> None:
        self.value, self.version = value, self.version + 1


class View(Slot):
    """Some of another tensor's elements. It is read again after any write to their common base."""

    def __init__(
        self,
        parent: Slot,
        take: Callable[[Array], Array],
        put: Callable[[Array, Array], Array] | None,
        detached: bool,
    ) -> None:
        """`take(whole)` gives the view, and `put(whole, part)` the whole with the view replaced."""
        self.parent, self.take, self.put, self.detached = parent, take, put or self._put_by_position, detached
        self.version, self._base = -1, parent.base
        self.read()  # A long chain of views that were all read late would nest calls too deeply.

    @property
    def base(self) -> Slot:
        return self._base

    def read(self) -> Array:
        if self.version != self.base.version:
            whole = self.parent.read()
            with integers.room(integers.is_wide(whole)):
                self.value, self.version = self.take(whole), self.base.version
        return self.value

    def write(self, value: Array) -> None:
        old = self.parent.read()
        wide = integers.is_wide(old) or integers.is_wide(value)
        with integers.room(wide):
            new = self.put(*((old.astype(jnp.int64), value.astype(jnp.int64)) if wide else (old, value)))
        self.parent.write(unseen_by_autograd(old, new) if self.detached else new)
        self.value, self.version = value, self.base.version

    def _put_by_position(self, whole: Array, part: Array) -> Array:
        positions = self.take(jnp.arange(whole.size, dtype=jnp.int32).reshape(whole.shape))
        return whole.ravel().at[positions].set(part).reshape(whole.shape)


def unseen_by_autograd(old: Array, new: Array) -> Array:
    """After a write under `no_grad` or through `detach`, gradients flow as if it had not happened."""
    return with_gradient_of(old, new) if jnp.issubdtype(new.dtype, jnp.inexact) else new
