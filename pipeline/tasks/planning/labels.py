"""Future trajectories from the camera's poses."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Timing:
    frame_rate: float
    anchors: tuple[float, ...]
    """The nominal time of each point of a trajectory, in seconds."""

    @property
    def horizon(self) -> int:
        """The poses that one label spans, its own frame's included."""
        return round(self.frame_rate * self.anchors[-1])

    def offsets(self) -> np.ndarray:
        """Each point's distance in frames. As in the reference, the last is at the span's last pose."""
        return np.array(self.anchors) / self.anchors[-1] * (self.horizon - 1)


def anchor_times(seconds: float, count: int, power: float) -> tuple[float, ...]:
    return tuple((seconds * np.linspace(0, 1, count) ** power).tolist())


def rotations(quaternions: np.ndarray) -> np.ndarray:
    """[n, 4] as w, x, y, z -> [n, 3, 3]. They are not normalised first, as in the reference."""
    w, vector = quaternions[:, 0, None, None], quaternions[:, 1:]
    scale = w**2 - (vector**2).sum(1)[:, None, None]
    cross = np.cross(np.eye(3), vector[:, None])
    return scale * np.eye(3) + 2 * vector[:, :, None] * vector[:, None] + 2 * w * cross


def trajectories(
    positions: np.ndarray, axes: np.ndarray, frames: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """float32 [frames, points, 3]: where the camera will be, in each frame's own axes.

    Args:
        positions: float64 [n, 3]. Earth-centred coordinates in float32 would be half a metre apart.
        axes: [n, 3, 3], from each frame's axes to those of `positions`.
    """
    places, rows = frames[:, None] + offsets, np.arange(len(positions))
    future = np.stack([np.interp(places, rows, axis) for axis in positions.T], axis=-1)
    return ((future - positions[frames, None]) @ axes[frames]).astype(np.float32)
