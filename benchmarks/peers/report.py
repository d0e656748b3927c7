"""The measurements of one model, as a Markdown table and the ratios that we hold ourselves to."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.peers.pacing import Round
from benchmarks.peers.routes import OURS, ROUTES, TORCH_PEERS

LOSS_TOLERANCE = 0.01
Rounds = Mapping[str, Sequence[Round]]
"""By route. The first round is the warm-up."""


@dataclass
class Measured:
    batches: int
    batch_size: int
    clock: str
    """The field of `Round` that is compared."""
    steps: Rounds
    cold: Sequence[str]
    """The routes whose compiler cache was empty."""
    loops: Rounds = field(default_factory=dict)
    loop_steps: Rounds = field(default_factory=dict)
    loading_seconds: float = 0.0
    step_flops: float = 0.0
    best_flops: float = 0.0

    def seconds(self, rounds: Sequence[Round]) -> list[float]:
        return [getattr(one, self.clock) for one in rounds[1:] if not one.compiled]

    def paired(self, first: Sequence[Round], second: Sequence[Round]) -> list[tuple[float, float]]:
        pairs = [
            pair for pair in zip(first[1:], second[1:], strict=True) if not any(one.compiled for one in pair)
        ]
        return [(getattr(a, self.clock), getattr(b, self.clock)) for a, b in pairs]

    def speeds(self, name: str, against: str) -> list[float]:
        return [theirs / ours for theirs, ours in self.paired(self.steps[against], self.steps[name])]


def loss_gap(steps: Rounds) -> float:
    """The largest relative difference between two routes' mean losses, in any round."""
    by_round = zip(*([one.loss for one in rounds] for rounds in steps.values()), strict=True)
    gaps = [abs(loss - losses[0]) / abs(losses[0]) for losses in by_round for loss in losses]
    return max(gaps) if all(map(math.isfinite, gaps)) else math.inf


def table(measured: Measured) -> str:
    head = [
        "Route",
        "Step, ms",
        "Speed",
        "Loop, examples/s",
        "Peak, MB",
        "First step, s: cold / warm",
        "Of best FLOP/s",
    ]
    rows = [head, ["-"] * len(head), *(_row(measured, name) for name in measured.steps)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _row(measured: Measured, name: str) -> list[str]:
    rounds, loop = measured.steps[name], measured.loops.get(name)
    if not measured.seconds(rounds):
        return [ROUTES[name].title, "compiled in every round", *[""] * 5]
    step = statistics.median(measured.seconds(rounds)) / measured.batches
    # The mean, so that the one checkpoint counts.
    loop_seconds = measured.seconds(loop or ())
    rate = (
        f"{measured.batches * measured.batch_size / statistics.mean(loop_seconds):,.1f}"
        if loop_seconds
        else ""
    )
    cold = f"{rounds[0].first_step_seconds:.1f}" if name in measured.cold or not ROUTES[name].cache else "-"
    warm = f" / {loop[0].first_step_seconds:.1f}" if loop and ROUTES[name].cache else ""
    return [
        ROUTES[name].title,
        f"{1000 * step:,.1f}",
        _spread(measured.speeds(name, "plain")) if name != "plain" and "plain" in measured.steps else "",
        rate,
        f"{max(one.peak_mb for one in rounds[1:]):,.0f}",
        cold + warm,
        f"{measured.step_flops / step / measured.best_flops:.0%}" if measured.best_flops else "",
    ]


def comparisons(measured: Measured) -> list[str]:
    def fastest(names: Sequence[str]) -> str | None:
        timed = [name for name in names if measured.seconds(measured.steps.get(name, ()))]
        return min(
            timed, key=lambda name: statistics.median(measured.seconds(measured.steps[name])), default=None
        )

    lines, ours = [], fastest(OURS)
    for peer in dict.fromkeys([fastest(TORCH_PEERS), fastest(["expert"]), fastest(["jax"])]):
        if ours and peer:
            lines.append(
                f"{ROUTES[ours].title}, against {ROUTES[peer].title}: {_spread(measured.speeds(ours, peer))}"
            )
    for name, rounds in measured.loop_steps.items():
        if name in measured.loops and (pairs := measured.paired(measured.loops[name], rounds)):
            loop, step = map(sum, zip(*pairs, strict=True))
            lines.append(
                f"{ROUTES[name].title}: the whole loop takes {loop / step - 1:+.1%} of its bare step's time"
            )
    if measured.loading_seconds:
        lines.append(f"Loading alone takes {1000 * measured.loading_seconds:.1f} ms a step.")
    return lines


def _spread(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})" if ratios else ""
