"""A torch function of trees as a JAX function of trees, traced once for each set of shapes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from torch import Tensor

from pipeline.compiler.flat_tree import describe
from pipeline.compiler.tracing import Surroundings
from pipeline.core import state_tree
from pipeline.core.errors import InputError
from pipeline.core.modes import UntraceableError
from pipeline.core.task import Loss
from pipeline.interop.jax import arrays, leaves
from pipeline.interop.jax.lowering import derivatives

TorchFn = Callable[..., tuple[Mapping[str, Tensor], Any]]
"""(named tensors, *args, **kwargs) -> (new values for some of the names, any other results)."""
MakeExamples = Callable[[Sequence[tuple[Any, torch.dtype]], torch.device], list[Tensor]]

_TENSOR = object()

jax.tree_util.register_dataclass(Loss)


def blank_examples(layouts: Sequence[tuple[Any, torch.dtype]], device: torch.device) -> list[Tensor]:
    """Tracing reads no values, so this memory is never touched."""
    if any(jax.export.is_symbolic_dim(size) for shape, _ in layouts for size in shape):
        raise InputError("The shapes must be numbers here. For an open batch size, use --mode=export.")
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layouts]


class Translation:
    """Call it as `fn`, with arrays for tensors and a random key. Leaves that are not arrays are static."""

    def __init__(
        self,
        fn: TorchFn,
        like: Mapping[str, Tensor],
        around: Surroundings,
        device: torch.device,
        *,
        differentiable: bool,
        make_examples: MakeExamples = blank_examples,
    ) -> None:
        """`like` gives the named tensors' order and shapes, and which of them are int64."""
        places = {
            field: [n for n, name in enumerate(like) if name.startswith(field)]
            for field in ("frozen", "buffers")
        }
        self._fn, self._device = fn, device
        self._around = dataclasses.replace(around, frozen=places["frozen"], buffers=places["buffers"])
        self._differentiable, self._make_examples = differentiable, make_examples
        self._like = {name: torch.empty_like(tensor, device="meta") for name, tensor in like.items()}
        self._programs: dict[Hashable, tuple[Callable[..., list[Array]], Any]] = {}

    def __call__(
        self, named: Mapping[str, Any], args: Any, kwargs: Any, key: Array | None
    ) -> tuple[dict[str, Array], Any]:
        self._check(named)
        given = [named[name] for name in self._like], args, kwargs
        flat, structure = jax.tree.flatten(given)
        flat = [_as_array(leaf) for leaf in flat]
        inputs = [leaf for leaf in flat if arrays.is_array(leaf)]
        signature = structure, jax.config.jax_enable_x64, *map(_describe, flat)
        if signature not in self._programs:
            self._programs[signature] = self._translate(flat, structure)
        program, (names, template) = self._programs[signature]
        results = iter(_in_auto_mode(program, inputs, key, [list(self._like).index(name) for name in names]))
        changed = {name: next(results) for name in names}
        return changed, jax.tree.map(lambda leaf: next(results) if leaf is _TENSOR else leaf, template)

    def _check(self, named: Mapping[str, Any]) -> None:
        """Names and shapes must be the state's. The dtypes may differ, as after a cast to bfloat16."""
        found = {name: leaves.outline(leaf, name) for name, leaf in named.items()}
        expected = {name: like.to(found.get(name, like).dtype) for name, like in self._like.items()}
        state_tree.require_same_layout(found, expected, "The JAX tree")

    def _translate(self, flat: list[Any], structure: Any) -> tuple[Callable[..., list[Array]], Any]:
        outlines = []

        def flat_fn(*tensors: Tensor) -> list[Tensor]:
            remaining = iter(tensors)
            named, args, kwargs = structure.unflatten(
                [next(remaining) if arrays.is_array(leaf) else leaf for leaf in flat]
            )
            changed, others = self._fn(dict(zip(self._like, named, strict=True)), *args, **kwargs)
            results, tree = jax.tree.flatten(plain(others))
            template = tree.unflatten([_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in results])
            outlines.append((list(changed), template))
            return [*changed.values(), *(leaf for leaf in results if isinstance(leaf, Tensor))]

        known = iter(self._like.values())
        inputs = [leaf for leaf in flat if arrays.is_array(leaf)]
        layouts = [(leaf.shape, _torch_dtype(leaf.dtype, next(known, None))) for leaf in inputs]
        examples = self._make_examples(layouts, self._device)
        if self._differentiable:
            roles = [name.partition(".")[0] for name in self._like] + ["args"] * (
                len(inputs) - len(self._like)
            )
            program = derivatives.differentiable(flat_fn, examples, roles, self._around)
        else:
            program = derivatives.final(flat_fn, examples, self._around)
        return jax.jit(functools.partial(_at_full_precision, program)), outlines[0]


def _at_full_precision(program: Callable[..., list[Array]], inputs: list[Array], key: Any) -> list[Array]:
    """On accelerators, JAX by default rounds the inputs of float32 products, and torch does not."""
    chosen = jax.config.jax_default_matmul_precision
    with contextlib.nullcontext() if chosen else jax.default_matmul_precision("highest"):
        return program(inputs, key)


def _in_auto_mode(program: Callable[..., Any], inputs: list[Array], key: Any, places: list[int]) -> Any:
    """A mesh with explicit axes wants a sharding for every gather and reshape, so the compiler is left to
    choose them. The first results are then laid out as the inputs at `places`, and the others replicated."""
    shardings = [jax.typeof(array).sharding for array in inputs]
    mesh = next((sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes), None)
    if mesh is None:
        return program(inputs, key)

    def split(inputs: list[Array], key: Any) -> tuple[Any, Any]:
        results = program(inputs, key)
        return results[: len(places)], results[len(places) :]

    kept = [NamedSharding(mesh, shardings[place].spec) for place in places]
    layout = kept, NamedSharding(mesh, PartitionSpec())
    automatic = jax.sharding.auto_axes(split, axes=mesh.explicit_axes, out_sharding=layout)
    first, others = jax.jit(automatic)(inputs, key)
    return [*first, *others]


def _as_array(leaf: Any) -> Any:
    """Tensors and NumPy arrays take the checked way, where JAX itself would wrap or round 64 bits."""
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.itemsize >= 8 and arrays.is_array(leaf):
        leaf = arrays.to_tensor(leaf, "An argument")
    return arrays.to_numpy(leaf, "An argument") if isinstance(leaf, Tensor) else leaf


def _torch_dtype(dtype: Any, like: Tensor | None) -> torch.dtype:
    """In 32-bit mode, an int32 argument stands for int64, which torch wants for labels and indices."""
    found = arrays.torch_dtype(dtype, "An argument")
    narrowed = found == torch.int32 and not jax.config.jax_enable_x64
    return torch.int64 if narrowed and (like is None or like.dtype == torch.int64) else found


def _describe(leaf: Any) -> Hashable:
    if arrays.is_array(leaf):
        return leaf.shape, leaf.dtype
    try:
        return describe(leaf)
    except UntraceableError:
        raise InputError(
            f"Arguments are trees of arrays and plain values, not a {type(leaf).__name__}."
        ) from None


def plain(tree: Any) -> Any:
    """The results in containers that JAX knows. Mappings, and dataclasses but `Loss`, become dicts."""
    if isinstance(tree, Mapping):
        return {key: plain(value) for key, value in tree.items()}
    if dataclasses.is_dataclass(tree):
        fields = {field.name: plain(getattr(tree, field.name)) for field in dataclasses.fields(tree)}
        return Loss(**fields) if isinstance(tree, Loss) else fields
    if hasattr(tree, "_fields"):
        return type(tree)(*map(plain, tree))
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map(plain, tree))
    if not isinstance(tree, Tensor | bool | int | float | str | None):
        hint = " Call the model with use_cache=False." if type(tree).__name__.endswith("Cache") else ""
        raise InputError(f"The function returns a {type(tree).__name__}, which is no tree of tensors.{hint}")
    return tree
