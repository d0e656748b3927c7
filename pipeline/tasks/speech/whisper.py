"""Whisper as it was published, decoder and all. It stands outside the model, and never trains."""

import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from pipeline.core.batches import to_device
from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.cache import FeatureCache, stage_key
from pipeline.data.padding import pad_to, round_up
from pipeline.nn.pretrained import load_hugging_face, quiet_transformers
from pipeline.tasks.speech import parts
from pipeline.tasks.speech.encoders import WhisperFrames
from pipeline.tasks.speech.features import sound_key
from pipeline.tasks.speech.framing import FRAME_SAMPLES, RATE

_VERSION = 1  # Raise it when the way from samples to features or to text changes.
_DEPTHS = 5  # Of the encoder, evenly spaced from its input to its output.
_TAIL_SAMPLES = RATE // 10
# A decoder that falls into a loop is stopped at a pace that no speech reaches, or at Whisper's own limit.
_SPARE_TOKENS, _TOKENS_PER_SECOND, MOST_TOKENS = 10, 15, 224


class Whisper:
    """Takes one clip at a time, so that a result does not depend on its batch. Results are cached."""

    def __init__(
        self, name: str, language: str, device: torch.device | None, folder: Path, budget_gb: float
    ) -> None:
        self._name, self._language, self._device = name, language, device or torch.device("cpu")
        self._folder, self._budget_gb = folder, budget_gb
        self._config = load_hugging_face(transformers.AutoConfig, name, "model.whisper")
        self.width: int = self._config.d_model
        self.statistics_width: int = 2 * (self._config.num_mel_bins + _DEPTHS * self.width)

    @functools.cached_property
    def model(self) -> Any:
        """It is loaded at its first use, which for the baseline alone comes after training."""
        return parts.load_whole_whisper(self._name).to(self._device).eval()

    @functools.cached_property
    def cache(self) -> FeatureCache:
        stage = stage_key(self.model, version=_VERSION, settings=self._encoder.settings)
        return FeatureCache(self._folder, stage, self._budget_gb)

    def features(self, wave: Tensor) -> dict[str, Tensor]:
        """The encoder's `frames` (float16 [frames, width]) at the clip's own length, and `statistics`.

        Those are the mean and the deviation over time of the spectrogram and of several layers. The early
        ones tell most about a voice or a noise, and the late ones about words.
        """
        return self.cache.fetch(sound_key(wave), functools.partial(self._features, wave))

    def transcribe(self, wave: Tensor) -> str:
        """Greedy, from the clip filled to 30 seconds as Whisper expects it."""
        key = f"{sound_key(wave)}-text-{self._language}"
        tokens = self.cache.fetch(key, functools.partial(self._tokens, wave))["tokens"]
        text = self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text.strip()

    def lack(self) -> str:
        """Why this Whisper cannot transcribe, or "". A folder may hold the weights and nothing else."""
        try:
            _ = self._generation, self._tokenizer
        except InputError:
            return f"config.model.whisper={self._name!r} lacks its generation_config.json or its tokenizer"
        _ = self._language_options
        return ""

    @functools.cached_property
    def _encoder(self) -> WhisperFrames:
        return WhisperFrames(self.model.get_encoder())

    @functools.cached_property
    def _generation(self) -> Any:
        return load_hugging_face(transformers.GenerationConfig, self._name, "model.whisper")

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return load_hugging_face(transformers.AutoTokenizer, self._name, "model.whisper")

    @functools.cached_property
    def _language_options(self) -> dict[str, Any]:
        """A model for English alone takes none."""
        known = [token.strip("<|>") for token in getattr(self._generation, "lang_to_id", None) or ["en"]]
        if self._language and self._language not in known:
            raise InputError(
                f"config.model.language={self._language!r} is not among those of {self._name}."
                f"{did_you_mean(self._language, known)} Give a code such as en, or '' to have it detected."
            )
        return {"task": "transcribe", "language": self._language or None} if len(known) > 1 else {}

    def _features(self, wave: Tensor) -> dict[str, Tensor]:
        samples = round_up(max(len(wave) + _TAIL_SAMPLES, RATE), FRAME_SAMPLES)
        samples = min(samples, self._config.max_source_positions * FRAME_SAMPLES)
        inputs = self._encoder.prepare([pad_to(wave, [samples])], samples // FRAME_SAMPLES)
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            layers = [x[0].cpu() for x in self._encoder.layers(to_device(inputs, self._device))]
        # The silence that was added says nothing about the clip.
        own = -(-len(wave) // FRAME_SAMPLES)
        depths = torch.linspace(0, len(layers) - 1, _DEPTHS).round().int().tolist()
        heard = [inputs["mel"][0].T[: 2 * own], *(layers[depth][:own] for depth in depths)]
        moments = [moment for x in heard for moment in (x.mean(0), x.std(0, correction=0))]
        return {"frames": layers[-1].half(), "statistics": torch.cat(moments)}

    def _tokens(self, wave: Tensor) -> dict[str, Tensor]:
        mel = self._encoder.extractor(wave.numpy(), sampling_rate=RATE, return_tensors="pt").input_features
        most = min(_SPARE_TOKENS + _TOKENS_PER_SECOND * len(wave) // RATE, MOST_TOKENS)
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False), quiet_transformers():
            tokens = self.model.generate(
                mel.to(self._device),
                max_new_tokens=most,
                num_beams=1,
                do_sample=False,
                force_unique_generate_call=True,
                **self._language_options,
            )
        return {"tokens": tokens[0]}
