"""Rewrites an operator that has no rule in terms of others, while it is being traced."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree

aten = torch.ops.aten


def is_composite(func: Any) -> bool:
    """Whether torch itself computes the operator by calling others."""
    return func._can_decompose()


def decompose(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The operator's result, computed by others, or NotImplemented."""
    name = func._schema.name.partition("::")[2]
    if func.namespace == "prims" and hasattr(func, "impl_aten"):
        return func.impl_aten(*args, **kwargs)
    if func.namespace != "aten":
        return NotImplemented
    if name.startswith("_foreach_"):  # This kernel loops over the tensors.
        return func._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    if name in _OURS:
        return _OURS[name](*args, **kwargs)
    if func._schema.is_mutable and (result := _out_of_place(func, name, args, kwargs)) is not NotImplemented:
        return result
    if func not in decomposition_table:
        return NotImplemented
    result = decomposition_table[func](*args, **kwargs)
    if name.lstrip("_").startswith("native_batch_norm") and not name.endswith("backward"):
        return result[0], *(statistic.detach() for statistic in result[1:])  # Autograd passes these by.
    return result


def _out_of_place(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Turns `x.add_(y)` and `add(x, y, out=z)` into `add` and `copy_`, so that only `copy_` overwrites."""
    if outs := [argument.name for argument in func._schema.arguments if argument.is_out]:
        results = func.overloadpacket(*args, **{key: kwargs[key] for key in kwargs if key not in outs})
        targets = [kwargs[key] for key in outs]
        for target, result in zip(targets, pytree.tree_leaves(results), strict=True):
            (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
        return targets[0] if len(targets) == 1 else tuple(targets)
    if name.endswith("_") and torch.Tag.inplace_view not in func.tags:
        for functional in (f"{name}functional", name[:-1]):
            if hasattr(aten, functional):
                return args[0].copy_(getattr(aten, functional)(*args, **kwargs))
    return NotImplemented


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [aten.slice(x, dim, start, stop) for start, stop in edges]


def _diagonal_scatter(x: Tensor, values: Tensor, *options: int) -> Tensor:
    result = x.clone()
    result.diagonal(*options).copy_(values)
    return result


def _grouped_mm(x: Tensor, y: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """A mixture of experts' product and its gradients. It is dense: every group's matrix meets every row."""
    if x.ndim != 2 or bias is not None or out_dtype not in (None, x.dtype):
        return NotImplemented
    places = torch.arange(x.shape[0 if y.ndim == 3 else 1], device=x.device)
    members = (places >= torch.nn.functional.pad(offs[:-1], (1, 0))[:, None]) & (places < offs[:, None])
    if y.ndim == 3:
        return torch.where(members[:, :, None], x @ y, 0).sum(0)
    return torch.where(members[:, None], x, 0) @ y


def _bernoulli(x: Tensor, p: Any = None) -> Tensor:
    return (torch.rand_like(x, dtype=torch.float32) < (x if p is None else p)).to(x.dtype)


_OURS: dict[str, Callable[..., Any]] = {
    "_grouped_mm": _grouped_mm,
    # A trace can repeat a draw that takes only a shape, as two gradients of one step need.
    "bernoulli": _bernoulli,
    "uniform": lambda x, low=0.0, high=1.0: low + (high - low) * torch.rand_like(x),
    "normal_functional": lambda x, mean=0.0, std=1.0: mean + std * torch.randn_like(x),
    # torch's own versions of these go through strides, which JAX arrays do not have.
    "split_with_sizes": _split_with_sizes,
    "unbind": lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
    "diagonal_scatter": _diagonal_scatter,
}
