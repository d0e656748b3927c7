"""A frozen Hugging Face object detector, run once on each image."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.core.parallel import DataParallel
from pipeline.core.task import Request
from pipeline.data.cache import FeatureCache, cache_folder, file_key, stage_key
from pipeline.data.images import read_image
from pipeline.data.records import name_key
from pipeline.nn.pretrained import load_hugging_face
from pipeline.tasks.sgg.detections import Found

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 30
_KEY = "model.detector"
_OPEN_VOCABULARY = ("owlvit", "owlv2")
_PROMPT = "a photo of a {}"
_NMS_IOU = 0.5


class Detector:
    def __init__(self, config: Any, request: Request, wanted: Sequence[str]) -> None:
        """`wanted` are the class names that an open-vocabulary detector is asked for."""
        name, size = config.model.detector, config.model.detector_size
        self._group = request.plan.group if request.plan else DataParallel()
        self._network = _load(name, size, wanted, request.device or torch.device("cpu"))
        settings = {"processor": self._network.processor.to_json_string(), **self._network.settings}
        stage = stage_key(self._network.model, detector=name, **settings)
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
        result = self._cache.fetch(file_key(image), lambda: self._network(read_image(image)))
        names = [self._network.names.get(label, f"id {label}") for label in result["labels"].tolist()]
        return list(zip(result["boxes"].tolist(), names, result["scores"].tolist(), strict=True))


class _FixedClasses:
    """A detector of the classes that it was trained on, such as DETR."""

    def __init__(self, name: str, size: int, device: torch.device) -> None:
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        self.processor = load_hugging_face(AutoImageProcessor, name, _KEY)
        self.model = load_hugging_face(AutoModelForObjectDetection, name, _KEY).eval().to(device)
        self.names: Mapping[int, str] = self.model.config.id2label
        self.settings: dict[str, Any] = {"size": size}
        self._resize = {"size": {"max_height": size, "max_width": size}} if size else {}

    @torch.no_grad()
    def __call__(self, image: Image) -> dict[str, Tensor]:
        inputs = self.processor(images=image, return_tensors="pt", **self._resize).to(self.model.device)
        return _in_pixels(self.processor, self.model(**inputs), image)


class _OpenVocabulary:
    """OWL-ViT or OWLv2, which scores each patch against each name. It has one input size."""

    def __init__(self, name: str, wanted: Sequence[str], device: torch.device) -> None:
        from transformers import AutoImageProcessor, AutoModelForZeroShotObjectDetection, AutoTokenizer

        self.processor = load_hugging_face(AutoImageProcessor, name, _KEY)
        self.model = load_hugging_face(AutoModelForZeroShotObjectDetection, name, _KEY).eval().to(device)
        self.names: Mapping[int, str] = dict(enumerate(wanted))
        prompts = [_PROMPT.format(name_key(one)) for one in wanted]
        tokens = load_hugging_face(AutoTokenizer, name, _KEY)(prompts, padding=True, return_tensors="pt")
        most = self.model.config.text_config.max_position_embeddings
        if tokens.input_ids.shape[1] > most:
            longest = int(tokens.attention_mask.sum(1).argmax())
            raise InputError(
                f"config.{_KEY}={name!r} reads {most} tokens, and {prompts[longest]!r} has more. Give the "
                f'class a shorter name to be found by: --config.data.class_map="NAME:{wanted[longest]}"'
            )
        self.settings: dict[str, Any] = {"prompts": tokens.input_ids.tolist(), "nms_iou": _NMS_IOU}
        # The model's own forward pass would embed all the names again for each image.
        with torch.no_grad():
            embedded = self.model.base_model.get_text_features(
                tokens.input_ids.to(device), tokens.attention_mask.to(device)
            )
        self._queries = embedded.pooler_output[None]

    @torch.no_grad()
    def __call__(self, image: Image) -> dict[str, Tensor]:
        from torchvision.ops import batched_nms  # The import takes seconds, which most runs are spared.

        pixels = self.processor(images=image, return_tensors="pt").pixel_values.to(self.model.device)
        grid = self.model.image_embedder(pixels)[0]
        patches = grid.flatten(1, 2)
        outputs = SimpleNamespace(
            logits=self.model.class_predictor(patches, self._queries)[0],
            pred_boxes=self.model.box_predictor(patches, grid),
        )
        found = _in_pixels(self.processor, outputs, image)
        # Neighbouring patches often find the same object.
        kept = batched_nms(found["boxes"], found["scores"], found["labels"], _NMS_IOU)
        return {key: values[kept] for key, values in found.items()}


def _in_pixels(processor: Any, outputs: Any, image: Image) -> dict[str, Tensor]:
    [result] = processor.post_process_object_detection(
        outputs, threshold=0.0, target_sizes=[(image.height, image.width)]
    )
    return {key: result[key] for key in ("boxes", "labels", "scores")}


def _load(
    name: str, size: int, wanted: Sequence[str], device: torch.device
) -> _FixedClasses | _OpenVocabulary:
    from transformers import AutoConfig

    if load_hugging_face(AutoConfig, name, _KEY).model_type in _OPEN_VOCABULARY:
        return _OpenVocabulary(name, wanted, device)
    return _FixedClasses(name, size, device)
