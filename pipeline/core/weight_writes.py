"""Refuses a loss that overwrites weights in a way that the state, and so a checkpoint, would miss."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.core import modes
from pipeline.core.deferred import Deferred
from pipeline.core.errors import InputError, listed


class _Watched(Tensor):
    """A frozen weight whose version counter also counts the writes that go through `.data`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


class WriteWatch:
    """Lends `frozen` and `params` to one call of the loss, and checks them afterwards.

    Tensors have no addresses under the tracer, which makes this check itself, or under torch.func.
    """

    def __init__(self, frozen: Mapping[str, Tensor], params: Mapping[str, Tensor], exempt: Collection[str]):
        self.weights = {**frozen, **params}
        self._frozen: list[tuple[str, Tensor, int, int]] = []
        self._params: list[tuple[str, Tensor, int]] = []
        self._sharded: list[str] = []  # These refuse a write themselves, but can still be replaced.
        if modes.is_tracing() or modes.is_transformed():
            return
        for name, weight in frozen.items():
            if name not in exempt and not weight.is_inference() and type(weight) is Tensor:
                lent = self.weights[name] = Tensor._make_subclass(_Watched, weight)
                self._frozen.append((name, lent, lent._version, lent.data_ptr()))
            elif isinstance(weight, Deferred):
                self._sharded.append(name)
        for name, param in params.items():
            if isinstance(param, Deferred):
                self._sharded.append(name)
            elif name not in exempt:
                self._params.append((name, param, param.data_ptr()))

    def check(self, assigned: Collection[str]) -> None:
        """`assigned` names the parameters that the model replaced by other tensors."""
        if assigned and modes.is_tracing():
            raise modes.UntraceableError(f"it replaces the parameter {min(assigned)}")
        if written := [
            name
            for name, lent, version, address in self._frozen
            if lent._version != version or lent.data_ptr() != address or name in assigned
        ]:
            raise InputError(
                f"The model overwrites {listed(written, limit=4)}, which the state holds as frozen, so "
                "checkpoints and exports would miss the change. Name such weights in Task(mutable=[...]), "
                f"for example mutable=[{written[0].partition('.')[0]!r}], and start a new state."
            )
        if replaced := [
            name for name, param, address in self._params if param.data_ptr() != address or name in assigned
        ] + [name for name in self._sharded if name in assigned]:
            raise InputError(
                f"The model replaces the trained parameter {listed(replaced, limit=4)} by another tensor, "
                "which the update would not see. Change it in place, as in `param.data.clamp_(-1, 1)`."
            )
