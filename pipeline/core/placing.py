"""Takes a module's weights into a state: on its device, equal on all processes, and sharded if asked."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from pipeline.core import filling, parallel, sharded
from pipeline.core.parallel import DataParallel


def place_weights(
    model: nn.Module,
    device: torch.device,
    seed: int,
    group: DataParallel,
    whole: Collection[str],
    donate: bool,
) -> dict[str, Tensor]:
    """The parameters and then the buffers, by name. `whole` names parameters that are never sharded."""
    named = model.named_parameters() if group.weights_sharded else ()
    split = frozenset(name for name, param in named if param.ndim and name not in whole)
    if device.type != "meta" and any(weight.is_meta for weight in (*model.parameters(), *model.buffers())):
        filling.fill(model, device, seed, group, split)
    sources, places = dict(model.named_parameters()) | dict(model.named_buffers()), filling.places(model)
    weights = {}
    for name in list(sources):
        source = sources.pop(name)
        weight = source.detach()
        if isinstance(weight, sharded.Sharded) and name not in split:  # An earlier state has sharded it.
            weight = weight.fetch()
        weight = weight.to(device, copy=not donate)
        if group.size > 1 and not isinstance(weight, sharded.Sharded):
            first = parallel.from_first([weight])[0]
            weight = sharded.split(first, group) if name in split else weight.copy_(first)
        weights[name] = weight
        if donate and name in split:  # The module lets go of each whole weight before the next one is moved.
            param = nn.Parameter(weight, source.requires_grad)
            for module, key, _ in (place for place in places if place[2] == name):
                setattr(module, key, param)
    return weights
