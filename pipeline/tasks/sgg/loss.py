"""The training loss, as sums that the step divides by `count_fn`."""

import torch.nn.functional as F
from torch import Tensor

from pipeline.tasks.sgg.batches import Batch
from pipeline.tasks.sgg.model import SceneGraphModel


def loss_fn(model: SceneGraphModel, batch: Batch) -> dict[str, Tensor]:
    logits = model(batch)
    pairs = batch["pairs"].real
    terms = {"predicate": _summed_cross_entropy(logits.predicates, batch["predicates"], pairs)}
    if logits.objects is not None:
        terms["object"] = _summed_cross_entropy(logits.objects, batch["labels"], batch["objects"].real)
    if logits.selection is not None:
        related = batch["related"][:, None].expand_as(logits.selection).float()
        losses = F.binary_cross_entropy_with_logits(logits.selection.float(), related, reduction="none")
        terms["selection"] = (losses.mean(1) * pairs).sum()
    return terms


def count_fn(batch: Batch, *, predicts_labels: bool, selects_pairs: bool) -> dict[str, Tensor]:
    counts = {"examples": batch["images"].sum(), "predicate": batch["pairs"].real.sum()}
    if predicts_labels:
        counts["object"] = batch["objects"].real.sum()
    if selects_pairs:
        counts["selection"] = counts["predicate"]
    return counts


def _summed_cross_entropy(logits: Tensor, targets: Tensor, real: Tensor) -> Tensor:
    return F.cross_entropy(
        logits.float(), targets.masked_fill(~real, -100), ignore_index=-100, reduction="sum"
    )
