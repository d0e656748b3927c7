"""A tensor of which each process holds some rows. Code that uses it gets what the whole tensor would give."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pipeline.core import loss_state, modes, parallel, shards
from pipeline.core.deferred import Deferred, Writable, fetched
from pipeline.core.parallel import DataParallel

_ATEN = torch.ops.aten
# Torch does not tag all of these as pointwise.
_ROW_BY_ROW = {
    *(_ATEN.alias, _ATEN.clone, _ATEN.detach, _ATEN._to_copy, _ATEN.copy_, _ATEN.fill_, _ATEN.zero_),
    *(_ATEN.empty_like, _ATEN.full_like, _ATEN.ones_like, _ATEN.zeros_like),
}
_DRAWS = (_ATEN.normal_.default, _ATEN.uniform_.default)


class Sharded(Deferred):
    """Elementwise operators work on the share, and give another such tensor.

    Any other operator gathers the whole tensor for as long as it runs, so every process must run it.
    """

    share: Tensor
    group: DataParallel

    def __new__(cls, share: Tensor, length: int, group: DataParallel) -> "Sharded":
        """`share` is this process's rows of a tensor that has `length` in all."""
        self = cls._blank((length, *share.shape[1:]), share.dtype, share.device)
        self.share, self.group = share, group
        return self

    def fetch(self) -> Tensor:
        lender = modes.lender()
        whole = lender.whole(self.share) if lender else None
        return self.whole() if whole is None else whole

    def writable(self, func: Any) -> Writable:
        _before_writing()
        # Every process draws the whole, so that the values do not depend on the number of processes.
        whole = self.share.new_empty(self.shape) if func in _DRAWS else self.whole()
        return whole, lambda: self.share.copy_(shards.own(whole, self.group.rank, self.group.size))

    def whole(self) -> Tensor:
        """A whole copy. Every process must call it."""
        if modes.is_tracing():
            raise modes.UntraceableError("it needs the whole of a sharded tensor outside the model")
        parallel.meet(f"an operator that needs the whole of a sharded tensor of shape {list(self.shape)}")
        return shards.start_gather([self.share], [len(self)], self.group.size)()[0]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        like = next((item for item in args if isinstance(item, Sharded)), None)
        if like is None or not _goes_row_by_row(func, args, kwargs, like):
            return super().__torch_dispatch__(func, types, args, kwargs)
        if func._schema.is_mutable:
            _before_writing()
        result = func(*(_own_part(item, like) for item in args), **kwargs)
        if func._schema.is_mutable:
            return args[0]
        # The lender knows a weight by its share.
        return Sharded(like.share if func.is_view else result, len(like), like.group)


def _goes_row_by_row(func: Any, args: Sequence[Any], kwargs: dict[str, Any], like: Sharded) -> bool:
    if torch.Tag.pointwise not in func.tags and func.overloadpacket not in _ROW_BY_ROW:
        return False
    if torch.Tag.nondeterministic_seeded in func.tags or [str(r.type) for r in func._schema.returns] != [
        "Tensor"
    ]:
        return False
    if any(isinstance(item, Tensor) for item in kwargs.values()) or kwargs.get("device") not in (
        None,
        like.device,
    ):
        return False
    if func._schema.is_mutable and args[0] is not like:
        return False
    tensors, lender = [item for item in args if isinstance(item, Tensor)], modes.lender()
    # Where processes work on their own batches, an operand may differ between them. Rows would then be mixed.
    own_data = loss_state.is_running() or not all(isinstance(tensor, Sharded) for tensor in tensors)
    if lender and lender.tables and own_data and not func.is_view:
        return False
    return all(_spreads_over(tensor, like) for tensor in tensors)


def _spreads_over(tensor: Tensor, like: Sharded) -> bool:
    """Whether broadcasting with `tensor` leaves the shape of `like` as it is."""
    if isinstance(tensor, Deferred):
        return isinstance(tensor, Sharded) and tensor.shape == like.shape
    pairs = zip(reversed(tensor.shape), reversed(like.shape), strict=False)
    return tensor.ndim <= like.ndim and all(own in (1, whole) for own, whole in pairs)


def _own_part(item: Any, like: Sharded) -> Any:
    if isinstance(item, Sharded):
        return item.share
    if isinstance(item, Tensor) and item.ndim == like.ndim and len(item) == len(like):
        return shards.own(item, like.group.rank, like.group.size)
    return item


def _before_writing() -> None:
    parallel.meet("a write to a sharded tensor")  # Another process may still need the old values.


def split(whole: Tensor, group: DataParallel) -> Tensor:
    """A copy of this process's share, standing for the whole. A scalar is only copied."""
    if isinstance(whole, Sharded):
        return whole
    share = shards.take({"": whole.clone() if isinstance(whole, Deferred) else whole}, group)[""]
    return Sharded(share, len(whole), group) if whole.ndim else share


def share_of(tensor: Tensor) -> Tensor:
    return tensor.share if isinstance(tensor, Sharded) else tensor


def shares_of(tree: dict[str, Any]) -> dict[str, Any]:
    """Nested dicts with each sharded tensor's share in its place."""
    return {key: shares_of(node) if type(node) is dict else share_of(node) for key, node in tree.items()}


def own_shares(tensors: dict[str, Tensor], group: DataParallel) -> dict[str, Tensor]:
    """This process's shares. With sharded weights, those of a state's own tensors are its own memory."""
    if not group.shard_weights:
        return shards.take(tensors, group) if tensors else {}
    return {name: share_of(split(t, group)) if t.ndim else fetched(t) for name, t in tensors.items()}


def split_like(new: Any, old: Any) -> Any:
    """Nested dicts in which a whole tensor is split if it takes the place of a sharded one."""
    if type(new) is dict and type(old) is dict:
        return {key: split_like(node, old.get(key)) for key, node in new.items()}
    return split(new, old.group) if isinstance(old, Sharded) and isinstance(new, Tensor) else new
