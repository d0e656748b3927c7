"""How a clip's samples become encoder frames, windows and audio tokens."""

from dataclasses import dataclass
from typing import Any

RATE = 16_000
FRAME_SAMPLES = 320
FRAMES_PER_SECOND = RATE // FRAME_SAMPLES
MAX_FRAMES = 1500  # Whisper's position table: 30 seconds.


@dataclass(frozen=True)
class Framing:
    window: int
    """In frames, like `stride`."""
    stride: int
    queries: int
    """Audio tokens for each window."""
    min_samples: int
    max_samples: int

    @classmethod
    def of(cls, config: Any) -> "Framing":
        model, data = config.model, config.data
        return cls(
            round(model.window_seconds * FRAMES_PER_SECOND),
            round(model.stride_seconds * FRAMES_PER_SECOND),
            model.queries,
            round(data.min_seconds * RATE),
            round(data.max_seconds * RATE),
        )

    def frames(self, samples: int) -> int:
        """The length that a clip is encoded at: silence fills its last window, so that no sound is lost."""
        heard = -(-max(min(samples, self.max_samples), self.min_samples) // FRAME_SAMPLES)
        strides = -(-max(heard - self.window, 0) // self.stride)
        return min(self.window + strides * self.stride, MAX_FRAMES)

    def tokens(self, frames: int) -> int:
        return ((frames - self.window) // self.stride + 1) * self.queries
