"""A frozen Hugging Face object detector, run once on each image."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.core.parallel import DataParallel
from pipeline.core.task import Request
from pipeline.data.cache import FeatureCache, cache_folder, file_key, stage_key
from pipeline.data.images import read_image
from pipeline.nn.pretrained import load_hugging_face
from pipeline.tasks.sgg.detections import Found

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 30


class Detector:
    def __init__(self, config: Any, request: Request) -> None:
        name, size = config.model.detector, config.model.detector_size
        self._processor, model = _load(name)
        self._device = request.device or torch.device("cpu")
        self._group = request.plan.group if request.plan else DataParallel()
        self._model = model.eval().to(self._device)
        self._resize = {"size": {"max_height": size, "max_width": size}} if size else {}
        stage = stage_key(self._model, detector=name, size=size, processor=self._processor.to_json_string())
        self._cache = FeatureCache(cache_folder(config.data.cache_dir), stage, config.data.cache_gb)

    def detect_all(self, images: Sequence[Path]) -> list[list[Found]]:
        # The processes of one run start at different images and find each other's results in the cache.
        start = len(images) * self._group.rank // self._group.size
        found = {}
        reported = time.monotonic()
        for image in [*images[start:], *images[:start]]:
            found[image] = self.detect(image)
            if time.monotonic() - reported > _REPORT_SECONDS:
                logger.info("Detected objects in %d of %d images.", len(found), len(images))
                reported = time.monotonic()
        return [found[image] for image in images]

    def detect(self, image: Path) -> list[Found]:
        result = self._cache.fetch(file_key(image), partial(self._run, image))
        names = [self._model.config.id2label.get(label, f"id {label}") for label in result["labels"].tolist()]
        return list(zip(result["boxes"].tolist(), names, result["scores"].tolist(), strict=True))

    @torch.no_grad()
    def _run(self, path: Path) -> dict[str, Tensor]:
        image = read_image(path)
        inputs = self._processor(images=image, return_tensors="pt", **self._resize).to(self._device)
        [result] = self._processor.post_process_object_detection(
            self._model(**inputs), threshold=0.0, target_sizes=[(image.height, image.width)]
        )
        return {key: result[key] for key in ("boxes", "labels", "scores")}


def _load(name: str) -> tuple[Any, Any]:
    try:
        from transformers import AutoImageProcessor, AutoModelForObjectDetection
    except ImportError:
        raise InputError(
            "config.model.detector needs transformers: pip install 'purestep[detector]'"
        ) from None
    return (
        load_hugging_face(AutoImageProcessor, name, "model.detector"),
        load_hugging_face(AutoModelForObjectDetection, name, "model.detector"),
    )
