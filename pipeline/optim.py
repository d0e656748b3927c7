"""Optimizers. Their whole state is in the `TrainState`, so it is saved, restored and guarded with it."""

from collections.abc import Sequence
from typing import Any

from pipeline.core.optim import Group, Optimizer, adam, adamw, sgd
from pipeline.core.partition import muon, partition
from pipeline.core.schedules import Schedule
from pipeline.core.torch_optim import from_torch

__all__ = ["Group", "Optimizer", "adam", "adamw", "from_optax", "from_torch", "muon", "partition", "sgd"]


def from_optax(
    transformation: Any,
    *,
    clip_norm: float | None = None,
    schedule: Schedule | None = None,
    groups: Sequence[Group] = (),
) -> Optimizer:
    """An Optax transformation as the rule. It sees the parameters as `to_jax(state)["params"]` has them.

    The rate, the decay and their masks are the transformation's own. The schedule, the groups and the
    state's `lr_scale` multiply its updates, and the metric `lr` is that factor.

    Args:
        transformation: Such as `optax.lion(1e-4)`, or any chain.
        clip_norm, schedule, groups: As for `sgd`.
    """
    from pipeline.interop.jax.optax_optimizer import OptaxOptimizer

    return OptaxOptimizer(
        "optax", 1.0, clip_norm=clip_norm, schedule=schedule, groups=groups, transformation=transformation
    )
