"""A batch's sound as the step needs it: cached frames from frozen encoders, inputs for those that train."""

import hashlib
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.core.batches import to_device
from pipeline.data.cache import FeatureCache, stage_key
from pipeline.data.padding import pad_to
from pipeline.tasks.speech.batches import Batch
from pipeline.tasks.speech.framing import FRAME_SAMPLES
from pipeline.tasks.speech.model import Salmonn

_VERSION = 1  # Raise it when the way from samples to frames changes.
_NOT_SETTINGS = ("_name_or_path", "transformers_version")


class FeatureStore:
    def __init__(self, folder: Path, budget_gb: float, frozen: Collection[str]) -> None:
        """`frozen` names the encoders that do not train."""
        self._folder, self._budget_gb = folder, budget_gb
        self._caches = {name: FeatureCache(folder, "", budget_gb=0) for name in frozen}

    def prepare(self, model: Salmonn) -> None:
        """Opens the caches of the weights that the encoders now have. Until then, nothing is cached."""
        for name, encoder in model.encoders.items():
            if name in self._caches:
                settings = encoder.encoder.config.to_dict() | encoder.extractor.to_dict()
                settings = {key: repr(value) for key, value in settings.items() if key not in _NOT_SETTINGS}
                stage = stage_key(encoder, version=_VERSION, settings=settings)
                self._caches[name] = FeatureCache(self._folder, stage, self._budget_gb)

    def encode(self, model: Salmonn, batch: Batch) -> Batch:
        """Replaces `waves` by `frames` (float16 [rows, frames, width]) and `inputs`, keyed by encoder."""
        waves, length = batch["waves"], batch["frame_mask"].shape[1]
        # The samples are the key, so a long file is never read whole and a changed one is never missed.
        keys = [hashlib.sha256(wave.numpy().data).hexdigest()[:32] for wave in waves]
        frames, inputs = {}, {}
        for name, encoder in model.encoders.items():
            if name in self._caches:
                clips = (
                    self._caches[name].fetch(key, partial(_encode_alone, encoder, wave))["frames"]
                    for key, wave in zip(keys, waves, strict=True)
                )
                frames[name] = torch.stack([pad_to(clip, [length]) for clip in clips])
            else:
                inputs[name] = encoder.prepare(waves, length)
        return {**{key: batch[key] for key in batch if key != "waves"}, "frames": frames, "inputs": inputs}


def _encode_alone(encoder: Any, wave: Tensor) -> dict[str, Tensor]:
    """One clip at a time, so that its bits do not depend on its batch."""
    device = next(encoder.parameters()).device
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        inputs = encoder.prepare([wave], len(wave) // FRAME_SAMPLES)
        return {"frames": encoder(to_device(inputs, device))[0].half()}
