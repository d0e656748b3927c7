"""The training loss, as sums that the step divides by `count_fn`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.nn.packing import take_rows
from pipeline.tasks.sgg.batches import Batch
from pipeline.tasks.sgg.model import SceneGraphModel

_IMPLIED_WEIGHT = 0.4
# Most pairs are unrelated. At full weight, they leave a narrow member little room for the predicates.
_MEMBER_RELATEDNESS = 0.5


def loss_fn(model: SceneGraphModel, batch: Batch) -> dict[str, Tensor]:
    logits = model(batch)
    pairs = batch["pairs"].real
    inverses, terms = model.statistics.inverses, {}
    if inverses is None:
        terms["predicate"] = _summed_cross_entropy(logits.predicates, batch["predicates"], pairs)
    else:
        terms["predicate"] = _summed_pair_loss(logits.predicates[None], batch, inverses, relatedness=1.0)
    if logits.ensemble is not None:
        terms["ensemble"] = _summed_pair_loss(logits.ensemble, batch, inverses, _MEMBER_RELATEDNESS)
    if logits.objects is not None:
        terms["object"] = _summed_cross_entropy(logits.objects, batch["labels"], batch["objects"].real)
    if logits.selection is not None:
        related = batch["related"][:, None].expand_as(logits.selection).float()
        losses = F.binary_cross_entropy_with_logits(logits.selection.float(), related, reduction="none")
        terms["selection"] = (losses.mean(1) * pairs).sum()
    return terms


def count_fn(
    batch: Batch, *, predicts_labels: bool, selects_pairs: bool, has_ensemble: bool
) -> dict[str, Tensor]:
    counts = {"examples": batch["images"].sum(), "predicate": batch["pairs"].real.sum()}
    if predicts_labels:
        counts["object"] = batch["objects"].real.sum()
    if selects_pairs:
        counts["selection"] = counts["predicate"]
    if has_ensemble:
        counts["ensemble"] = counts["predicate"]
    return counts


def _summed_pair_loss(logits: Tensor, batch: Batch, inverses: Tensor | None, relatedness: float) -> Tensor:
    """Cross-entropy in two parts: whether a pair is related, weighted by `relatedness`, and if so, how.

    It is the mean over the members of `logits` [members, pairs, predicates].
    """
    targets, reverse, weights = batch["predicates"], batch["reverse"], batch["pairs"].real.float()
    related = targets > 0
    wanted = (targets[:, None] == torch.arange(1, logits.shape[2], device=targets.device)).float()
    if inverses is not None:
        # A pair whose reverse alone is related learns what it would be called, but not that it is related.
        wanted = wanted + _IMPLIED_WEIGHT * take_rows(inverses, reverse * ~related)[:, 1:]
        # A symmetric relation that is stated both ways is one fact.
        weights = weights / (1 + (related & (targets == reverse)))
    background, others = logits[..., 0].float(), logits[..., 1:].float()
    total = others.logsumexp(2)
    whether = F.softplus((background - total) * (2 * related - 1))
    how = total * wanted.sum(1) - (others * wanted).sum(2)
    return ((relatedness * whether + how).mean(0) * weights).sum()


def _summed_cross_entropy(logits: Tensor, targets: Tensor, real: Tensor) -> Tensor:
    return F.cross_entropy(
        logits.float(), targets.masked_fill(~real, -100), ignore_index=-100, reduction="sum"
    )
