"""What an exported model is called with, learnt from how its task calls it on batches of several sizes."""

import builtins
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from pipeline.core.errors import InputError
from pipeline.core.state import TrainState
from pipeline.core.steps import evaluate_loss
from pipeline.core.task import Batch

log = logging.getLogger(__name__)

Program = TypeVar("Program")
OpenAxes = list[dict[int, str]]
"""For each tensor: axis -> the name of its size, for the axes that may have any length."""

BATCH_SIZES = (5, 3, 1)
"""The first is traced, and the others show which axes vary and check the result."""
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ModelCall:
    """One call of the model, with arguments that another process can build from dicts and tuples."""

    model: nn.Module
    fn: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """(args, kwargs) of `fn` after the model, in the task's own containers."""

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, Tensor)]

    def public(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The exported function's (args, kwargs), with `values` in the places of `tensors`."""
        leaves, structure = pytree.tree_flatten(self.arguments)
        given = iter(values)
        filled = [_Given(next(given)) if isinstance(leaf, Tensor) else None for leaf in leaves]
        return pytree.tree_map_only(_Given, lambda leaf: leaf.value, builtin(structure.unflatten(filled)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The exported function. Arguments that were not tensors keep the values that they had."""
        places = pytree.tree_leaves_with_path(self.public(range(len(self.tensors))))
        given = {place: pytree.key_get((args, kwargs), path) for path, place in places if place is not None}
        call = self.with_tensors([given[place] for place in range(len(given))])
        return builtin(self.fn(self.model, *call.arguments[0], **call.arguments[1]))

    def with_tensors(self, tensors: Sequence[Tensor]) -> "ModelCall":
        given = iter(tensors)
        arguments = pytree.tree_map_only(Tensor, lambda _: next(given), self.arguments)
        return dataclasses.replace(self, arguments=arguments)

    def describe(self, axes: OpenAxes) -> str:
        """The arguments as Python, with a dtype and a shape for each tensor."""
        layouts = []
        for tensor, named in zip(self.tensors, axes, strict=True):
            shape = ", ".join(named.get(axis, str(size)) for axis, size in enumerate(tensor.shape))
            layouts.append(f"{str(tensor.dtype).removeprefix('torch.')}[{shape}]")
        args, kwargs = self.public(layouts)
        parts = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
        return ", ".join(parts).replace("'", "")


class _Given:
    def __init__(self, value: Any) -> None:
        self.value = value


def builtin(tree: Any) -> Any:
    """The tensors of a tree, in dicts, lists and tuples. Named tuples and dataclasses become dicts."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, Mapping):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    tree = tree._asdict() if hasattr(tree, "_asdict") else tree
    if isinstance(tree, Mapping):
        parts = {key: builtin(value) for key, value in tree.items()}
        return {
            key: part for key, part in parts.items() if any(x is not None for x in pytree.tree_leaves(part))
        }
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map(builtin, tree))
    return tree if isinstance(tree, Tensor | _Given) else None


class _CalledError(Exception):
    """Ends the loss at the model's first call, with that call's arguments."""


def capture(state: TrainState, batch: Batch, ema: bool) -> ModelCall:
    """The loss's first call of `forward`. If it makes none, the task's `eval_fn`."""
    task = state.task

    def stop(_: nn.Module, args: Any, kwargs: Any) -> None:
        raise _CalledError(args, kwargs)

    try:
        with task.model.register_forward_pre_hook(stop, with_kwargs=True, prepend=True):
            evaluate_loss(state, batch, ema=ema, carry=None)
    except _CalledError as called:
        return ModelCall(task.model, lambda model, *args, **kwargs: model(*args, **kwargs), called.args)  # type: ignore[arg-type]
    if task.eval_fn is None:
        raise InputError("The loss never calls the model itself, so give the task an eval_fn to export.")
    return ModelCall(task.model, task.eval_fn, ((batch,), {}))


def most_general(
    calls: Sequence[ModelCall],
    build: Callable[[ModelCall, OpenAxes], Program],
    run: Callable[[Program, Any, Any], Any],
) -> tuple[Program, OpenAxes]:
    """The program with the most open axes that computes what the model does.

    It tries every axis that varies among the calls, then the batch axis alone, then fixed shapes.

    Args:
        calls: One for each of `BATCH_SIZES`.
        build: Exports a call with the given axes open.
        run: (program, args, kwargs) -> its results as tensors.
    """
    first, varying = calls[0], _varying_axes(calls)
    batch = [{axis: name for axis, name in named.items() if name == "batch"} for named in varying]
    attempts = [(varying, calls)] if varying != batch else []
    if any(batch):
        attempts.append((batch, [_with_rows(first, batch, size) for size in BATCH_SIZES]))
    for axes, samples in attempts:
        try:
            with _open_lengths():
                program = build(first, axes)
            _check(program, run, samples)
            return program, axes
        except Exception as error:  # Whatever is not about sizes is raised again by the last attempt.
            names = ", ".join(sorted({name for named in axes for name in named.values()}))
            reason = str(error).strip().partition("\n")[0][:300]
            log.warning("The size of %s cannot stay open: %s", names, reason)
    fixed: OpenAxes = [{} for _ in varying]
    program = build(first, fixed)
    _check(program, run, [first])
    return program, fixed


@contextlib.contextmanager
def _open_lengths() -> Iterator[None]:
    """Python's `len` must return an int, which would fix the size. Meanwhile, `len(x)` is `x.shape[0]`."""
    usual = builtins.len
    builtins.len = lambda x: x.shape[0] if isinstance(x, Tensor) and x.ndim else usual(x)
    try:
        yield
    finally:
        builtins.len = usual


def _varying_axes(calls: Sequence[ModelCall]) -> OpenAxes:
    """Axes whose lengths agree in every call share a name."""
    names: dict[tuple[int, ...], str] = {BATCH_SIZES: "batch"}
    if len({tuple(tensor.ndim for tensor in call.tensors) for call in calls}) > 1:
        return [{} for _ in calls[0].tensors]  # Such as a list with a tensor for each example.
    return [
        {
            axis: names.setdefault(sizes, f"n{len(names)}")
            for axis, sizes in enumerate(zip(*(tensor.shape for tensor in tensors), strict=True))
            if len(set(sizes)) > 1
        }
        for tensors in zip(*(call.tensors for call in calls), strict=True)
    ]


def _with_rows(call: ModelCall, axes: OpenAxes, count: int) -> ModelCall:
    return call.with_tensors(
        [
            tensor[tuple(slice(count if axis in named else None) for axis in range(tensor.ndim))]
            for tensor, named in zip(call.tensors, axes, strict=True)
        ]
    )


def _check(program: Program, run: Callable[[Program, Any, Any], Any], calls: Sequence[ModelCall]) -> None:
    for call in calls:
        args, kwargs = call.public([tensor.clone() for tensor in call.tensors])
        with torch.no_grad():
            found, expected = run(program, args, kwargs), call(*args, **kwargs)
        for path, want in pytree.tree_leaves_with_path(expected):
            if want is not None and not _agree(pytree.key_get(found, path), want):
                raise InputError(f"The exported model's result{pytree.keystr(path)} is not the model's own.")


def _agree(found: Tensor, expected: Tensor) -> bool:
    found, expected = found.double(), expected.double()
    largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    return found.shape == expected.shape and torch.allclose(found, expected, 0, _TOLERANCE * largest, True)
