"""Running the planner, or a baseline, through whole segments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.tasks.planning.augmentation import mirror_frames, mirror_paths
from pipeline.tasks.planning.batches import Clips
from pipeline.tasks.planning.examples import Clip
from pipeline.tasks.planning.model import Planner

Plan = dict[str, Tensor]
"""One segment's logits [frames, modes] and trajectories [frames, modes, points, 3], on the CPU."""

CHUNK_FRAMES = 32


def eval_fn(model: Planner, batch: Clips) -> list[Plan]:
    """Each segment runs alone, a chunk at a time, so nothing is padded and length costs no device memory."""
    plans = []
    for clip in batch["clips"]:
        plan = _run(model, clip, None)
        if clip.mirror_axis is not None:
            plan = average_plans(plan, _run(model, clip, clip.mirror_axis))
        plans.append(plan)
    return plans


def _run(model: Planner, clip: Clip, mirror_axis: float | None) -> Plan:
    """With an axis, the model sees mirrored frames, and its trajectories are mirrored back."""
    hidden = model.output.weight.new_zeros(1, *model.state_shape)
    chunks = []
    for start in range(0, len(clip.numbers), CHUNK_FRAMES):
        frames = clip.frames.read(start, min(start + CHUNK_FRAMES + 1, len(clip.frames)))
        frames = frames if mirror_axis is None else mirror_frames(frames, mirror_axis)
        logits, trajectories, hidden = model(frames[None].to(hidden.device), hidden)
        chunks.append((logits[0].cpu(), trajectories[0].cpu()))
    logits, paths = map(torch.cat, zip(*chunks, strict=True))
    return {"logits": logits, "trajectories": paths if mirror_axis is None else mirror_paths(paths)}


def average_plans(first: Plan, second: Plan) -> Plan:
    """Merges each mode with a near one of the other plan. Modes keep the numbers that they have in `first`.

    Pairing the most probable ones would turn a left turn and a right turn into straight on. An improbable
    mode can be wild, so a mode counts by its probability, in the pairing and in the mean.
    """
    from scipy.optimize import linear_sum_assignment  # It is slow to import.

    own, other = first["logits"].log_softmax(1), second["logits"].log_softmax(1)
    paths, other_paths = first["trajectories"], second["trajectories"]
    distances = (paths[:, :, None] - other_paths[:, None]).norm(dim=-1).mean(-1)
    costs = (distances * (own.exp()[:, :, None] + other.exp()[:, None])).nan_to_num()
    modes = np.array([linear_sum_assignment(cost)[1] for cost in costs.detach()])
    partners = torch.arange(len(modes))[:, None], torch.from_numpy(modes)
    shares = (other[partners] - own).sigmoid()[..., None, None]
    return {
        "logits": own.logaddexp(other[partners]),
        "trajectories": paths.lerp(other_paths[partners], shares),
    }


def mean_baseline(model: Planner, batch: Clips, *, mean: np.ndarray) -> list[Plan]:
    """The training data's mean trajectory, at every frame."""
    return [_one_mode(np.tile(mean, (len(clip.numbers), 1, 1))) for clip in batch["clips"]]


def constant_velocity_baseline(model: Planner, batch: Clips, *, seconds: np.ndarray) -> list[Plan]:
    """Straight on at the true velocity, which the network is never told."""
    plans = []
    for clip in batch["clips"]:
        assert clip.targets is not None
        assert clip.targets.velocities is not None
        plans.append(_one_mode(clip.targets.velocities[:, None] * seconds[:, None]))
    return plans


def _one_mode(trajectories: np.ndarray) -> Plan:
    return {
        "logits": torch.zeros(len(trajectories), 1),
        "trajectories": torch.tensor(trajectories).float()[:, None],
    }


def predict_fn(clips: Sequence[Clip], plans: Sequence[Plan], *, seconds: np.ndarray) -> list[dict[str, Any]]:
    records = []
    for clip, plan in zip(clips, plans, strict=True):
        # Rounding could tie two modes, and hide which of them is scored.
        probabilities = plan["logits"].double().softmax(-1).tolist()
        trajectories = plan["trajectories"].double().round(decimals=3).tolist()
        frames = [
            {"frame": number, "probabilities": shares, "trajectories": modes}
            for number, shares, modes in zip(clip.numbers, probabilities, trajectories, strict=True)
        ]
        records.append({"id": clip.segment.id, "seconds": seconds.round(4).tolist(), "frames": frames})
    return records
