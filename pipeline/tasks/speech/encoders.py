"""Audio encoders that give 50 frames a second. A clip's frames do not depend on its batch mates.

`prepare(waves, frames)` does the host's share, and `forward` turns its result into [clips, frames, width].
Frames past a clip's own are arbitrary.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import soxr
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import WhisperFeatureExtractor

from pipeline.data.padding import pad_to
from pipeline.nn.determinism import must_be_deterministic
from pipeline.tasks.speech.framing import FRAME_SAMPLES, RATE

_NOT_SETTINGS = ("_name_or_path", "transformers_version")
_EDGE_FRAMES = 3  # What unpadded convolutions lose at a clip's ends.


def log_mel(extractor: Any, wave: Tensor) -> Tensor:
    """Whisper's input, [bins, samples / 160], without its padding to 30 seconds."""
    features = extractor(wave.numpy(), sampling_rate=RATE, padding=False, return_tensors="pt")
    return features["input_features"][0]


class _HuggingFaceFrames(nn.Module):
    encoder: Any
    extractor: Any

    @property
    def settings(self) -> dict[str, str]:
        """All but the weights that decides the frames."""
        settings = self.encoder.config.to_dict() | self.extractor.to_dict()
        return {key: repr(value) for key, value in settings.items() if key not in _NOT_SETTINGS}


class WhisperFrames(_HuggingFaceFrames):
    """Whisper's encoder on a clip's own length. Its own forward accepts 30 seconds and nothing else."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.width = encoder, encoder.config.d_model
        self.extractor = WhisperFeatureExtractor(feature_size=encoder.config.num_mel_bins)

    def prepare(self, waves: Sequence[Tensor], frames: int) -> dict[str, Any]:
        mels = [log_mel(self.extractor, wave) for wave in waves]
        return {
            "mel": torch.stack([pad_to(mel, [len(mel), 2 * frames]) for mel in mels]),
            "frames": torch.tensor([len(wave) // FRAME_SAMPLES for wave in waves]),
        }

    def forward(self, inputs: dict[str, Any]) -> Tensor:
        return deque(self.layers(inputs), maxlen=1)[0]

    def layers(self, inputs: dict[str, Any]) -> Iterator[Tensor]:
        """The input of each layer, and then the encoder's output."""
        encoder = self.encoder
        # With an even number of mel frames, the strided convolution never looks past a clip's end.
        x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(inputs["mel"])))).mT
        x = x + encoder.embed_positions.weight[: x.shape[1]]
        padding = torch.arange(x.shape[1], device=x.device) >= inputs["frames"][:, None]
        bias = torch.zeros_like(padding, dtype=x.dtype).masked_fill(padding, torch.finfo(torch.half).min / 2)
        for layer in encoder.layers:
            yield x
            x = layer(x, bias[:, None, None, :])
        yield encoder.layer_norm(x)


class AnyFrames(_HuggingFaceFrames):
    """Any Hugging Face audio encoder. It takes one clip at a time: many normalise over time, padding too."""

    def __init__(self, encoder: Any, extractor: Any) -> None:
        super().__init__()
        self.encoder, self.extractor = encoder, extractor
        self.width = getattr(encoder.config, "output_hidden_size", None) or encoder.config.hidden_size

    def prepare(self, waves: Sequence[Tensor], frames: int) -> dict[str, Any]:
        rate = self.extractor.sampling_rate
        sounds = [wave.numpy() if rate == RATE else soxr.resample(wave.numpy(), RATE, rate) for wave in waves]
        return {
            "clips": [
                dict(self.extractor(sound, sampling_rate=rate, return_tensors="pt")) for sound in sounds
            ],
            "frames": [len(wave) // FRAME_SAMPLES for wave in waves],
            "padded": frames,
        }

    def forward(self, inputs: dict[str, Any]) -> Tensor:
        rows = []
        for clip, frames in zip(inputs["clips"], inputs["frames"], strict=True):
            x = self.encoder(**clip).last_hidden_state.mT
            if abs(x.shape[-1] - frames) > _EDGE_FRAMES:  # Another frame rate.
                x = _stretched(x, frames)
            x = x[0, :, :frames].T
            rows.append(F.pad(x, (0, 0, 0, inputs["padded"] - len(x))))
        return torch.stack(rows)


def _stretched(x: Tensor, frames: int) -> Tensor:
    """[1, width, any] -> [1, width, frames], interpolated linearly."""
    if must_be_deterministic(x):  # Torch has a deterministic gradient only for two axes or more.
        return F.interpolate(x[:, :, None], (1, frames), mode="bilinear")[:, :, 0]
    return F.interpolate(x, frames, mode="linear")
