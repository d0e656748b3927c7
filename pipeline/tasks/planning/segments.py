"""A stretch of driving, whichever format it comes from."""

from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class Targets:
    """For the frames from 1 on: frame 0 has no predecessor, so the network has no input for it."""

    labels: np.ndarray
    """float32 [frames, points, 3]"""
    velocities: np.ndarray | None = None
    """float32 [frames, 3], in metres a second along the labels' axes."""


class Segment(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def route(self) -> str:
        """Segments of one route are never split between training and a carved validation split."""

    @property
    def length(self) -> int:
        """The number of labelled frames."""

    @property
    def files(self) -> tuple[Path, ...]:
        """Those that hold the frames."""

    def images(self) -> Generator[tuple[int, Image.Image], None, None]:
        """(number, picture) of each frame."""

    def targets(self) -> Targets | None:
        """None in prediction."""

    def annotations(self) -> bytes:
        """The numbers that the labels come from, as read. Computed ones may differ between machines."""

    def projection(self, size: tuple[int, int]) -> np.ndarray:
        """[3, 4], from road coordinates to the pixels of a frame of this size."""
