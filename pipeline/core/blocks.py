"""Divides a model's weights into the blocks that are gathered together."""

from collections.abc import Mapping

from torch import Tensor, nn

Blocks = tuple[tuple[str, ...], ...]

_LISTS = (nn.ModuleList, nn.Sequential)
_SMALL_BYTES = 8 * 2**20


def divide(model: nn.Module, weights: Mapping[str, Tensor]) -> Blocks:
    """The names of `weights`, in blocks.

    A block is one layer of a list of layers, or a module that holds no such list. A module with over a
    quarter of all the bytes is divided further, and small neighbours are joined.
    """
    name_of = {id(weight): name for name, weight in model.named_parameters() if name in weights}
    left = {name: weight.numel() * weight.itemsize for name, weight in weights.items()}
    total = sum(left.values())
    blocks: list[list[str]] = []
    last_bytes = 0

    def unplaced(module: nn.Module, recurse: bool) -> list[str]:
        return [name for p in module.parameters(recurse) if (name := name_of.get(id(p), "")) in left]

    def place(names: list[str]) -> None:
        nonlocal last_bytes
        size = sum(left.pop(name) for name in names)
        if blocks and last_bytes + size <= min(_SMALL_BYTES, total // 8):
            blocks[-1] += names
            last_bytes += size
        elif names:
            blocks.append(names)
            last_bytes = size

    def visit(module: nn.Module, is_layer: bool) -> None:
        names = unplaced(module, recurse=True)
        has_layers = not is_layer and any(isinstance(part, _LISTS) for part in module.modules())
        divided = has_layers or sum(left[name] for name in names) > total // 4
        place(unplaced(module, recurse=False) if divided else names)
        for child in module.children() if divided else ():
            visit(child, is_layer=isinstance(module, _LISTS))

    visit(model, is_layer=False)
    return tuple(map(tuple, blocks))
