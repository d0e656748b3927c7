"""From clips to the tensors of one step of truncated back-propagation."""

import math
from typing import Any

import torch
from torch import Tensor

from pipeline.core.task import Recurrence
from pipeline.tasks.planning.examples import Clip
from pipeline.tasks.planning.model import Planner

Clips = dict[str, list[Clip]]


def collate(clips: list[Clip]) -> Clips:
    """Nothing is stacked yet: six clips of 800 frames are 470 MB, and a step needs a twentieth of them."""
    return {"clips": clips}


def cut_window(batch: Clips, index: int) -> dict[str, Tensor]:
    """frames: uint8 [rows, steps + 1, height, width, 3]; labels [rows, steps, points, 3]; starts [rows]."""
    frames, labels, starts = [], [], []
    for clip in batch["clips"]:
        assert clip.targets is not None
        window = clip.windows[index]
        pixels, paths = clip.augmentation(
            clip.frames.read(window.start, window.stop + 1),
            torch.from_numpy(clip.targets.labels[window.start : window.stop]),
        )
        frames.append(pixels)
        labels.append(paths)
        starts.append(window.restarts)
    return {"frames": torch.stack(frames), "labels": torch.stack(labels), "starts": torch.tensor(starts)}


def recurrence(model: Planner, data: Any) -> Recurrence:
    """`data` is `config.data`."""
    shape = model.state_shape
    return Recurrence(
        init_fn=lambda rows: {"hidden": torch.zeros(rows, *shape)},
        starts_fn=lambda window: window["starts"],
        windows=math.ceil(data.clip_frames / data.window_frames),
        window_fn=cut_window,
    )
