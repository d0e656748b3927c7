"""Feature maps of images: from the cache, or through the frozen backbone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline.data.cache import FeatureCache, file_key, stage_key
from pipeline.data.images import MAX_IMAGE_BYTES, read_image
from pipeline.tasks.sgg.backbone import Backbone
from pipeline.tasks.sgg.cpu_copy import for_cpu
from pipeline.tasks.sgg.scenes import Scene

_VERSION = 2  # Raise it when the way from a file to its maps changes.
_MEMORY_BYTES = 2**28  # Of maps that are also kept in memory.


@dataclass(frozen=True, eq=False)
class ImageInput:
    path: Path
    key: str
    pixels: Tensor | None
    """uint8 [height, width, 3], resized; None when the cache has the image's maps."""


class FeatureStore:
    """`request` runs in the data loader's workers, `maps` in the training process."""

    def __init__(self, folder: Path, budget_gb: float, image_size: int) -> None:
        self._folder, self._budget_gb, self._image_size = folder, budget_gb, image_size
        self._cache = FeatureCache(folder, "", budget_gb=0)
        self._keys: dict[Path, tuple[object, str]] = {}
        self._cpu_backbone: Backbone | None = None

    def prepare(self, model: Any) -> None:
        """Opens the cache of the weights that the backbone now has. Until then, nothing is cached."""
        stage = stage_key(model.backbone, version=_VERSION, **model.backbone.settings)
        self._cache = FeatureCache(self._folder, stage, self._budget_gb, _MEMORY_BYTES)
        self._cpu_backbone = None

    def request(self, path: Path) -> ImageInput:
        key = self._key(path)
        return ImageInput(path, key, None if key in self._cache else self._read_pixels(path))

    def maps(self, backbone: Backbone, images: Sequence[ImageInput]) -> list[list[Tensor]]:
        """For each image and level, float16 [height, width, channels] on the backbone's device."""
        device = next(backbone.parameters()).device
        entries = [
            self._cache.fetch(image.key, partial(self._compute, backbone, device, image)) for image in images
        ]
        return [[entry[str(level)].to(device) for level in range(len(entry))] for entry in entries]

    def needed_bytes(self, model: Any, scenes: Iterable[Scene]) -> int:
        """What the cache takes for these scenes' images."""
        sizes = {scene.image: (scene.width, scene.height) for scene in scenes}
        return sum(model.backbone.map_bytes(self._resized(size)) for size in sizes.values())

    def _compute(self, backbone: Backbone, device: torch.device, image: ImageInput) -> dict[str, Tensor]:
        """One image at a time, so that its bits do not depend on its batch."""
        pixels = self._read_pixels(image.path) if image.pixels is None else image.pixels
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            if device.type == "cpu":
                backbone = self._cpu_backbone = self._cpu_backbone or for_cpu(backbone, pixels)
            return {str(level): values for level, values in enumerate(backbone(pixels.to(device)))}

    def _key(self, path: Path) -> str:
        """The digest of the file's content, which is read again only if the file has been touched."""
        try:
            status = path.stat()
        except OSError:
            return file_key(path, MAX_IMAGE_BYTES)  # It explains the error.
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        known = self._keys.get(path)
        if known is None or known[0] != stamp:
            known = self._keys[path] = stamp, file_key(path, MAX_IMAGE_BYTES)
        return known[1]

    def _read_pixels(self, path: Path) -> Tensor:
        image = read_image(path, keep_grey=True)
        resized = image.resize(self._resized(image.size), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(resized.convert("RGB")))

    def _resized(self, size: tuple[int, int]) -> tuple[int, int]:
        width, height = (max(1, round(side * self._image_size / max(size))) for side in size)
        return width, height
