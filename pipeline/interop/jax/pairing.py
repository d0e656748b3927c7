"""Pairs a model's tensors, weights or moments, with the leaves of a JAX tree."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pipeline.core import state_tree
from pipeline.interop.jax import arrays, leaves
from pipeline.interop.layout import Rule


@dataclass(frozen=True)
class Pairing:
    rules: dict[str, Rule]
    tensors: Mapping[str, Tensor]
    paths: Mapping[str, str]
    """The name in a rule -> the leaf's path in the tree."""

    def outgoing(self) -> dict[str, Tensor]:
        """Views of the tensors, by path in the tree."""
        pieces = (rule.split(self.tensors[name]) for name, rule in self.rules.items())
        return {self.paths[name]: piece for split in pieces for name, piece in split.items()}

    def incoming(self, tree_leaves: Mapping[str, Any]) -> dict[str, Tensor]:
        """The tree's values, by the tensors' names."""
        found = {name: arrays.to_tensor(tree_leaves[path], path) for name, path in self.paths.items()}
        return {
            name: rule.join(found, self.tensors[name].shape).to(self.tensors[name].dtype)
            for name, rule in self.rules.items()
        }


def pair(
    rules: Mapping[str, Rule],
    tensors: Mapping[str, Tensor],
    tree_leaves: Mapping[str, Any],
    paths: Mapping[str, str],
    source: str,
    optional: Collection[str] = (),
) -> Pairing:
    """Refuses any name, shape or dtype that differs. Tensors in `optional` need not be in the tree."""
    found = {name: leaves.outline(tree_leaves[path], path) for name, path in paths.items()}
    fitted = {
        name: rules[name].fitted(found)
        for name in tensors
        if name not in optional or rules[name].names[0] in found
    }
    expected: dict[str, Tensor] = {}
    for name, rule in fitted.items():
        expected |= dict.fromkeys(rule.names, tensors[name].new_empty(rule.shape, device="meta"))
    found |= {name: arrays.widened(found[name], expected[name].dtype) for name in found.keys() & expected}
    state_tree.require_same_layout(found, expected, source)
    return Pairing(fitted, tensors, paths)
