"""Pixels -> a pyramid of feature maps: any timm backbone with strides 8, 16 and 32, and an FPN."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers import DropPath, LayerNorm2d
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn

from pipeline.core.errors import InputError
from pipeline.nn.pretrained import load_timm
from pipeline.tasks.grounding.anchors import Grid

_FROM_BACKBONE = 3
_DROPPED_SIDE = 3


class _PaddingFirst(SwinTransformerBlock):
    """Pads a map to whole windows before shifting it, as GLIP does. timm shifts first."""

    def _attn(self, x: Tensor) -> Tensor:
        _, height, width, _ = x.shape
        below, right = -height % self.window_size[0], -width % self.window_size[1]
        return super()._attn(F.pad(x, (0, 0, 0, right, 0, below)))[:, :height, :width]


class Backbone(nn.Module):
    def __init__(self, config: Any, grid: Grid, *, pretrained: bool) -> None:
        """`config` is `config.model`."""
        super().__init__()
        self._name, self._grid, self._as_glip = config.backbone, grid, config.glip_arithmetic
        wanted = grid.strides[:_FROM_BACKBONE]
        options: dict[str, Any] = {"out_indices": tuple(range(-_FROM_BACKBONE, 0))[: len(wanted)]}
        if "swin" in config.backbone:
            options |= {"strict_img_size": False, "always_partition": True}
        if config.drop_path:
            options["drop_path_rate"] = config.drop_path
        options |= dict(config.backbone_options)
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
            if isinstance(module, SwinTransformerBlock) and self._as_glip:
                module.__class__ = _PaddingFirst
        self.channels: list[int] = self.net.feature_info.channels()
        self._channels_last = str(getattr(self.net, "output_fmt", "")).endswith("NHWC")
        self._mean, self._std = (list(defaults[key]) for key in ("mean", "std"))
        # A transformer's stages end without a norm.
        eps = 1e-5 if self._as_glip else 1e-6
        self.norms = nn.ModuleList(
            LayerNorm2d(n, eps=eps) if self._channels_last else nn.Identity() for n in self.channels
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """uint8 [b, height, width, 3] -> [b, channels, height / stride, width / stride] for each level.

        Where a fourth channel is 0, the pixel is padding, and the network gets exactly zero for it.
        """
        colours = zip(images.unbind(-1)[:3], self._mean, self._std, strict=True)
        planes = [(colour / 255 - mean) / std for colour, mean, std in colours]
        pixels = torch.stack(planes[::-1] if self._as_glip else planes, dim=-1)  # GLIP takes BGR.
        if images.shape[-1] == 4:
            pixels = pixels * (images[..., 3:] > 0)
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

    def __init__(self, channels: list[int], width: int, levels: int, drop_block: float = 0.0) -> None:
        super().__init__()
        self.drop_block = drop_block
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
        if self.training and self.drop_block:
            merged[:-1] = [_drop_blocks(level, self.drop_block) for level in merged[:-1]]
        levels = [output(level) for output, level in zip(self.output, merged, strict=True)]
        for i, conv in enumerate(self.extra):
            levels.append(conv(levels[-1].relu() if i else levels[-1]))
        return levels


def _drop_blocks(maps: Tensor, rate: float) -> Tensor:
    """DropBlock: zeroes squares of cells in all channels, and scales the rest up to keep the mean."""
    centres = torch.rand(len(maps), 1, *maps.shape[2:], device=maps.device) < rate / _DROPPED_SIDE**2
    kept = 1 - F.max_pool2d(centres.float(), _DROPPED_SIDE, 1, _DROPPED_SIDE // 2)
    # Each image has its own factor, so that none depends on the rest of its batch.
    factors = kept[0].numel() / kept.sum((1, 2, 3), keepdim=True).clamp(min=1)
    return maps * (kept * factors).to(maps.dtype)
