"""A split as a data set: each visit reads the image, and draws a prompt and an augmentation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from pipeline.data.images import read_image
from pipeline.data.readings import Reading
from pipeline.tasks.grounding.prompts import Prompt, Prompter
from pipeline.tasks.grounding.samples import Sample
from pipeline.tasks.grounding.views import Augmentation, Size, Sizing, View, choose_canvases

_SIDES = re.compile(r"\b(left|right)", re.IGNORECASE)


class Targets(NamedTuple):
    boxes: Tensor
    """[n, 4] on the canvas, with inclusive corners."""
    rows: Tensor
    """[n]: each box's row of the prompt's positive map."""
    lost: int
    """Further boxes, whose phrase was cut off."""


@dataclass(frozen=True, eq=False)
class Example:
    sample: Sample
    image: Image.Image
    canvas: Size
    augmentation: Augmentation
    prompt: Prompt
    """The one that the loss is computed on."""
    questions: Sequence[Prompt] = ()
    """Outside training, those that are asked."""

    def view(self, sizing: Sizing, canvas: Size | None = None) -> View:
        return View.of(self.sample.size, canvas or self.canvas, sizing, self.augmentation)


def targets_of(sample: Sample, prompt: Prompt, view: View) -> Targets:
    """The boxes that the view shows and the prompt names."""
    boxes, visible = view.move(sample.boxes)
    shown, rows = np.nonzero(
        (sample.labels[:, None] == prompt.labels) & (visible & sample.trainable)[:, None]
    )
    named = prompt.positive[rows].any(1)
    return Targets(inclusive(boxes[shown[named]]), torch.from_numpy(rows[named]), int((~named).sum()))


def inclusive(boxes: np.ndarray) -> Tensor:
    """Boxes on the pixels' edges as their first and last pixels."""
    return torch.from_numpy(np.hstack([boxes[:, :2], np.maximum(boxes[:, 2:] - 1, boxes[:, :2])]))


class EvaluationSet(Dataset[Example]):
    def __init__(self, samples: Sequence[Sample], prompter: Prompter, sizing: Sizing) -> None:
        self.samples, self.prompter, self.sizing = samples, prompter, sizing

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Example:
        sample = self.samples[index]
        questions = self.prompter.for_evaluation(sample)
        prompt = self.prompter.encode(sample.caption, sample.phrases) if sample.caption else questions[0]
        return Example(
            sample, _pixels(sample), self.sizing.canvas(sample.size), Augmentation(), prompt, questions
        )


class TrainingSet(Dataset[Example]):
    def __init__(
        self, samples: Sequence[Sample], prompter: Prompter, sizing: Sizing, config: Any, reading: Reading
    ) -> None:
        self.samples, self.prompter, self._data = samples, prompter, config.data
        self._corrupts = config.model.mlm_weight > 0
        self.canvases, self.places = reading.derive(
            lambda: choose_canvases([s.size for s in samples], sizing, config.data.buckets),
            "canvases",
            sizing,
        )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Example:
        sample, data = self.samples[index], self._data
        prompt = self.prompter.for_training(sample, data.max_negatives, data.class_dropout)
        zoom, x, y, coin = np.random.random(4).tolist()
        augmentation = Augmentation(
            zoom=data.min_zoom * (data.max_zoom / data.min_zoom) ** zoom,
            shift=(x, y),
            mirrored=data.mirror and coin < 0.5 and not _SIDES.search(prompt.text),
        )
        if self._corrupts:
            prompt = self.prompter.corrupted(prompt)
        return Example(sample, _pixels(sample), self.canvases[self.places[index]], augmentation, prompt)


def _pixels(sample: Sample) -> Image.Image:
    assert sample.image is not None
    return read_image(sample.image)
