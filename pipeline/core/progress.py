"""What a step with several updates remembers between them."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Progress:
    """The updates that one call of a step function has made so far. See `steps.one_step`."""

    updated: tuple[frozenset[str], ...] = ()
    """The names of the parameters that each update moved."""
    metrics: tuple[dict[str, Tensor], ...] = ()
    round_names: frozenset[str] = frozenset()
    """The parameters of the present round. A round ends when one of them is updated again."""
    round_counts: tuple[Tensor, ...] = ()
    """The optimizer's counts when the present round began."""
