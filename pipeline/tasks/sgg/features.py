"""Feature maps of images: from the cache, or through the frozen backbone."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from pipeline.data.cache import FeatureCache, file_key, stage_key
from pipeline.data.images import MAX_IMAGE_BYTES, read_image
from pipeline.tasks.sgg.backbone import Backbone
from pipeline.tasks.sgg.scenes import Scene

_VERSION = 1  # Raise it when the way from a file to its maps changes.


@dataclass(frozen=True, eq=False)
class ImageInput:
    path: Path
    key: str
    pixels: Tensor | None
    """uint8 [3, height, width], resized; None when the cache has the image's maps."""


class FeatureStore:
    """`request` runs in the data loader's workers, `maps` in the training process."""

    def __init__(self, folder: Path, budget_gb: float, image_size: int) -> None:
        self._folder, self._budget_gb, self._image_size = folder, budget_gb, image_size
        self._cache = FeatureCache(folder, "", budget_gb=0)

    def prepare(self, model: Any) -> None:
        """Opens the cache of the weights that the backbone now has. Until then, nothing is cached."""
        stage = stage_key(model.backbone, version=_VERSION, **model.backbone.settings)
        self._cache = FeatureCache(self._folder, stage, self._budget_gb)

    def request(self, path: Path) -> ImageInput:
        key = file_key(path, MAX_IMAGE_BYTES)
        return ImageInput(path, key, None if key in self._cache else self._read_pixels(path))

    def maps(self, backbone: Backbone, image: ImageInput) -> list[Tensor]:
        """float16 [channels, height, width] for each level, on the backbone's device."""

        def compute() -> dict[str, Tensor]:
            # One image at a time, so that its bits do not depend on its batch.
            pixels = self._read_pixels(image.path) if image.pixels is None else image.pixels
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                return {str(level): values for level, values in enumerate(backbone(pixels.to(device)))}

        device = next(backbone.parameters()).device
        stored = self._cache.fetch(image.key, compute)
        return [stored[str(level)].to(device) for level in range(len(stored))]

    def needed_bytes(self, model: Any, scenes: Iterable[Scene]) -> int:
        """What the cache takes for these scenes' images."""
        sizes = {scene.image: (scene.width, scene.height) for scene in scenes}
        return sum(model.backbone.map_bytes(self._resized(size)) for size in sizes.values())

    def _read_pixels(self, path: Path) -> Tensor:
        image = read_image(path)
        return pil_to_tensor(image.resize(self._resized(image.size), Image.Resampling.BILINEAR))

    def _resized(self, size: tuple[int, int]) -> tuple[int, int]:
        width, height = (max(1, round(side * self._image_size / max(size))) for side in size)
        return width, height
