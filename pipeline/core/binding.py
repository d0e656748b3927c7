"""Runs a module on weights that live outside it, and leaves the module as it was."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.core import modes, patterns
from pipeline.core.errors import InputError


class _Host(nn.Module):
    """Lets one `functional_call` cover any function of the model, a backward pass included."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, fn: Callable[..., Any], *args: Any) -> Any:
        return fn(self.model, *args)


@dataclass(frozen=True)
class Binding:
    """Where each named weight goes in a module, and which submodules train."""

    modules: tuple[nn.Module, ...]
    train_flags: tuple[bool, ...]
    slots: tuple[tuple[str, str], ...]
    """(path from the host, name in the state). Tied weights have one name and several paths."""
    frozen_names: frozenset[str]
    host: _Host = field(compare=False)

    def call(
        self, weights: dict[str, Tensor], fn: Callable[..., Any], *args: Any, train: bool
    ) -> tuple[Any, dict[str, Tensor]]:
        """`fn(model, *args)`, and the tensors that the model assigned in place of the given ones."""
        placed = {path: weights[name] for path, name in self.slots}
        with self._mode(train):
            result = torch.func.functional_call(self.host, placed, (fn, *args), tie_weights=False)
        assigned = {name: placed[path] for path, name in self.slots if placed[path] is not weights[name]}
        return result, assigned

    @contextlib.contextmanager
    def _mode(self, train: bool) -> Iterator[None]:
        # Recurrent layers keep a list of their weights, and any layer may cache one of the tracer's
        # tensors; neither may outlive the call.
        tracing = modes.is_tracing()
        snapshots = [
            (module, _snapshot(module))
            for module in self.modules
            if tracing or isinstance(module, nn.RNNBase)
        ]
        previous = [module.training for module in self.modules]
        _set_flags(self.modules, self.train_flags if train else [False] * len(self.modules))
        try:
            yield
        finally:
            _set_flags(self.modules, previous)
            for module, attributes in snapshots:
                vars(module).clear()
                vars(module).update(attributes)


def bind(model: nn.Module, freeze: Sequence[str]) -> Binding:
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise InputError(
            f"Pass the module itself, not a {type(model).__name__}: the step reduces gradients on its own."
        )
    weights = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    for name, weight in weights.items():
        if nn.parameter.is_lazy(weight):
            raise InputError(
                f"{name} belongs to a lazy layer and has no shape yet. Call the model once first."
            )
    name_of = {id(weight): name for name, weight in weights.items()}
    slots = tuple(
        (path, name_of[id(weight)])
        for prefix, module in model.named_modules(prefix="model")
        for members in (module.named_parameters, module.named_buffers)
        for path, weight in members(prefix, recurse=False, remove_duplicate=False)
    )
    aliases = weight_aliases(model)
    patterns.require_matches(freeze, aliases, "freeze")
    frozen = frozenset(name for alias, name in aliases.items() if patterns.matches(alias, freeze))
    modules = tuple(model.modules())
    flags = _train_flags(model, {id(weights[name]) for name in frozen})
    return Binding(modules, flags, slots, frozen, _Host(model))


def weight_aliases(model: nn.Module) -> dict[str, str]:
    """Every dotted path to a parameter or buffer -> the one name that the state keeps it under."""
    first: dict[int, str] = {}
    members = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {alias: first.setdefault(id(weight), alias) for alias, weight in members}


def _train_flags(model: nn.Module, frozen_ids: set[int]) -> tuple[bool, ...]:
    """The flags that `model.train()` sets, except under modules whose parameters are all frozen."""
    modules = list(model.modules())
    previous = [module.training for module in modules]
    model.train()
    flags = {module: module.training for module in modules}
    _set_flags(modules, previous)
    for module in modules if frozen_ids else ():
        weights: Sequence[Tensor] = [*module.parameters()] or [*module.buffers()]
        if weights and all(id(weight) in frozen_ids for weight in weights):
            flags.update(dict.fromkeys(module.modules(), False))
    return tuple(flags.values())


def _set_flags(modules: Sequence[nn.Module], flags: Sequence[bool]) -> None:
    for module, flag in zip(modules, flags, strict=True):
        vars(module)["training"] = flag  # Module.__setattr__ would cost more than a small layer's forward.


def _snapshot(module: nn.Module) -> Mapping[str, Any]:
    return {key: list(value) if type(value) is list else value for key, value in vars(module).items()}
