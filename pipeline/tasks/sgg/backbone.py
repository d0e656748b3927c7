"""The frozen image backbone: any timm model that can return feature maps."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.core.errors import InputError, listed
from pipeline.core.saved_files import refuse_legacy_format
from pipeline.data.files import existing_path
from pipeline.data.padding import pad_to, round_up
from pipeline.nn.pretrained import load_timm, timm_name


class Backbone(nn.Module):
    """Gives the last `model.levels` feature maps, narrowed to `model.map_channels` and normalised.

    Narrowing is a fixed random projection, the same in every run. It keeps the cache and the pooled pairs
    small, as a detector's neck would, with nothing to train before the cache.
    """

    def __init__(self, config: Any, *, load_weights: bool) -> None:
        """`config` is `config.model`. Without `load_weights`, the weights are left random."""
        super().__init__()
        weights = config.backbone_weights
        self.net, self.fixed_size = _create(config, pretrained=load_weights and weights == "pretrained")
        if load_weights and weights not in ("pretrained", "random"):
            _load_file(self.net, existing_path(weights, "config.model.backbone_weights"))
        if config.levels > len(self.net.feature_info.channels()):
            raise InputError(
                f"config.model.levels={config.levels}, but {config.backbone} gives only "
                f"{len(self.net.feature_info.channels())} feature maps."
            )
        self.strides: list[int] = self.net.feature_info.reduction()[-config.levels :]
        widths = self.net.feature_info.channels()[-config.levels :]
        self.channels: list[int] = [min(width, config.map_channels or width) for width in widths]
        self.narrow = nn.ModuleList(map(_projection, widths, self.channels))
        self.mean, self.std = (list(self.net.pretrained_cfg[key]) for key in ("mean", "std"))
        self.settings = {key: config[key] for key in ("backbone", "levels", "map_channels", "image_size")}
        self.requires_grad_(False).eval()

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """uint8 [height, width, 3] -> float16 [height / stride, width / stride, channels] for each level."""
        mean, std = (
            torch.tensor(values, device=pixels.device)[:, None, None] for values in (self.mean, self.std)
        )
        image = (pixels.permute(2, 0, 1).contiguous() / 255 - mean) / std
        image = pad_to(image, (3, *self._padded(pixels.shape[:2])))
        channels_last = str(getattr(self.net, "output_fmt", "")).endswith("NHWC")
        maps = []
        for level, narrow in zip(self.net(image[None])[-len(self.strides) :], self.narrow, strict=True):
            cells = narrow(level[0] if channels_last else level[0].permute(1, 2, 0))
            maps.append(F.layer_norm(cells, cells.shape[-1:]).half())
        return maps

    def map_bytes(self, size: Sequence[int]) -> int:
        """The size of the maps of an image with these sides."""
        pixels = math.prod(self._padded(size))
        values = (
            pixels // stride**2 * count for stride, count in zip(self.strides, self.channels, strict=True)
        )
        return torch.half.itemsize * sum(values)

    def _padded(self, size: Sequence[int]) -> list[int]:
        return [self.fixed_size or round_up(side, self.strides[-1]) for side in size]


def _projection(width: int, narrowed: int) -> nn.Module:
    if narrowed == width:
        return nn.Identity()
    layer = nn.Linear(width, narrowed, bias=False)
    # Signs rather than normal draws, whose bits may differ between processors.
    signs = torch.randint(2, (narrowed, width), generator=torch.Generator().manual_seed(width)) * 2 - 1
    layer.weight.data = signs / width**0.5
    return layer


def _create(config: Any, pretrained: bool) -> tuple[Any, int]:
    """The network, and the side of the square input that it insists on, or 0."""
    import timm

    name = timm_name(config.backbone, "model.backbone")
    defaults = None if ":" in name else timm.get_pretrained_cfg(name)
    fixed_size = config.image_size if defaults and defaults.fixed_input_size else 0
    options = {"img_size": fixed_size} if fixed_size else {}
    return load_timm(name, "model.backbone", pretrained=pretrained, features_only=True, **options), fixed_size


def _load_file(net: nn.Module, path: Path) -> None:
    """Loads every weight of `net`. The file may hold more, such as the classifier."""
    where = f"config.model.backbone_weights: {path}"
    stored: Any
    try:
        if path.suffix.lower() == ".safetensors":
            stored = safetensors.torch.load_file(path)
        else:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        stored = stored.get("state_dict", stored.get("model", stored))
        by_name = {_plain(name): tensor for name, tensor in stored.items() if isinstance(tensor, Tensor)}
    except Exception as error:  # Both loaders raise many kinds.
        refuse_legacy_format(path, error)
        raise InputError(f"{where} is not a safetensors file or a state dict of plain tensors.") from None
    own = {
        name: tensor for name, tensor in net.state_dict().items() if not name.endswith("num_batches_tracked")
    }
    unfit = [
        name for name in own if _plain(name) not in by_name or by_name[_plain(name)].shape != own[name].shape
    ]
    if unfit:
        raise InputError(
            f"{where} lacks {listed(unfit, 4)}, or has other shapes. Is config.model.backbone its "
            "architecture?"
        )
    net.load_state_dict({name: by_name[_plain(name)] for name in own}, strict=False)


def _plain(name: str) -> str:
    """A weight's name without wrappers. timm's feature extractors write "stages.0" as "stages_0"."""
    for prefix in ("module.", "_orig_mod.", "model."):
        name = name.removeprefix(prefix)
    return name.replace("_", ".")
