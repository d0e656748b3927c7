"""The token, box, centerness and masked-language losses, as sums that the step divides by `count_fn`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.core.task import Loss
from pipeline.tasks.grounding.anchors import decode
from pipeline.tasks.grounding.batches import Batch
from pipeline.tasks.grounding.model import Outputs
from pipeline.tasks.grounding.prompts import UNSCORED

_ALPHA = 0.25
_BOX_WEIGHT = 2.0
_EPS = 1e-7


def loss_fn(model: Any, batch: Batch, *, mlm_weight: float) -> Loss:
    mask = batch["token_mask"]
    text = batch["text"] if "text" in batch else model.text_encoder(batch["tokens"], mask)
    outputs = model(batch["images"], text, mask)
    terms = detection_losses(outputs, batch)
    if "originals" in batch:
        logits, originals = model.mlm_head(outputs.text).float().flatten(0, 1), batch["originals"].flatten()
        terms["mlm"] = mlm_weight * F.cross_entropy(logits, originals, ignore_index=UNSCORED, reduction="sum")
    _, without_anchor, without_phrase = batch["box_counts"].sum(0)
    return Loss(terms, {"boxes_without_anchor": without_anchor, "boxes_without_phrase": without_phrase})


def count_fn(batch: Batch) -> dict[str, Tensor]:
    positives, boxes = (batch["phrase"] > 0).sum(), batch["box_counts"][:, 0].sum()
    counts = {"token": positives, "box": batch["centerness"].sum(), "centerness": positives}
    if "originals" in batch:
        counts["mlm"] = (batch["originals"] != UNSCORED).sum()
    return counts | {"boxes_without_anchor": boxes, "boxes_without_phrase": boxes}


def empty_fn(batch: Batch) -> Tensor:
    return batch["box_counts"][:, 0] == 0


def detection_losses(outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
    phrase, centerness = batch["phrase"], batch["centerness"]
    wanted = batch["positive"][torch.arange(len(phrase), device=phrase.device)[:, None], phrase]
    token = focal_loss(outputs.token_logits.float(), wanted) * batch["token_mask"][:, None]
    box = giou_loss(decode(outputs.deltas.float(), batch["anchors"]), batch["boxes"]) * centerness
    centred = F.binary_cross_entropy_with_logits(outputs.centerness.float(), centerness, reduction="none")
    return {
        "token": token.sum(),
        "box": _BOX_WEIGHT * box.sum(),
        "centerness": (centred * (phrase > 0)).sum(),
    }


def focal_loss(logits: Tensor, wanted: Tensor) -> Tensor:
    """Elementwise, with gamma = 2. `wanted` is bool."""
    wrong = torch.where(wanted, -logits, logits)
    return torch.where(wanted, _ALPHA, 1 - _ALPHA) * wrong.sigmoid().square() * F.softplus(wrong)


def giou_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """1 - GIoU [...] of boxes [..., 4], which are x2 - x1 wide here. An inverted box has no area."""
    low, high = boxes[..., :2], torch.maximum(boxes[..., 2:], boxes[..., :2])
    target_low, target_high = targets[..., :2], targets[..., 2:]
    shared = _area((torch.minimum(high, target_high) - torch.maximum(low, target_low)).clamp(min=0))
    union = _area(high - low) + _area(target_high - target_low) - shared + _EPS
    enclosing = _area(torch.maximum(high, target_high) - torch.minimum(low, target_low)) + _EPS
    return 1 - shared / union + (enclosing - union) / enclosing


def _area(sides: Tensor) -> Tensor:
    # Not `prod`, whose gradient looks for zeros on the host.
    return sides[..., 0] * sides[..., 1]
