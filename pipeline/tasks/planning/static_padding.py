"""TensorFlow's "same" padding, fixed for one size of picture as efficientnet_pytorch fixes it."""

from typing import Any

from timm.layers import Conv2dSame, get_same_padding
from torch import Tensor, nn
from torch.nn import functional as F


class _PaddedConv(nn.Conv2d):
    sides: tuple[int, ...]

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.pad(x, self.sides))


def use_static_padding(backbone: Any) -> None:
    """Makes each strided convolution pad as it does for the size that the backbone was pretrained at.

    Only timm's `tf_` models pad according to their input. Others are left as they are.
    """
    size = backbone.pretrained_cfg["input_size"][-1]
    for conv in backbone.modules():
        if isinstance(conv, Conv2dSame):
            total = get_same_padding(size, conv.kernel_size[0], conv.stride[0], conv.dilation[0])
            conv.__class__, conv.sides = _PaddedConv, (total // 2, total - total // 2) * 2
            size = -(-size // conv.stride[0])
