"""What each box looks like: a CNN over the page, pooled at the boxes."""

from typing import Any

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from pipeline.core.errors import InputError
from pipeline.core.sync_batchnorm import batch_sum
from pipeline.nn.pretrained import load_timm
from pipeline.tasks.kie.pooling import pool_boxes

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class MaskedBatchNorm(nn.Module):
    """BatchNorm over the rows of [rows, width] where a mask is True."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int, momentum: float = 0.1, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))
        self.momentum, self.eps = momentum, eps

    def forward(self, rows: Tensor, mask: Tensor) -> Tensor:
        rows, mean, var = rows.float(), self.running_mean, self.running_var
        if self.training:
            count = batch_sum(mask.sum())
            mean = batch_sum((rows * mask[:, None]).sum(0)) / count
            var = batch_sum(((rows - mean).square() * mask[:, None]).sum(0)) / count
            self.running_mean.lerp_(mean.detach(), self.momentum)
            self.running_var.lerp_(var.detach() * count / (count - 1).clamp(min=1), self.momentum)
        return (rows - mean) * (var + self.eps).rsqrt() * self.weight + self.bias


class Appearance(nn.Module):
    def __init__(self, config: Any, *, load_weights: bool) -> None:
        """`config` is `config.model`. Without `load_weights`, the weights are left random."""
        super().__init__()
        self.backbone = _create(config, load_weights and config.backbone_weights == "pretrained")
        channels = config.roi_channels
        self.neck = nn.Sequential(
            nn.Conv2d(self.backbone.feature_info.channels()[-1], channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
        )
        self.resolution, self.pooling = config.pooler_resolution, config.roi_pooling
        self.project = nn.Linear(channels * self.resolution**2, config.hidden_dim, bias=False)
        self.norm = MaskedBatchNorm(config.hidden_dim)

    def forward(self, images: Tensor, boxes: Tensor, mask: Tensor) -> Tensor:
        """uint8 [docs, 3, h, w] and boxes [docs, boxes, 4] as shares of it -> [docs, boxes, width]."""
        planes = zip((images / 255).unbind(1), _MEAN, _STD, strict=True)
        pixels = torch.stack([(plane - mean) / std for plane, mean, std in planes], dim=1)
        maps = self.neck(self.backbone(pixels)[-1]).float()
        height, width = maps.shape[-2:]
        sides = [side * size for side, size in zip(boxes.unbind(-1), (width, height) * 2, strict=True)]
        pooled = pool_boxes(maps, torch.stack(sides, dim=-1), self.resolution, self.pooling)
        return self.norm(self.project(pooled.flatten(1)), mask.flatten()).relu().unflatten(0, mask.shape)


def _create(config: Any, pretrained: bool) -> Any:
    net = load_timm(
        config.backbone, "model.backbone", pretrained=pretrained, features_only=True, out_indices=(-1,)
    )
    if config.fine_stem:
        if config.backbone_weights != "random" or not isinstance(getattr(net, "conv1", None), nn.Conv2d):
            raise InputError(
                "config.model.fine_stem replaces the first convolution of a ResNet with random weights. "
                "Set it to False for pretrained weights or another backbone."
            )
        net.conv1 = nn.Conv2d(3, net.conv1.out_channels, 3, padding=1, bias=False)
    if config.pick_resnet and config.backbone_weights == "random":
        _make_like_picks(net)
    return net


def _make_like_picks(net: Any) -> None:
    """PICK's ResNet pools without padding, strides in a block's first convolution, and zeroes no norm."""
    blocks = [block for block in net.modules() if isinstance(block, BasicBlock | Bottleneck)]
    if blocks:
        net.maxpool = nn.MaxPool2d(3, 2, ceil_mode=True)
    for block in blocks:
        nn.init.ones_((block.bn3 if isinstance(block, Bottleneck) else block.bn2).weight)
        if isinstance(block, Bottleneck):
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
