"""torch's symbolic sizes as JAX's, for an export whose batch size is open."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": lambda *sizes: functools.reduce(jax.core.max_dim, sizes),
    "Min": lambda *sizes: functools.reduce(jax.core.min_dim, sizes),
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}


def evaluate(size: Any, symbols: Mapping[Any, Any]) -> Any:
    """An int or a SymInt, with JAX's dimensions for torch's symbols."""
    return _evaluate(size.node.expr, symbols) if isinstance(size, torch.SymInt) else size


def _evaluate(expression: Any, symbols: Mapping[Any, Any]) -> Any:
    if expression.is_Integer:
        return int(expression)
    if expression in symbols:
        return symbols[expression]
    if type(expression).__name__ not in _FUNCTIONS:
        raise NotImplementedError(f"JAX has no symbolic size like {expression}")
    return _FUNCTIONS[type(expression).__name__](*(_evaluate(part, symbols) for part in expression.args))
