"""Finds, for each weight of a model, its entries among the names of a file."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from torch import nn

from pipeline.core.binding import weight_aliases
from pipeline.core.errors import InputError
from pipeline.interop import layout
from pipeline.interop.layout import Rule
from pipeline.interop.renames import Renames

_FLAX_LEAVES = ("kernel", "embedding", "kernel.value", "embedding.value")


@dataclass(frozen=True)
class Matching:
    rules: dict[str, list[Rule]]
    """For each weight, the ways that the file could hold it: one for each name of a tied weight."""
    entries: dict[str, str]
    """The name in a rule -> the name in the file."""
    flax: bool

    def present(self, name: str) -> list[Rule]:
        return [rule for rule in self.rules[name] if all(piece in self.entries for piece in rule.names)]

    @property
    def hits(self) -> int:
        return sum(bool(self.present(name)) for name in self.rules)


def match(model: nn.Module, names: Collection[str], renames: Mapping[str, str] | None) -> Matching:
    """Reads the names as torch's, or as Flax's if they have its kernels and the model has none."""
    own_leaves = {name.rpartition(".")[2] for name in layout.weights_of(model)}
    flax_leaves = tuple(f".{leaf}" for leaf in _FLAX_LEAVES if leaf.split(".")[0] not in own_leaves)
    as_flax = any(f".{name}".replace("/", ".").endswith(flax_leaves) for name in names)
    if as_flax and not any(f".{name}".endswith(".weight") for name in names):
        return _match_flax(model, names, renames)
    return _match_torch(model, names, renames)


def spellings(model: nn.Module) -> dict[str, list[str]]:
    """Each weight's names: its paths in the module, and its keys in `state_dict`, which hooks may change."""
    weights, names = layout.weights_of(model), defaultdict(list)
    name_of = {id(weight): name for name, weight in weights.items()}
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) in name_of:
            names[name_of[id(value)]].append(key)
    for alias, name in weight_aliases(model).items():
        names[name].append(alias)
    return {name: list(dict.fromkeys(names[name])) for name in weights}


def _match_flax(model: nn.Module, names: Collection[str], renames: Mapping[str, str] | None) -> Matching:
    rules, dotted = layout.flax_rules(model, renames), {name.replace("/", "."): name for name in names}
    entries = {name: dotted[path] for name, path in layout.flax_names(dotted, rules).items()}
    return Matching({name: [rule] for name, rule in rules.items()}, entries, flax=True)


def _match_torch(model: nn.Module, names: Collection[str], renames: Mapping[str, str] | None) -> Matching:
    renaming, kept = Renames(renames), layout.torch_rules(model)
    ours = {name: [_uncompiled(alias) for alias in aliases] for name, aliases in spellings(model).items()}
    renaming.require_used(alias for aliases in ours.values() for alias in aliases)
    rules = {
        name: [replace(kept[name], names=(_uncompiled(renaming.apply(alias)),)) for alias in aliases]
        for name, aliases in ours.items()
    }
    expected = {rule.names[0] for choices in rules.values() for rule in choices}
    entries: dict[str, str] = {}
    for name in names:
        plain = _uncompiled(name)
        # DistributedDataParallel puts "module." before all that it wraps. A layer may be called so, too.
        unwrapped = (plain.removeprefix("module."), _without(plain, "module"))
        plain = next((choice for choice in (plain, *unwrapped) if choice in expected), unwrapped[0])
        plain = plain if plain in expected else _in_collection(plain, expected)
        if entries.setdefault(plain, name) != name:
            raise InputError(f"The weights have both {entries[plain]} and {name}, which are the same name.")
    return Matching(rules, entries, flax=False)


def _in_collection(name: str, expected: Collection[str]) -> str:
    """A tree from `to_jax` keeps torch's names under params, buffers and frozen."""
    collection, _, rest = name.partition(".")
    return rest if collection in ("params", "buffers", "frozen") and rest in expected else name


def _uncompiled(name: str) -> str:
    return _without(name, "_orig_mod")


def _without(name: str, wrapper: str) -> str:
    return ".".join(part for part in name.split(".") if part != wrapper)
