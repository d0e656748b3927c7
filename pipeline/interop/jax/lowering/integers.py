"""Keeps torch's int64 arithmetic from wrapping while JAX is in its default 32-bit mode.

Each int64 value carries a bound on its size. An operator whose result might not fit in 32 bits runs in 64,
and the result is narrowed again where it is used as an index or returned.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from pipeline.core.errors import InputError

LIMIT = 2**31 - 1

# Besides element-wise operators and views, these run in 64 bits inside a 32-bit program. Not all of JAX can.
_WIDE_OPERATORS = (
    "_to_copy", "amax", "amin", "arange", "cat", "clone", "constant_pad_nd", "copy", "copy_", "cumsum",
    "fill", "flip", "floor_divide", "full", "full_like", "gather", "index", "index_put", "index_select",
    "lift_fresh_copy", "masked_fill", "new_full", "prod", "repeat", "scalar_tensor", "select_scatter",
    "slice_scatter", "sum", "tril", "triu",
)  # fmt: skip


class Bound(NamedTuple):
    """Limits on the absolute value of an array's elements."""

    certain: float
    likely: float
    """It holds if adding two numbers never makes one that is too large, as with counts and positions."""


GIVEN = Bound(LIMIT, LIMIT)


def exactly(value: float) -> Bound:
    return Bound(abs(value), abs(value))


def widest(bounds: Sequence[Bound]) -> Bound:
    return Bound(*(max(column) for column in zip(exactly(0), *bounds, strict=True)))


def of_dtype(dtype: torch.dtype) -> Bound:
    """For a tensor that is not int64. A float may be any size, but seldom is when it is made an integer."""
    if dtype.is_floating_point or dtype.is_complex:
        return Bound(math.inf, LIMIT)
    return exactly(1 if dtype == torch.bool else torch.iinfo(dtype).max)


def can_widen(operator: Any) -> bool:
    return torch.Tag.pointwise in operator.tags or operator._opname in _WIDE_OPERATORS


def of_result(operator: Any, operands: Sequence[Bound], args: Sequence[Any]) -> Bound:
    """`operands` has a bound for each tensor and number among the arguments; `args` are fake tensors."""
    name, sizes = operator._opname, [arg.numel() for arg in args if isinstance(arg, Tensor)]
    count = max((size if isinstance(size, int) else LIMIT for size in sizes), default=0)
    if name in ("add", "sub"):
        first, *factors = operands
        second = _product(factors)
        return Bound(first.certain + second.certain, max(first.likely, second.likely))
    if name in ("sum", "cumsum", "scatter_add", "scatter_reduce") or (name == "index_put" and args[3]):
        return Bound(widest(operands).certain * (count + 1), widest(operands).likely)
    if name == "mul":
        return _product(operands)
    if name in ("pow", "prod", "cumprod"):
        return _power(operands[0], operands[1] if name == "pow" else exactly(count))
    if name in ("bitwise_left_shift", "__lshift__"):
        return _product([operands[0], _power(exactly(2), operands[1])])
    if name in ("mm", "bmm", "mv", "dot"):
        return _product([*operands, exactly(count)])
    if name in ("remainder", "fmod") or (name == "bitwise_and" and isinstance(args[1], int) and args[1] >= 0):
        return operands[1]
    if name in ("div", "floor_divide") and isinstance(args[1], int) and args[1]:
        return Bound(*(limit / abs(args[1]) + 1 for limit in operands[0]))
    if name == "clamp" and len(operands) == 3:
        return widest(operands[1:])
    if can_widen(operator):
        return widest(operands)
    # An open size may be anything, but is likely to be near the one that was traced.
    usual = max((size if isinstance(size, int) else size.node.hint for size in sizes), default=0)
    return widest(
        [Bound(count, usual), *(Bound(*(min(limit, LIMIT) for limit in bound)) for bound in operands)]
    )


def _product(bounds: Sequence[Bound]) -> Bound:
    return Bound(*(math.prod(max(float(n), 1) for n in column) for column in zip(*bounds, strict=True)))


def _power(base: Bound, exponent: Bound) -> Bound:
    return Bound(
        *(2 ** min(math.log2(max(b, 1)) * min(e, 64), 64) for b, e in zip(base, exponent, strict=True))
    )


def is_wide(value: Any) -> bool:
    return getattr(value, "dtype", None) == jnp.int64 and not jax.config.jax_enable_x64


def room(needed: bool) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64(True) if needed else contextlib.nullcontext()


def saturated(value: Array) -> Array:
    """int32, with the values that do not fit at its limits."""
    with room(True):
        return jnp.clip(value, -LIMIT - 1, LIMIT).astype(jnp.int32)


def require_fit(bound: Bound, what: str) -> None:
    if bound.likely > LIMIT + 1:
        raise InputError(
            f"{what} is an int64 that may not fit in 32 bits, which JAX would wrap. Cast it with .int() if "
            'it does fit, or call jax.config.update("jax_enable_x64", True) first.'
        )
