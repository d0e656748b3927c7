"""The reference's 32 metrics, and three more. Each is a mean within a frame, then over frames."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pipeline.core.task import Scores, Table
from pipeline.tasks.planning.batches import Clips
from pipeline.tasks.planning.inference import Plan
from pipeline.tasks.planning.loss import frame_losses, take_mode

HEADLINE = ("ade", "lateral_error")

_EDGES = 0, 10, 20, 30, 50, 1000
_THRESHOLDS = 0.5, 1, 2


def frame_totals(
    logits: Tensor, trajectories: Tensor, labels: Tensor, weight: float = 1.0
) -> dict[str, Tensor]:
    """Metric -> float64 [the sum over the frames that have it, their number].

    Args:
        logits: [frames, modes]. `trajectories` is [frames, modes, points, 3], `labels` [frames, points, 3].
        weight: Of the regression in the loss.
    """
    chosen = logits.argmax(1)
    errors = take_mode(trajectories, chosen) - labels
    distances, everywhere = errors.norm(dim=-1), torch.ones_like(labels[..., 0], dtype=torch.bool)
    nearest = (trajectories - labels[:, None]).square().sum((2, 3)).argmin(1)
    cls, reg, _ = frame_losses(logits, trajectories, labels)
    totals = {
        "ade": _total(distances, everywhere),
        "lateral_error": _total(errors[..., 1].abs(), everywhere),
        "mtp_loss": _total((cls + weight * reg.mean(1))[:, None], everywhere),
        "l2_dist": _total(errors.square().mean(-1), everywhere),
        "cls_acc": _total((chosen == nearest)[:, None], everywhere),
    }
    for low, high in itertools.pairwise(_EDGES):
        inside, name = (low <= labels[..., 0]) & (labels[..., 0] < high), f"{low}_{high}"
        # The spelling is the reference's.
        totals[f"eucliden_{name}"] = _total(distances, inside)
        totals[f"eucliden_x_{name}"] = _total(errors[..., 0].abs(), inside)
        totals[f"eucliden_y_{name}"] = _total(errors[..., 1].abs(), inside)
        totals.update({f"AP_{name}_{limit}": _total(distances < limit, inside) for limit in _THRESHOLDS})
    return totals


def _total(values: Tensor, mask: Tensor) -> Tensor:
    counts = mask.sum(1)
    means = torch.where(mask, values.double(), 0).sum(1) / counts.clamp(min=1)
    return torch.stack([means.sum(), (counts > 0).sum()])


def score_fn(batch: Clips, plans: Sequence[Plan], *, weight: float) -> dict[str, Any]:
    sums: dict[str, Any] = {}
    usage, records = [], []
    for clip, plan in zip(batch["clips"], plans, strict=True):
        assert clip.targets is not None
        logits, labels = plan["logits"], torch.from_numpy(clip.targets.labels)
        totals = frame_totals(logits, plan["trajectories"], labels, weight)
        sums = {name: sums.get(name, 0) + total for name, total in totals.items()}
        modes = logits.argmax(1), frame_losses(logits, plan["trajectories"], labels)[2]
        usage.append(torch.stack([mode.bincount(minlength=logits.shape[1]) for mode in modes], dim=1))
        means = {name: totals[name][0].item() / len(labels) for name in HEADLINE}
        records.append({"id": clip.segment.id, "frames": len(labels), **means})
    return {"sums": sums, "usage": torch.stack(usage).sum(0), "records": records}


def summarize_fn(totals: Mapping[str, Any]) -> Scores:
    metrics = {
        name: float(total / count) if count else math.nan for name, (total, count) in totals["sums"].items()
    }
    rows = [
        (mode, *shares) for mode, shares in enumerate((totals["usage"] / totals["usage"].sum(0)).tolist())
    ]
    table = Table("Share of frames by mode", ["mode", "most probable", "matched by the loss"], rows)
    return Scores(metrics, [table], totals["records"])
