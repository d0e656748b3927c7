"""Gives values to the weights of a model that was built on the meta device."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from pipeline.core import parallel, rng, shards
from pipeline.core.errors import InputError, listed
from pipeline.core.parallel import DataParallel
from pipeline.core.sharded import Sharded, share_of

_PROMISED = WeakTensorKeyDictionary()
_RESTORED: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def promise(weight: Tensor, values: Tensor) -> None:
    """Notes the values, such as a mapped file's, that `fill` is to give a weight on the meta device."""
    _PROMISED[weight] = values


def values_of(weight: Tensor) -> Tensor:
    """The weight, or the values that it has been promised."""
    return _PROMISED[weight].to(weight.dtype) if weight in _PROMISED else weight.detach()


def expect_checkpoint(model: nn.Module) -> None:
    """Notes that a checkpoint is about to be read, so that `fill` may leave weights without values."""
    _RESTORED.add(model)


def fill(
    model: nn.Module, device: torch.device, seed: int, group: DataParallel, split: frozenset[str]
) -> None:
    """Replaces the model's meta weights by real ones. Of those in `split`, only a share is ever kept.

    A weight that has no promised values is drawn by the initialisers of the modules around it, one weight at
    a time and alike on every process.
    """
    weights = dict(model.named_parameters()) | dict(model.named_buffers())
    empty = {name: weight for name, weight in weights.items() if weight.is_meta}

    def blank(name: str) -> Tensor:
        weight = empty[name]
        shape = shards.own(weight, group.rank, group.size).shape if name in split else weight.shape
        values = torch.full(shape, _unset(weight), dtype=weight.dtype, device=device)
        return _as(weight, Sharded(values, len(weight), group) if name in split else values)

    real = {name: blank(name) for name in empty}
    drawn = {name: real[name] for name in empty if empty[name] not in _PROMISED}
    # The initialisers see all other weights on the meta device, where writing changes nothing.
    others = {n: _as(w, torch.empty(w.shape, dtype=w.dtype, device="meta")) for n, w in weights.items()}
    with _holding(model, weights, others | drawn), torch.no_grad():
        with rng.seeded(rng.derive_seed("weights", seed), device):
            _initialise(model, {id(weight) for weight in drawn.values()}, None)
        # An initialiser may assign a new tensor, as for a table of frequencies.
        now = dict(model.named_parameters()) | dict(model.named_buffers())
        for name, weight in drawn.items():
            if now.get(name, weight) is not weight and not now[name].is_meta:
                weight.copy_(now[name])
        if model not in _RESTORED:
            _require_drawn(drawn, empty, group)
            if drawn:
                warnings.warn(
                    f"{listed(drawn, limit=2)} were built on the meta device, and now have the values of "
                    "their modules' initialisers. Anything that a constructor wrote through `.data` is lost.",
                    stacklevel=2,
                )
        for name in empty.keys() - drawn.keys():
            values = _PROMISED[empty[name]]
            share_of(real[name]).copy_(
                shards.own(values, group.rank, group.size) if name in split else values
            )
    for module, key, name in places(model):
        if name in real:
            setattr(module, key, real[name])


def places(model: nn.Module) -> list[tuple[nn.Module, str, str]]:
    """(module, attribute, the state's name) for each place that holds a weight. Tied ones have several."""
    name_of = {id(weight): name for name, weight in [*model.named_parameters(), *model.named_buffers()]}
    return [
        (module, key, name_of[id(weight)])
        for module in model.modules()
        for members in (module.named_parameters, module.named_buffers)
        for key, weight in members(recurse=False, remove_duplicate=False)
    ]


def _as(like: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, like.requires_grad) if isinstance(like, nn.Parameter) else values


def _unset(weight: Tensor) -> float:
    return torch.nan if weight.is_floating_point() or weight.is_complex() else 0


@contextlib.contextmanager
def _holding(model: nn.Module, own: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> Iterator[None]:
    where = places(model)
    try:
        for module, key, name in where:
            setattr(module, key, others[name])
        yield
    finally:
        for module, key, name in where:
            setattr(module, key, own[name])


def _initialise(module: nn.Module, wanted: set[int], by_owner: Callable[[nn.Module], None] | None) -> None:
    """Runs the initialisers in the order of the constructors: a module's after those of its children."""
    if not any(id(weight) in wanted for weight in (*module.parameters(), *module.buffers())):
        return
    # A Hugging Face model initialises each of its modules itself.
    by_owner = getattr(module, "_init_weights", by_owner) if hasattr(module, "from_pretrained") else by_owner
    for child in module.children():
        _initialise(child, wanted, by_owner)
    if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()
    if by_owner:
        by_owner(module)


def _require_drawn(drawn: Mapping[str, Tensor], built: Mapping[str, Tensor], group: DataParallel) -> None:
    """Refuses a weight that is still unset, or that its constructor wrote to more often than we have."""

    def is_unset(name: str, weight: Tensor) -> Tensor:
        if weight._version < built[name]._version or not (weight._version or weight.is_floating_point()):
            return torch.ones((), device=weight.device)
        return share_of(weight).isnan().any().float()

    if not drawn:
        return
    flags = torch.stack([is_unset(name, weight) for name, weight in drawn.items()])
    flags = parallel.sum_one(flags) if group.size > 1 else flags
    if unset := [name for name, flag in zip(drawn, flags.tolist(), strict=True) if flag]:
        raise InputError(
            f"The model was built on the meta device, which keeps no values, and no reset_parameters() gives "
            f"{listed(unset, limit=4)} those that the constructor would. Move that part of the "
            "constructor into such a method of its module, or load the weights with init_from."
        )
