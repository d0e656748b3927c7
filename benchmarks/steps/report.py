"""The rounds of one model, as a Markdown table."""

import math
import statistics
from collections.abc import Mapping, Sequence

from benchmarks import timing
from benchmarks.steps.pacing import Round
from benchmarks.steps.routes import ROUTES

LOSS_TOLERANCE = 0.01
Rounds = Mapping[str, Sequence[Round]]
"""By route. The first round is the warm-up."""


def loss_gap(rounds: Rounds) -> float:
    """The largest relative difference between two routes' mean losses. The loop takes other batches."""
    losses = [[one.loss for one in own] for name, own in rounds.items() if not name.endswith("loop")]
    gaps = [abs(loss - row[0]) / abs(row[0]) for row in zip(*losses, strict=True) for loss in row]
    return max(gaps, default=0.0) if all(map(math.isfinite, gaps)) else math.inf


def table(rounds: Rounds, again: Rounds, batches: int, clock: str) -> str:
    """`again` holds a second start of the routes that have a cache. `clock` is a field of `Round`."""
    rows = [["Route", "Step, ms", "Speed", "Peak, MB", "First step, s", "With a filled cache"]]
    for name, own in rounds.items():
        route = ROUTES[name]
        speeds = [
            getattr(theirs, clock) / getattr(ours, clock)
            for theirs, ours in zip(rounds.get(route.against, ())[1:], own[1:], strict=False)
        ]
        spread = f"{statistics.median(speeds):.2f}x ({min(speeds):.2f}-{max(speeds):.2f})" if speeds else ""
        rows.append(
            [
                route.title,
                f"{1000 * statistics.median(getattr(one, clock) for one in own[1:]) / batches:,.2f}",
                spread if route.against == "plain" else f"{spread} of {route.against}",
                f"{max(one.peak_mb for one in own[1:]):,.0f}",
                f"{own[0].first_step_seconds:.1f}" if route.against == "plain" else "",
                f"{again[name][0].first_step_seconds:.1f}" if name in again else "",
            ]
        )
    return timing.table(rows)
