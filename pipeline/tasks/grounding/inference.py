"""From the model's outputs to detections, and from detections to records."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from pipeline.core.errors import InputError
from pipeline.data.padding import pad_to
from pipeline.tasks.grounding.anchors import decode
from pipeline.tasks.grounding.batches import Batch, Question
from pipeline.tasks.grounding.examples import Example
from pipeline.tasks.grounding.model import Outputs
from pipeline.tasks.grounding.prompts import Prompt
from pipeline.tasks.grounding.samples import Category, ClassList
from pipeline.tasks.grounding.text_encoders import TextMemo
from pipeline.tasks.grounding.views import Size, View


class Detections(NamedTuple):
    boxes: Tensor
    """[n, 4]."""
    labels: Tensor
    """[n]: classes, or positions among the caption's queries."""
    scores: Tensor

    def take(self, indices: Tensor) -> "Detections":
        return Detections(*(column[indices] for column in self))


def eval_fn(model: Any, batch: Batch, *, config: Any, memo: TextMemo | None) -> list[Detections]:
    """Each example's detections, best first, in the pixels of its image file. `config` is `config.model`.

    An image is seen on its own canvas, so its detections do not depend on the rest of the batch.
    """
    if "questions" not in batch:
        raise InputError("Detections need a batch from a validation, test or predict split, not from train.")
    # GLIP mixes precisions only in training.
    exactly = torch.autocast(batch["images"].device.type, enabled=False)
    with exactly if config.glip_arithmetic else contextlib.nullcontext():
        return _detect(model, batch, config, memo)


def _detect(model: Any, batch: Batch, config: Any, memo: TextMemo | None) -> list[Detections]:
    questions: list[Question] = batch["questions"]
    groups = defaultdict(list)
    for row, question in enumerate(questions):
        groups[question.view.canvas].append(row)
    found: list[list[Detections]] = [[] for _ in questions]
    for (width, height), rows in groups.items():
        levels = model.see(batch["images"][rows, :height, :width])
        anchors, counts = (
            model.grid.anchors(height, width).to(levels[0].device),
            model.grid.counts(height, width),
        )
        for turn in range(max(len(questions[row].prompts) for row in rows)):
            asked = {place: row for place, row in enumerate(rows) if turn < len(questions[row].prompts)}
            prompts = [questions[row].prompts[turn] for row in asked.values()]
            text, mask = _encode(model, prompts, memo, anchors.device)
            outputs = model.ground([level[list(asked)] for level in levels], text, mask)
            for place, (row, prompt) in enumerate(zip(asked.values(), prompts, strict=True)):
                own, size = Outputs(*(output[place] for output in outputs)), questions[row].view.scaled
                positive = torch.from_numpy(prompt.positive).to(anchors.device)
                likely = candidates(
                    own, positive, anchors, counts, size, config.score_threshold, config.candidates
                )
                labels = torch.from_numpy(prompt.labels).to(anchors.device)[likely.labels]
                found[row].append(likely._replace(labels=labels))
    return [_finish(parts, question, config) for parts, question in zip(found, questions, strict=True)]


def _encode(
    model: Any, prompts: Sequence[Prompt], memo: TextMemo | None, device: Any
) -> tuple[Tensor, Tensor]:
    distinct = list(dict.fromkeys(prompts))
    length = max(len(prompt.tokens) for prompt in distinct)
    mask = torch.stack([torch.arange(length, device=device) < len(prompt.tokens) for prompt in distinct])
    if memo:
        text = torch.stack(
            [pad_to(memo.encode(model, prompt.tokens.tolist()), (length,)) for prompt in distinct]
        )
    else:
        tokens = torch.stack([pad_to(torch.from_numpy(prompt.tokens), (length,)) for prompt in distinct])
        text = model.text_encoder(tokens.to(device), mask)
    rows = [distinct.index(prompt) for prompt in prompts]
    return text[rows], mask[rows]


def candidates(
    outputs: Outputs,
    positive: Tensor,
    anchors: Tensor,
    counts: list[int],
    size: Size,
    threshold: float,
    most: int,
) -> Detections:
    """One image's `most` likely pairs of an anchor and a row of `positive` [p, t] on each level."""
    with torch.autocast(anchors.device.type, enabled=False):
        shares = positive / positive.sum(1, keepdim=True).clamp(min=1)
        probabilities = outputs.token_logits[:, : positive.shape[1]].float().sigmoid() @ shares.T
    merits = probabilities * outputs.centerness.float().sigmoid()[:, None]
    pairs, start = [], 0
    for count in counts:
        likely = (probabilities[start : start + count] > threshold).nonzero()
        likely[:, 0] += start
        pairs.append(likely[merits[likely.unbind(1)].topk(min(most, len(likely))).indices])
        start += count
    cells, rows = torch.cat(pairs).unbind(1)
    boxes = decode(outputs.deltas[cells].float(), anchors[cells]).clamp(min=0)
    boxes = torch.minimum(boxes, boxes.new_tensor(size * 2) - 1)
    boxes[:, 2:] = torch.maximum(boxes[:, 2:], boxes[:, :2])
    return Detections(boxes, rows, merits[cells, rows].sqrt())


def suppress(found: Detections, iou: float) -> Tensor:
    """The indices that survive NMS within each label, best first. Corners are inclusive."""
    return batched_nms(_on_edges(found.boxes).double(), found.scores.double(), found.labels, iou)


def _finish(parts: Sequence[Detections], question: Question, config: Any) -> Detections:
    found = Detections(*map(torch.cat, zip(*parts, strict=True)))
    found = found.take((found.boxes.isfinite().all(1) & found.scores.isfinite()).nonzero()[:, 0])
    found = found.take(suppress(found, config.nms_iou)[: config.max_detections])
    return found._replace(boxes=in_file(found.boxes, question.view))


def in_file(boxes: Tensor, view: View) -> Tensor:
    """Inclusive boxes [n, 4] on an evaluation view -> boxes on the edges of the image file's pixels."""
    unscaled = boxes.new_tensor(view.unscaled)
    return (_on_edges(boxes) - unscaled) / boxes.new_tensor(view.scales) + unscaled


def _on_edges(boxes: Tensor) -> Tensor:
    return boxes + boxes.new_tensor([0, 0, 1, 1])


def predict_fn(
    examples: Sequence[Example],
    outputs: Sequence[Detections],
    *,
    categories: Sequence[Category],
    folder: Path,
) -> list[dict[str, Any]]:
    """A record for each example. File names are relative to `folder`."""
    records = []
    for example, found in zip(examples, outputs, strict=True):
        sample, detections = example.sample, []
        assert sample.image is not None
        phrases = ClassList()
        labelled = [phrases.categories[phrases.add(sample.text_of(query))] for query in sample.queries]
        for (x1, y1, x2, y2), label, score in zip(*(column.tolist() for column in found), strict=True):
            class_id, name = (labelled if sample.caption else categories)[label]
            bbox = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            detection = {
                "category_id": class_id,
                "category_name": name,
                "bbox": bbox,
                "score": round(score, 5),
            }
            if sample.caption:
                detection["tokens_positive"] = [list(span) for span in sample.queries[label]]
            detections.append(detection)
        file_name = Path(os.path.relpath(sample.image, folder)).as_posix()
        records.append({"id": sample.id, "file_name": file_name, "detections": detections})
    return records


def entries_fn(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The record as COCO results."""
    return [{"image_id": record["id"], "file_name": record["file_name"], **d} for d in record["detections"]]
