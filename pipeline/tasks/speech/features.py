"""A batch's sound as the step needs it: cached frames from frozen encoders, inputs for those that train."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.core.batches import to_device
from pipeline.data.cache import FeatureCache, stage_key
from pipeline.data.padding import pad_to
from pipeline.tasks.speech import frozen_whisper
from pipeline.tasks.speech.batches import Batch
from pipeline.tasks.speech.beats import Beats
from pipeline.tasks.speech.framing import FRAME_SAMPLES, RATE
from pipeline.tasks.speech.model import Salmonn

_VERSION = 1  # Raise it when the way from samples to frames changes.


class FeatureStore:
    def __init__(self, folder: Path, budget_gb: float, frozen: Collection[str]) -> None:
        """`frozen` names the encoders that do not train."""
        self._folder, self._budget_gb = folder, budget_gb
        self._caches = {name: FeatureCache(folder, "", budget_gb=0) for name in frozen}
        self._runners: dict[str, frozen_whisper.FrozenWhisper] = {}

    def prepare(self, model: Salmonn) -> None:
        """Opens the caches of the weights that the encoders now have. Until then, nothing is cached."""
        for name, encoder in model.encoders.items():
            if name in self._caches:
                route = {"route": "oneDNN"} if frozen_whisper.suits(encoder) else {}  # It rounds differently.
                stage = stage_key(encoder, version=_VERSION, settings=encoder.settings, **route)
                self._caches[name] = FeatureCache(self._folder, stage, self._budget_gb)
                self._runners[name] = frozen_whisper.FrozenWhisper()

    def encode(self, model: Salmonn, batch: Batch) -> Batch:
        """Replaces `waves` by `frames` (float16 [rows, frames, width]) and `inputs`, keyed by encoder."""
        length, frames, inputs = batch["frame_mask"].shape[1], {}, {}
        for name, encoder in model.encoders.items():
            waves = batch["waves"]
            if isinstance(encoder, Beats):
                samples = batch["samples"].clamp(max=model.framing.max_samples).tolist()
                waves = list(map(encoder.heard, waves, samples))
            if name in self._caches:
                clips = self._fetch(name, encoder, waves)
                frames[name] = torch.stack([pad_to(clip[:length], [length]) for clip in clips])
            else:
                inputs[name] = encoder.prepare(waves, length)
        return {**{key: batch[key] for key in batch if key != "waves"}, "frames": frames, "inputs": inputs}

    def needed_bytes(self, model: Salmonn, samples: Iterable[int]) -> int:
        """What the cache takes for clips of these lengths."""
        total, framing = 0, model.framing
        for length in samples:
            for name in self._caches:
                encoder, own = model.encoders[name], max(min(length, framing.max_samples), RATE)
                frames = own // FRAME_SAMPLES if isinstance(encoder, Beats) else framing.frames(length)
                total += frames * encoder.width * torch.half.itemsize
        return total

    def _fetch(self, name: str, encoder: Any, waves: Sequence[Tensor]) -> list[Tensor]:
        cache, keys = self._caches[name], list(map(sound_key, waves))
        lacking = {key: wave for key, wave in zip(keys, waves, strict=True) if key not in cache}
        fresh = (
            dict(zip(lacking, self._encode(name, encoder, list(lacking.values())), strict=True))
            if lacking
            else {}
        )

        def entry(key: str, wave: Tensor) -> dict[str, Tensor]:
            # An entry that was there may turn out to be damaged.
            return {"frames": fresh[key] if key in fresh else self._encode(name, encoder, [wave])[0]}

        return [
            cache.fetch(key, partial(entry, key, wave))["frames"]
            for key, wave in zip(keys, waves, strict=True)
        ]

    def _encode(self, name: str, encoder: Any, waves: Sequence[Tensor]) -> list[Tensor]:
        """One clip at a time, so that its bits do not depend on its batch."""
        device = next(encoder.parameters()).device
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            if frozen_whisper.suits(encoder):
                runner = self._runners.get(name) or frozen_whisper.FrozenWhisper()
                return [frames.half() for frames in runner.encode(encoder, waves)]
            inputs = (encoder.prepare([wave], len(wave) // FRAME_SAMPLES) for wave in waves)
            return [encoder(to_device(one, device))[0].half() for one in inputs]


def sound_key(wave: Tensor) -> str:
    """The samples are the key, so a long file is never read whole and a changed one is never missed."""
    return hashlib.sha256(wave.numpy().data).hexdigest()[:32]
