"""A model as a `jax.export` file, which runs without torch."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import jax
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from pipeline.core import optim
from pipeline.core.errors import InputError
from pipeline.core.state import init_state
from pipeline.core.task import Task
from pipeline.interop.jax import arrays, trees
from pipeline.interop.jax.functions import jax_function, on_demand
from pipeline.interop.model_calls import ModelCall, OpenAxes, most_general

_PLATFORMS = ("cpu", "cuda", "tpu")
_MAX_BYTES = 2**31 - 2**24  # The format's limit, less room for the program.
_TRIED_SIZES = (*range(2, 66), *(2**power + more for power in range(7, 17) for more in (0, 1)))


def serialize(calls: Sequence[ModelCall]) -> tuple[bytes, OpenAxes]:
    """The content of a .jax file, and the axes that it leaves open. `calls` are as for `most_general`."""
    if importlib.util.find_spec("flatbuffers") is None:
        raise InputError("Writing a .jax file needs flatbuffers: pip install 'purestep[jax]'.")
    if sum(weight.nbytes for weight in calls[0].model.parameters()) > _MAX_BYTES:
        raise InputError(
            "A .jax file holds at most 2 GB. Use pipeline.as_jax, which keeps the weights apart."
        )

    def run(exported: Any, args: Any, kwargs: Any) -> Any:
        return trees.from_jax(exported.call(*trees.to_jax(args), **trees.to_jax(kwargs)))

    exported, axes = most_general(calls, _export, run)
    return bytes(exported.serialize()), axes


def _export(call: ModelCall, axes: OpenAxes) -> Any:
    open_sizes = _OpenSizes(call.tensors, axes)
    state = init_state(Task(call.model, call.fn), optim.sgd(0.0), donate=True)
    apply = jax_function(state, lambda _, args, kwargs: call(*args, **kwargs), False, open_sizes.examples)
    params = on_demand(state.params)()
    args, kwargs = call.public(
        [
            jax.ShapeDtypeStruct(shape, arrays.jax_dtype(tensor.dtype, "An input of the model"))
            for tensor, shape in zip(call.tensors, open_sizes.shapes, strict=True)
        ]
    )
    program = jax.jit(lambda *args, **kwargs: apply(params, args, kwargs))
    # torch would compare the sizes with thresholds, only to choose a kernel for each convolution.
    with torch.backends.nnpack.flags(False), torch.backends.mkldnn.flags(False, allow_tf32=None):
        exported = jax.export.export(program, platforms=_PLATFORMS)(*args, **kwargs)
    open_sizes.require_general()
    return exported


class _OpenSizes:
    """Each open size as one of JAX's symbols and one of torch's."""

    def __init__(self, tensors: Sequence[Tensor], axes: OpenAxes) -> None:
        pairs = list(zip(tensors, axes, strict=True))
        hints = {name: tensor.shape[axis] for tensor, named in pairs for axis, name in named.items()}
        in_jax = dict(zip(hints, jax.export.symbolic_shape(",".join(hints)), strict=True))
        self.shapes = [
            tuple(in_jax[named[axis]] if axis in named else size for axis, size in enumerate(tensor.shape))
            for tensor, named in pairs
        ]
        self._shape_env = ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._shape_env, allow_non_fake_inputs=True, static_shapes=True)
        self._hints = hints
        self._in_torch = {
            name: self._mode.from_tensor(torch.empty(hint), static_shapes=False).shape[0]
            for name, hint in hints.items()
        }

    def examples(self, layouts: Sequence[tuple[Any, torch.dtype]], device: torch.device) -> list[Tensor]:
        with self._mode:
            return [
                torch.empty(
                    [self._in_torch.get(str(size), size) for size in shape], dtype=dtype, device=device
                )
                for shape, dtype in layouts
            ]

    def require_general(self) -> None:
        """Tracing notes each comparison of sizes that it took a side on. None may go the other way."""
        traced: Any = self._in_torch
        symbols = {name: getattr(size, "node", None) and size.node._expr for name, size in traced.items()}
        given = {symbols[name]: hint for name, hint in self._hints.items()}
        for name, symbol in symbols.items():
            if symbol is None or traced[name].node.expr != symbol:
                raise InputError(f"the model needs one value of {name}.")
            for guard in {
                guard.expr for guard in self._shape_env.guards if symbol in guard.expr.free_symbols
            }:
                if not all(guard.xreplace({**given, symbol: size}) for size in _TRIED_SIZES):
                    raise InputError(f"the model needs {str(guard).replace(str(symbol), name)}.")
