"""The table of rules. It is keyed by operator name, so it loads under any version of torch."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from pipeline.core.errors import InputError

Fn = TypeVar("Fn", bound=Callable[..., Any])
Promotion = Literal["result", "common", None]


@dataclass(frozen=True)
class Rule:
    fn: Callable[..., Any]
    promote: Promotion
    """Casts the array arguments first: to the result's dtype, at least float32, or to their common one."""
    keywords: frozenset[str]
    """The names of the function's keyword-only parameters."""


_BUILT_IN: dict[str, Rule] = {}
_REGISTERED: dict[str, Rule] = {}


def rule(*names: str, promote: Promotion = None) -> Callable[[Fn], Fn]:
    """Declares a built-in rule. A name is "add" for every overload of aten::add, "max.dim", or "lib::op"."""

    def declare(fn: Fn) -> Fn:
        for name in names:
            _BUILT_IN[name if "::" in name else f"aten::{name}"] = _make(fn, promote)
        return fn

    return declare


def register_jax_rule(operator: Any, fn: Callable[..., Any] | None = None) -> Any:
    """Says how JAX computes a torch operator. Without `fn`, it is a decorator.

    Args:
        operator: A name such as "mylib::warp" or "aten::histc.default", an operator of `torch.ops`, or the
            result of `torch.library.custom_op`. A name without an overload covers all of them.
        fn: Takes the operator's arguments, with JAX arrays for tensors, and returns its results. An operator
            that overwrites arguments returns their new values. A keyword-only `key` is given a fresh random
            key, and a keyword-only `out` the shape and dtype of each result.
    """
    if isinstance(operator, torch._ops.OpOverload):
        name = full_name(operator)
    else:
        name = getattr(operator, "_qualified_op_name", None) or getattr(operator, "_qualname", operator)
    if not isinstance(name, str) or "::" not in name:
        raise InputError(f'Name the operator as "library::name", or pass one of torch.ops, not {operator!r}.')

    def register(fn: Fn) -> Fn:
        _REGISTERED[name] = _make(fn, None)
        return fn

    return register if fn is None else register(fn)


def find(operator: Any) -> Rule | None:
    name = base_name(operator)
    keys = f"{name}.{operator._overloadname}", name
    return next((table[key] for table in (_REGISTERED, _BUILT_IN) for key in keys if key in table), None)


def base_name(operator: Any) -> str:
    """The name without its overload. `squeeze_` and its kin change only a shape, and count as `squeeze`."""
    name = operator._schema.name
    return name.removesuffix("_") if torch.Tag.inplace_view in operator.tags else name


def full_name(operator: Any) -> str:
    return f"{operator._schema.name}.{operator._overloadname}"


def _make(fn: Callable[..., Any], promote: Promotion) -> Rule:
    parameters = inspect.signature(fn, follow_wrapped=False).parameters.values()
    return Rule(fn, promote, frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY))
