"""Runs a module on weights that live outside it, and leaves the module as it was."""

import contextlib
import dataclasses
import warnings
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
    parameter_names: frozenset[str]
    recurrent_names: frozenset[str]
    """The weights of recurrent layers, which cuDNN moves into one block of memory."""
    host: _Host = field(compare=False)

    @property
    def model(self) -> nn.Module:
        return self.host.model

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
        # tensors. Neither may outlive the call.
        tracer = modes.tracer()
        everything = tracer is not None and not tracer.restores_modules
        snapshots = [
            (module, _snapshot(module))
            for module in self.modules
            if everything or isinstance(module, nn.RNNBase)
        ]
        for module, _ in snapshots if tracer or modes.lender() else ():
            if isinstance(module, nn.RNNBase):  # On CUDA it reads addresses, which these tensors lack.
                vars(module)["flatten_parameters"] = lambda: None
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
    """`freeze` holds the patterns of the parts that never train."""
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
    frozen = select(model, freeze, "freeze")
    modules = tuple(model.modules())
    layers = [module for module in modules if isinstance(module, nn.RNNBase)]
    recurrent = frozenset(name_of[id(weight)] for layer in layers for weight in layer.parameters())
    parameters = frozenset(dict(model.named_parameters()))
    binding = Binding(modules, _train_flags(model), slots, frozen, parameters, recurrent, _Host(model))
    binding = with_parts_in_eval_mode(binding, frozenset())
    _warn_of_pretrained_parts_in_eval_mode(binding)
    return binding


def with_parts_in_eval_mode(binding: Binding, held: frozenset[str]) -> Binding:
    """The binding in which a module is in eval mode if all of its parameters are frozen or in `held`."""
    model, names = binding.model, held | binding.frozen_names
    weights = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    still = {id(weights[name]) for name in names}
    flags = dict(zip(binding.modules, binding.train_flags, strict=True))
    for module in binding.modules if still else ():
        own: Sequence[Tensor] = [*module.parameters()] or [*module.buffers()]
        if own and all(id(weight) in still for weight in own):
            flags.update(dict.fromkeys(module.modules(), False))
    return dataclasses.replace(binding, train_flags=tuple(flags.values()))


def select(model: nn.Module, wanted: Sequence[str], purpose: str) -> frozenset[str]:
    """The state's names of the weights that the patterns match by any of their paths."""
    aliases = weight_aliases(model)
    patterns.require_matches(wanted, aliases, purpose)
    return frozenset(name for alias, name in aliases.items() if patterns.matches(alias, wanted))


def weight_aliases(model: nn.Module) -> dict[str, str]:
    """Every dotted path to a parameter or buffer -> the one name that the state keeps it under."""
    first: dict[int, str] = {}
    members = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {alias: first.setdefault(id(weight), alias) for alias, weight in members}


def _train_flags(model: nn.Module) -> tuple[bool, ...]:
    """The flags that `model.train()` sets. Under a root in train mode, a part in eval mode stays so."""
    modules = list(model.modules())
    previous = [module.training for module in modules]
    model.train()
    flags = [module.training for module in modules]
    _set_flags(modules, previous)
    return tuple(flag and (was or not model.training) for flag, was in zip(flags, previous, strict=True))


def _warn_of_pretrained_parts_in_eval_mode(binding: Binding) -> None:
    """`from_pretrained` returns a model in eval mode, which is seldom what its user chose for training."""
    model = binding.model
    for path, module in model.named_modules() if model.training else ():
        if hasattr(type(module), "from_pretrained") and not any(part.training for part in module.modules()):
            named = module.named_parameters(path)
            if any(param.requires_grad and name not in binding.frozen_names for name, param in named):
                warnings.warn(
                    f"{path} is in eval mode, as from_pretrained leaves it, so it trains without dropout or "
                    "gradient checkpointing. Call .train() on it if that is not what you want.",
                    stacklevel=4,
                )
                return


def _set_flags(modules: Sequence[nn.Module], flags: Sequence[bool]) -> None:
    for module, flag in zip(modules, flags, strict=True):
        vars(module)["training"] = flag  # Module.__setattr__ takes longer than a small layer does.


def _snapshot(module: nn.Module) -> Mapping[str, Any]:
    return {key: list(value) if type(value) is list else value for key, value in vars(module).items()}
