"""Where Flax keeps each weight of a torch layer, and in what shape. Linen and NNX agree on both."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from pipeline.core.binding import weight_aliases
from pipeline.core.errors import InputError
from pipeline.interop.renames import Renames

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_NORM_NAMES = {"weight": "scale", "running_mean": "mean", "running_var": "var"}
_PROJECTIONS = ("query", "key", "value")


@dataclass(frozen=True)
class Rule:
    """Cuts a weight along its first axis into a piece for each name, and permutes and reshapes each."""

    names: tuple[str, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    collection: str = "params"
    dense: bool = False
    """Flax's DenseGeneral may keep a Linear layer's features on several axes, such as heads and depth."""

    def split(self, weight: Tensor) -> dict[str, Tensor]:
        pieces = weight.chunk(len(self.names)) if len(self.names) > 1 else [weight]
        return {
            name: piece.permute(self.axes).reshape(self.shape)
            for name, piece in zip(self.names, pieces, strict=True)
        }

    def join(self, arrays: Mapping[str, Tensor], shape: Sequence[int]) -> Tensor:
        """The inverse of `split`, for a weight of this shape."""
        piece = (shape[0] // len(self.names), *shape[1:]) if shape else ()
        permuted = [piece[axis] for axis in self.axes]
        inverse = [self.axes.index(axis) for axis in range(len(piece))]
        pieces = [arrays[name].reshape(permuted).permute(inverse) for name in self.names]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def fitted(self, arrays: Mapping[str, Tensor]) -> "Rule":
        """The rule with its array's shape, if that only spreads the same features over more axes."""
        if not self.dense or self.names[0] not in arrays:
            return self
        shape = tuple(arrays[self.names[0]].shape)
        starts = [math.prod(shape[:cut]) for cut in range(1, len(shape) + 1)]
        spread = len(shape) > len(self.shape) and math.prod(shape) == math.prod(self.shape)
        return replace(self, shape=shape) if spread and self.shape[0] in starts else self


def torch_rules(model: nn.Module) -> dict[str, Rule]:
    """Rules that change nothing."""
    return {name: _kept(name, weight) for name, weight in weights_of(model).items()}


def flax_rules(model: nn.Module, renames: Mapping[str, str] | None = None) -> dict[str, Rule]:
    """A rule for each weight, under its name in a state. A layer that has none keeps its names and axes."""
    weights, renaming, modules = weights_of(model), Renames(renames), dict(model.named_modules())
    parameters = dict(model.named_parameters())
    rules, owners, spellings = {}, dict[str, str](), []
    for name, weight in weights.items():
        rule = _layer_rule(name, weight, modules)
        if name not in parameters and rule.collection == "params":
            rule = replace(rule, collection="buffers")
        # A rename may spell a single weight as torch does, "head.weight", or as Flax does, "head.kernel".
        own = (name,) if len(rule.names) == 1 else ()
        spellings += [*own, *rule.names]
        rules[name] = replace(rule, names=tuple(renaming.apply(flax, *own) for flax in rule.names))
        for flax in rules[name].names:
            if owners.setdefault(flax, name) != name or rules[name].names.count(flax) > 1:
                raise InputError(f"{owners[flax]} and {name} would both be {flax} in Flax. Change renames.")
    renaming.require_used(spellings)
    return rules


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def optional_names(model: nn.Module) -> set[str]:
    """Buffers that the other side need not have: BatchNorm's counter, and the non-persistent ones."""
    aliases = weight_aliases(model)
    unsaved = {
        aliases.get(f"{path}.{name}" if path else name, "")
        for path, module in model.named_modules()
        for name in module._non_persistent_buffers_set
    }
    return {name for name in aliases.values() if name in unsaved or name.endswith("num_batches_tracked")}


def flax_names(paths: Collection[str], rules: Mapping[str, Rule]) -> dict[str, str]:
    """The name in `rules`' terms -> the path in a Flax tree, for all but the random streams of NNX."""
    known = {name for rule in rules.values() for name in rule.names}
    in_collections = any(path.startswith("params.") and path not in known for path in paths)
    names: dict[str, str] = {}
    for path in paths:
        name = path.partition(".")[2] or path if in_collections else path
        if name not in known:
            name = name.removesuffix(".value").removesuffix(".raw_value")  # The box of an NNX variable.
        if name not in known and "rngs" in name.split(".") and name.endswith((".key", ".count")):
            continue
        if names.setdefault(name, path) != path:
            raise InputError(f"{names[name]} and {path} in the Flax tree both stand for {name}.")
    return names


def closest(layouts: Sequence[Mapping[str, Rule]], paths: Collection[str]) -> Mapping[str, Rule]:
    """The rules that name most of the paths; the first among equals."""

    def hits(rules: Mapping[str, Rule]) -> int:
        names = flax_names(paths, rules)
        return sum(rule.names[0] in names for rule in rules.values())

    return max(layouts, key=hits)


def _kept(name: str, weight: Tensor) -> Rule:
    return Rule((name,), tuple(range(weight.ndim)), tuple(weight.shape))


def _layer_rule(name: str, weight: Tensor, modules: Mapping[str, nn.Module]) -> Rule:
    path, _, leaf = name.rpartition(".")
    parent, _, child = path.rpartition(".")
    layer, prefix = modules[path], name.removesuffix(leaf)
    if child == "out_proj" and isinstance(attention := modules[parent], nn.MultiheadAttention):
        return _attention_rule(attention, name.removesuffix(f"out_proj.{leaf}"), f"out_proj.{leaf}", weight)
    if isinstance(layer, nn.MultiheadAttention):
        return _attention_rule(layer, prefix, leaf, weight)
    if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) and leaf == "weight":
        axes = (*range(2, weight.ndim), 1, 0)
        shape = tuple(weight.shape[axis] for axis in axes)
        return Rule((f"{prefix}kernel",), axes, shape, dense=isinstance(layer, nn.Linear))
    if isinstance(layer, nn.Embedding) and leaf == "weight":
        return _kept(f"{prefix}embedding", weight)
    if isinstance(layer, _NORMS) and leaf in _NORM_NAMES:
        collection = "params" if leaf == "weight" else "batch_stats"
        return replace(_kept(prefix + _NORM_NAMES[leaf], weight), collection=collection)
    return replace(_kept(name, weight), dense=isinstance(layer, nn.Linear) and leaf == "bias")


def _attention_rule(layer: nn.MultiheadAttention, prefix: str, leaf: str, weight: Tensor) -> Rule:
    heads = (layer.num_heads, layer.head_dim)
    separate = {f"{role[0]}_proj_weight": [role] for role in _PROJECTIONS}
    if roles := {"in_proj_weight": _PROJECTIONS, **separate}.get(leaf):
        return Rule(tuple(f"{prefix}{role}.kernel" for role in roles), (1, 0), (weight.shape[1], *heads))
    if leaf == "in_proj_bias":
        return Rule(tuple(f"{prefix}{role}.bias" for role in _PROJECTIONS), (0,), heads)
    if leaf == "out_proj.weight":
        return Rule((f"{prefix}out.kernel",), (1, 0), (*heads, layer.embed_dim))
    return _kept(prefix + leaf.replace("out_proj", "out"), weight)
