"""Pixels -> a pyramid of feature maps: any timm backbone with strides 8, 16 and 32, and an FPN."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers import DropPath, LayerNorm2d
from torch import Tensor, nn

from pipeline.core.errors import InputError
from pipeline.nn.pretrained import load_timm
from pipeline.tasks.grounding.anchors import Grid

_FROM_BACKBONE = 3


class Backbone(nn.Module):
    def __init__(self, config: Any, grid: Grid, *, pretrained: bool) -> None:
        """`config` is `config.model`."""
        super().__init__()
        self._name, self._grid = config.backbone, grid
        wanted = grid.strides[:_FROM_BACKBONE]
        options: dict[str, Any] = {"out_indices": tuple(range(-_FROM_BACKBONE, 0))[: len(wanted)]}
        if "swin" in config.backbone:
            options |= {"strict_img_size": False, "always_partition": True}
        self.net = load_timm(
            config.backbone, "model.backbone", pretrained=pretrained, features_only=True, **options
        )
        defaults = self.net.pretrained_cfg
        if self.net.feature_info.reduction() != wanted:
            raise self._unfit(f"its maps have the strides {self.net.feature_info.reduction()}")
        if defaults.get("fixed_input_size") and "strict_img_size" not in options:
            raise self._unfit("it takes images of one size only")
        for module in self.net.modules():
            if isinstance(module, DropPath) and not config.dropout:
                module.drop_prob = 0.0
        self.channels: list[int] = self.net.feature_info.channels()
        self._channels_last = str(getattr(self.net, "output_fmt", "")).endswith("NHWC")
        self._mean, self._std = (list(defaults[key]) for key in ("mean", "std"))
        # A transformer's stages end without a norm.
        self.norms = nn.ModuleList(
            LayerNorm2d(n) if self._channels_last else nn.Identity() for n in self.channels
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """uint8 [b, height, width, 3] -> [b, channels, height / stride, width / stride] for each level."""
        colours = zip(images.unbind(-1), self._mean, self._std, strict=True)
        pixels = torch.stack([(colour / 255 - mean) / std for colour, mean, std in colours], dim=-1)
        maps = self.net(rearrange(pixels, "b h w c -> b c h w"))  # Channels stay last in memory.
        if self._channels_last:
            maps = [rearrange(level, "b h w c -> b c h w") for level in maps]
        if [level.shape[2:] for level in maps] != self._grid.shapes(*images.shape[1:3])[: len(maps)]:
            raise self._unfit("its convolutions do not pad their input")
        return [norm(level) for norm, level in zip(self.norms, maps, strict=True)]

    def frozen_modules(self, stride: int, batchnorm: bool) -> list[str]:
        """The layers up to the map of that stride and, with `batchnorm`, all that keep batch statistics."""
        modules = list(self.net.named_modules(prefix="net"))
        ends = [info["module"] for info in self.net.feature_info.info if info["reduction"] <= stride]
        # timm's feature extractors may write "layers.0" as "layers_0".
        stages = tuple(f"net.{name}." for end in ends for name in (end, end.replace(".", "_", 1)))
        last = max((i for i, (name, _) in enumerate(modules) if f"{name}.".startswith(stages)), default=-1)
        return [
            name
            for position, (name, module) in enumerate(modules)
            if (position <= last and list(module.parameters(recurse=False)))
            or (batchnorm and isinstance(module, nn.BatchNorm2d))
        ]

    def _unfit(self, reason: str) -> InputError:
        return InputError(
            f"config.model.backbone={self._name!r} cannot feed the feature pyramid: {reason}. Use a ResNet, "
            "ConvNeXt, EfficientNet, Swin or another model whose last maps have the strides 8, 16 and 32."
        )


class FeaturePyramid(nn.Module):
    """Top-down FPN. Levels beyond the backbone's come from strided convolutions."""

    def __init__(self, channels: list[int], width: int, levels: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(nn.Conv2d(count, width, 1) for count in channels)
        self.output = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in channels)
        self.extra = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for _ in range(levels - len(channels)))
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d) and conv.bias is not None:
                nn.init.kaiming_uniform_(conv.weight, a=1)
                nn.init.zeros_(conv.bias)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        merged = [lateral(level) for lateral, level in zip(self.lateral, maps, strict=True)]
        for i in reversed(range(len(merged) - 1)):
            merged[i] = merged[i] + F.interpolate(merged[i + 1], merged[i].shape[2:])
        levels = [output(level) for output, level in zip(self.output, merged, strict=True)]
        for i, conv in enumerate(self.extra):
            levels.append(conv(levels[-1].relu() if i else levels[-1]))
        return levels
