"""The data sets: random clips for training, and whole segments for scoring and prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.utils.data import Dataset

from pipeline.tasks.planning.augmentation import Augmentation, draw_augmentation
from pipeline.tasks.planning.frames import Decoder, Frames
from pipeline.tasks.planning.segments import Segment, Targets


@dataclass(frozen=True)
class Window:
    start: int
    stop: int
    restarts: bool
    """Whether the recurrent state is zero at `start`."""


@dataclass(frozen=True)
class Clip:
    """Input i is `frames` i and i + 1. It has row i of `targets`, and is frame `numbers[i]` of its file."""

    segment: Segment
    frames: Frames
    numbers: Sequence[int]
    targets: Targets | None
    windows: Sequence[Window] = ()
    """In training, the inputs of each step."""
    augmentation: Augmentation = field(default_factory=Augmentation)
    """In training, applied to each window as it is cut."""
    mirror_axis: float | None = None
    """Outside training, if given, the plan is averaged with that of the frames mirrored about it."""


def plan_windows(length: int, clip_frames: int, window_frames: int) -> list[Window]:
    """Windows that add up to `clip_frames`, from a random place among `length` inputs.

    A shorter segment gives as many whole windows as it holds, and then starts anew. So no row is ever
    padded, and no padding can reach BatchNorm. `length` is at least one window.
    """
    windows: list[Window] = []
    while missing := clip_frames - sum(window.stop - window.start for window in windows):
        run = missing if missing <= length else length // window_frames * window_frames
        first = int(torch.randint(length - run + 1, ()))
        starts = range(first, first + run, window_frames)
        windows += [
            Window(start, min(start + window_frames, first + run), start == first) for start in starts
        ]
    return windows


class ClipDataset(Dataset[Clip]):
    def __init__(
        self,
        segments: Sequence[Segment],
        decoder: Decoder,
        clip_frames: int,
        window_frames: int,
        *,
        mirror: bool = False,
        color_jitter: float = 0.0,
        cutout: float = 0.0,
    ) -> None:
        self._segments, self._decoder, self._sizes = segments, decoder, (clip_frames, window_frames)
        self._mirror, self._strengths = mirror, (color_jitter, cutout)

    def __len__(self) -> int:
        return len(self._segments)

    def __getitem__(self, index: int) -> Clip:
        segment = self._segments[index]
        targets, windows = segment.targets(), plan_windows(segment.length, *self._sizes)
        assert targets is not None
        start, stop = min(window.start for window in windows), max(window.stop for window in windows)
        return Clip(
            segment,
            self._decoder.part(segment, start, stop + 1),
            range(start + 1, stop + 1),
            Targets(targets.labels[start:stop]),
            [Window(window.start - start, window.stop - start, window.restarts) for window in windows],
            draw_augmentation(self._decoder.mirror_axis(segment) if self._mirror else None, *self._strengths),
        )


class SegmentDataset(Dataset[Clip]):
    def __init__(self, segments: Sequence[Segment], decoder: Decoder, *, mirror: bool = False) -> None:
        self._segments, self._decoder, self._mirror = segments, decoder, mirror

    def __len__(self) -> int:
        return len(self._segments)

    def __getitem__(self, index: int) -> Clip:
        segment = self._segments[index]
        targets, axis = segment.targets(), self._decoder.mirror_axis(segment) if self._mirror else None
        if targets is None:
            frames, numbers = self._decoder.whole(segment)
            return Clip(segment, frames, numbers[1:], None, mirror_axis=axis)
        stop = segment.length + 1
        return Clip(segment, self._decoder.part(segment, 0, stop), range(1, stop), targets, mirror_axis=axis)
