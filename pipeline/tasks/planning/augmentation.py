"""Random changes to a training clip. One draw serves the whole clip, so that its motion stays true."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

_LUMA = (0.299, 0.587, 0.114)
_MID_GREY = 127.5


def mirror_frames(frames: Tensor, axis: float) -> Tensor:
    """[..., height, width, 3], reflected to the nearest pixel. What comes from outside the frame is black.

    Args:
        axis: Where straight ahead lies, as a share of the width.
    """
    shift = round((2 * axis - 1) * frames.shape[-2])
    return F.pad(frames.flip(-2), (0, 0, shift, -shift))


def mirror_paths(paths: Tensor) -> Tensor:
    """[..., 3] as forward, right and down, with right and left exchanged."""
    return paths * paths.new_tensor([1, -1, 1])


@dataclass(frozen=True)
class Cutout:
    """A grey rectangle. Its centre and size are shares of the frame's height and width."""

    size: float
    row: float
    column: float
    grey: float

    def cover(self, frames: Tensor) -> Tensor:
        rows, columns = (
            slice(*(max(0, round((centre + side * self.size / 2) * length)) for side in (-1, 1)))
            for centre, length in zip((self.row, self.column), frames.shape[1:3], strict=True)
        )
        frames = frames.clone()
        frames[:, rows, columns] = round(255 * self.grey)
        return frames


@dataclass(frozen=True)
class Augmentation:
    """One clip's draw. What is None is not applied."""

    mirror_axis: float | None = None
    colours: list[list[float]] | None = None
    cutout: Cutout | None = None

    def __call__(self, frames: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """`frames` is uint8 [frames, height, width, 3], and `labels` [steps, points, 3]."""
        if self.cutout:
            frames = self.cutout.cover(frames)
        if self.colours:
            colours = torch.tensor(self.colours, dtype=torch.float32)
            frames = F.linear(frames.float(), colours[:, :3], colours[:, 3]).round_().clamp_(0, 255).byte()
        if self.mirror_axis is not None:
            frames, labels = mirror_frames(frames, self.mirror_axis), mirror_paths(labels)
        return frames, labels


def draw_augmentation(mirror_axis: float | None, color_jitter: float, cutout: float) -> Augmentation:
    """With a `mirror_axis`, half of the draws are mirrored. The others are the keys of `config.data`."""
    return Augmentation(
        mirror_axis if mirror_axis is not None and torch.rand(()) < 0.5 else None,
        draw_colours(color_jitter) if color_jitter else None,
        Cutout(cutout, *torch.rand(3).tolist()) if cutout else None,
    )


def draw_colours(strength: float) -> list[list[float]]:
    """A random affine map of RGB values, [3, 4].

    It scales saturation, contrast and brightness by 1 +- `strength`, and each channel by a quarter of that.
    Contrast is about mid-grey: each frame's own mean would add a flicker.
    """
    draws = strength * (2 * torch.rand(6) - 1)
    saturation, contrast, brightness = 1 + draws[:3]
    mixing = contrast * (saturation * torch.eye(3) + (1 - saturation) * torch.tensor(_LUMA))
    offset = ((1 - contrast) * _MID_GREY).expand(3, 1)
    return (brightness * (1 + draws[3:, None] / 4) * torch.cat([mixing, offset], dim=1)).tolist()
