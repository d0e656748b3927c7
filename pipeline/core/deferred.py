"""Tensors whose values are fetched only for the operator that needs them, and then let go.

They sit below autograd, so what it saves for the backward pass is such a tensor too, and takes no memory.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from pipeline.core.errors import InputError

_ATEN = torch.ops.aten
_LAZY_SIGNS = (_ATEN._conj.default, _ATEN._neg_view.default)  # Views that a flag of the tensor stands for.

Writable = tuple[Tensor, Callable[[], Any]]
"""The values for an operator to overwrite, and what to call once it has."""


class Deferred(Tensor):
    """A tensor with a shape, a dtype and a device, but no memory. A subclass says where its values are."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    constant = False
    """Whether the values never change, so that a cast of them can wait too."""

    @classmethod
    def _blank(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, **layout: Any) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, **layout)

    def fetch(self) -> Tensor:
        """The values, only to be read."""
        raise NotImplementedError

    def writable(self, func: Any) -> Writable:
        raise NotImplementedError

    def outline(self) -> Tensor:
        """A tensor of the same layout on the meta device."""
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if func.is_view and isinstance(first, Deferred) and func not in _LAZY_SIGNS:
            # In inference mode, operators such as `reshape` arrive whole, and may copy.
            parts = func.decompose(*args, **kwargs)
            return _views(first, lambda t: func(t, *args[1:], **kwargs)) if parts is NotImplemented else parts
        if func is _ATEN._to_copy.default and first.constant and kwargs.keys() == {"dtype"}:  # type: ignore[union-attr]
            return _Cast(args[0], kwargs["dtype"])
        if not func._schema.is_mutable:
            return func(*_each(_fetched, args), **{key: _each(_fetched, v) for key, v in kwargs.items()})
        return _overwrite(func, args, kwargs)

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.fetch().clone().numpy(force=force)

    def data_ptr(self) -> NoReturn:
        _refuse(
            "has no address, which a kernel outside torch's operators would need", "Pass a .clone() of it"
        )

    def __dlpack__(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("cannot be handed to another library", "Call pipeline.gather_state on every process first")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        _refuse(
            "cannot be pickled", "Use pipeline.save, or call pipeline.gather_state on every process first"
        )

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype}, on {self.device})"


def _refuse(fault: str, remedy: str) -> NoReturn:
    raise InputError(f"A sharded tensor {fault}. {remedy}.")


class _View(Deferred):
    _parent: Deferred
    _take: Callable[[Tensor], Tensor]
    _outline: Tensor

    def __new__(cls, parent: Deferred, take: Callable[[Tensor], Tensor], outline: Tensor) -> "_View":
        layout = {"strides": outline.stride(), "storage_offset": outline.storage_offset()}
        self = cls._blank(outline.shape, outline.dtype, parent.device, **layout)
        self._parent, self._take, self._outline, self.constant = parent, take, outline, parent.constant
        return self

    def fetch(self) -> Tensor:
        return self._take(self._parent.fetch())

    def writable(self, func: Any) -> Writable:
        values, commit = self._parent.writable(None)
        return self._take(values), commit

    def outline(self) -> Tensor:
        return self._outline


def _views(parent: Deferred, take: Callable[[Tensor], Any]) -> Any:
    with _disable_current_modes():  # A tracer must not record this.
        outlines = take(parent.outline())
    if isinstance(outlines, Tensor):
        return _View(parent, take, outlines)
    return [_View(parent, lambda t, n=n: take(t)[n], one) for n, one in enumerate(outlines)]  # type: ignore[misc]


class _Cast(Deferred):
    """A weight in another dtype, as autocast makes them. It gets memory of its own once it is written to."""

    _parent: Deferred
    _written: Tensor | None = None

    def __new__(cls, parent: Deferred, dtype: torch.dtype) -> "_Cast":
        with _disable_current_modes():
            strides = torch.empty_like(parent.outline()).stride()
        self = cls._blank(parent.shape, dtype, parent.device, strides=strides)
        self._parent = parent
        return self

    def fetch(self) -> Tensor:
        return self._parent.fetch().to(self.dtype, copy=True) if self._written is None else self._written

    def writable(self, func: Any) -> Writable:
        self._written = self.fetch()
        return self._written, lambda: None


def fetched(tree: Any) -> Any:
    """The tree with ordinary tensors in place of deferred ones. Gradients flow through."""
    if not any(isinstance(leaf, Deferred) for leaf in pytree.tree_leaves(tree)):
        return tree
    return pytree.tree_map_only(Deferred, torch.clone, tree)


def written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors that an operator overwrites."""
    for place, argument in enumerate(func._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            value = args[place] if place < len(args) else kwargs.get(argument.name)
            yield from (leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor))


def _overwrite(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    targets = [tensor for tensor in written(func, args, kwargs) if isinstance(tensor, Deferred)]
    if targets and torch.Tag.inplace_view in func.tags:
        _refuse(f"cannot be reshaped in place, as by {func}", "Use the form of it that returns a new tensor")
    opened = {id(target): target.writable(func) for target in targets}

    def values(item: Any) -> Any:
        return opened[id(item)][0] if id(item) in opened else _fetched(item)

    result = func(*_each(values, args), **{key: _each(values, item) for key, item in kwargs.items()})
    for _, commit in opened.values():
        commit()
    originals = {id(opened[id(target)][0]): target for target in targets}
    return _each(lambda item: originals.get(id(item), item), result)


def _fetched(item: Any) -> Any:
    return item.fetch() if isinstance(item, Deferred) else item


def _each(fn: Callable[[Any], Any], item: Any) -> Any:
    """`tree_map` for an operator's arguments, at a tenth of its cost."""
    return type(item)(_each(fn, one) for one in item) if type(item) in (list, tuple) else fn(item)
