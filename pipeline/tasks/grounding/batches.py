"""Examples -> a batch. Anchors are assigned here, so the step sees fixed shapes and no list of boxes.

With b examples, a anchors, t tokens and p named phrases, a batch holds:

    images        uint8 [b, height, width, 3]; with GLIP's arithmetic, a fourth channel is 0 on padding
    anchors       [b, a, 4]
    tokens        [b, t], and token_mask, False on padding
    positive      bool [b, 1 + p, t]: the positive map; row 0, the background's, is empty
    phrase        [b, a]: each anchor's row of it
    boxes         [b, a, 4]: the box that each anchor must find; for the background, the anchor itself
    centerness    [b, a]: 0 for the background
    box_counts    [b, 3]: all boxes, those without an anchor, and those whose phrase was cut off
    originals     [b, t]: the masked-language targets, if that loss is on
    text          [b, t, width]: the frozen text encoder's output, which `encode_fn` adds
    questions     outside training, a `Question` for each example
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.padding import pad_to
from pipeline.tasks.grounding import anchors as atss
from pipeline.tasks.grounding.examples import Example, Targets, targets_of
from pipeline.tasks.grounding.prompts import UNSCORED, Prompt
from pipeline.tasks.grounding.samples import Sample
from pipeline.tasks.grounding.views import FILL, Size, Sizing, View

Batch = dict[str, Any]


@dataclass(frozen=True)
class Question:
    sample: Sample
    view: View
    prompts: Sequence[Prompt]


def collate(
    examples: Sequence[Example],
    *,
    sizing: Sizing,
    grid: atss.Grid,
    offered: Sequence[Size] = (),
    sizes: Sequence[int] | None = None,
    text_shape: tuple[int, int] = (0, 0),
) -> Batch:
    """One micro-batch.

    Args:
        offered: The training canvases.
        sizes: The place in `offered` of each example of the whole update, on all processes.
        text_shape: The least (phrases, tokens) to pad to.
    """
    wanted = [offered[place] for place in sizes] if sizes else [example.canvas for example in examples]
    canvases = sorted(wanted, key=lambda size: size[0] / size[1])
    if examples[0].questions:
        views = [example.view(sizing) for example in examples]
        canvas = max(width for width, _ in canvases), max(height for _, height in canvases)
    else:
        # Updates are grouped by canvas. In one that straddles two groups, all take the middle one's.
        canvas = canvases[len(canvases) // 2]
        views = [example.view(sizing, canvas) for example in examples]
    images = np.zeros((len(examples), canvas[1], canvas[0], 4 if sizing.as_glip else 3), np.uint8)
    rows = []
    for example, view, pixels in zip(examples, views, images, strict=True):
        if view.canvas != canvas:
            pixels[..., :3] = FILL
        pixels[: view.canvas[1], : view.canvas[0], :3] = np.asarray(view.paint(example.image))
        pixels[*view.covered, 3:] = 255
        targets = targets_of(example.sample, example.prompt, view)
        rows.append(anchor_targets(targets, torch.from_numpy(example.prompt.positive), grid, canvas))

    prompts = [example.prompt for example in examples]
    phrases = max(1 + text_shape[0], *(len(row["positive"]) for row in rows))
    length = max(text_shape[1], *(len(prompt.tokens) for prompt in prompts))
    for row, prompt in zip(rows, prompts, strict=True):
        row["positive"] = pad_to(row["positive"], (phrases, length))
        row["tokens"] = pad_to(torch.from_numpy(prompt.tokens), (length,))
        row["token_mask"] = torch.arange(length) < len(prompt.tokens)
        if prompt.originals is not None:
            row["originals"] = pad_to(torch.from_numpy(prompt.originals), (length,), UNSCORED)
    batch: Batch = {"images": torch.from_numpy(images)}
    batch |= {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
    if examples[0].questions:
        batch["questions"] = [
            Question(e.sample, view, e.questions) for e, view in zip(examples, views, strict=True)
        ]
    return batch


def anchor_targets(targets: Targets, positive: Tensor, grid: atss.Grid, canvas: Size) -> dict[str, Tensor]:
    """One example's part of a batch, but for its image and tokens."""
    anchors = grid.anchors(canvas[1], canvas[0])
    matched = atss.assign(targets.boxes, anchors, grid.counts(canvas[1], canvas[0]))
    found = matched >= 0
    used, row_of_box = targets.rows.unique(return_inverse=True)
    phrase, boxes, centerness = torch.zeros_like(matched), anchors.clone(), torch.zeros(len(anchors))
    phrase[found], boxes[found] = 1 + row_of_box[matched[found]], targets.boxes[matched[found]]
    centerness[found] = atss.centerness(anchors[found], boxes[found])
    without_anchor = len(targets.boxes) - len(matched[found].unique())
    return {
        "anchors": anchors,
        "positive": torch.cat([positive.new_zeros(1, positive.shape[1]), positive[used]]),
        "phrase": phrase,
        "boxes": boxes,
        "centerness": centerness,
        "box_counts": torch.tensor([len(targets.boxes) + targets.lost, without_anchor, targets.lost]),
    }
