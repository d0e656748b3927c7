"""A linear-chain conditional random field, batched, with no Python loop over every position.

    score(y) = start[y_1] + sum_t emissions[t, y_t] + sum_t transitions[y_t, y_t+1] + end[y_L]

Emissions are [rows, steps, tags]. `mask` [rows, steps] marks the real steps, which come first; each row has
at least one. Values at other steps never matter.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.core.kernels import operator
from pipeline.nn.recurrent import reverse_steps, take_steps

# A chunk's summary costs tags ** 3 a step where the plain recursion costs tags ** 2, so past this many
# rows * tags ** 3 a CPU does the plain recursion sooner.
_MAX_CHUNKED_WORK = 15_000


class Lattice(NamedTuple):
    """The forward and backward log sums, in float64. Each includes its own step's emission."""

    emissions: Tensor
    forward: Tensor
    backward: Tensor
    log_total: Tensor
    """[rows]"""

    def marginals(self) -> Tensor:
        """[rows, steps, tags]: each tag's probability; arbitrary at padding."""
        return (self.forward + self.backward - self.emissions - self.log_total[:, None, None]).exp()


class CRF(nn.Module):
    def __init__(self, tags: int) -> None:
        super().__init__()
        self.transitions = nn.Parameter(nn.init.xavier_normal_(torch.empty(tags, tags)))
        self.start = nn.Parameter(torch.randn(tags))
        self.end = nn.Parameter(torch.randn(tags))

    def forward(self, emissions: Tensor, tags: Tensor, mask: Tensor) -> Tensor:
        """[rows]: the negative log likelihood of `tags` [rows, steps]. It has first derivatives only."""
        emissions = emissions.to(self.transitions.dtype)
        return _Likelihood.apply(emissions, self.transitions, self.start, self.end, tags, mask)[0]

    @torch.no_grad()
    def lattice(self, emissions: Tensor, mask: Tensor) -> Lattice:
        return _lattice(emissions, self.transitions, self.start, self.end, mask)

    @torch.no_grad()
    def decode(
        self,
        emissions: Tensor,
        mask: Tensor,
        allowed: Tensor | None = None,
        allowed_first: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Viterbi: the best tags [rows, steps], arbitrary at padding, and their score [rows].

        Args:
            allowed: bool [from, to]; other moves are never made.
            allowed_first: bool [tags]; other tags never come first.
        """
        emissions = _wide(emissions).masked_fill(~mask[..., None], 0)
        transitions, start = _wide(self.transitions), _wide(self.start)
        transitions = transitions if allowed is None else transitions.masked_fill(~allowed, -math.inf)
        start = start if allowed_first is None else start.masked_fill(~allowed_first, -math.inf)
        rows, steps = mask.shape
        best = _scan(start.expand(rows, -1), transitions.expand(rows, -1, -1), emissions, _max_product)
        score, last = (_at_last_step(best, mask) + self.end).max(-1)
        # pointers[t] maps a tag at t + 1 to the best one at t. From the last step on, all lead to `last`.
        pointers = (best[:, :, None, :] + transitions.T).max(-1).indices  # Faster than argmax on a CPU.
        pointers = torch.where(F.pad(mask[:, 1:], (0, 1))[..., None], pointers, last[:, None, None])
        # Each round composes a map with the one `reach` steps on, until all have reached the end.
        for reach in (2**power for power in range((steps - 1).bit_length())):
            pointers[:, :-reach] = pointers[:, :-reach].gather(2, pointers[:, reach:])
        return pointers[:, :, 0], score


def _wide(tensor: Tensor) -> Tensor:
    """Scores add up to thousands, and probabilities come from their differences. Apple GPUs lack float64."""
    return tensor.detach().to(torch.float32 if tensor.is_mps else torch.float64)


def _at_last_step(values: Tensor, mask: Tensor) -> Tensor:
    return take_steps(values, (mask.sum(1, keepdim=True) - 1).clamp(min=0))[:, 0]


def _max_product(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """For a matrix [rows, i, j]: scores [rows, n, i] -> max_i(scores + matrix), [rows, n, j]."""
    # With n last, the kernels run along the one long axis.
    columns = matrix[..., None]
    return lambda scores: (scores.mT.contiguous()[:, :, None, :] + columns).amax(1).mT


def _log_product(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """As `_max_product`, with log-sum-exp for max, by a matrix product."""
    shift = matrix.amax(1, keepdim=True)
    weights = (matrix - shift).exp()

    def apply(scores: Tensor) -> Tensor:
        peak = scores.amax(-1, keepdim=True)
        return torch.bmm((scores - peak).exp_(), weights).log_().add_(peak).add_(shift)

    return apply


def _scan(
    start: Tensor,
    transitions: Tensor,
    emissions: Tensor,
    product: Callable[[Tensor], Callable[[Tensor], Tensor]],
) -> Tensor:
    """[rows, steps, tags]: the best or the summed score of the paths that end in each tag at each step.

    The steps are cut into chunks that advance side by side: first from every tag at once, which gives each
    chunk's effect as a matrix; those then give each chunk's true start. It takes about 3 sqrt(steps) rounds.
    """
    rows, steps, tags = emissions.shape
    chunked = not emissions.is_cpu or rows * tags**3 <= _MAX_CHUNKED_WORK
    size = math.isqrt(steps // 2) + 1 if chunked else steps
    chunks = -(-steps // size)
    columns = F.pad(emissions, (0, 0, 0, chunks * size - steps)).unflatten(1, (chunks, size)).unbind(2)
    move = product(transitions)

    entries = [start[:, None]]  # Before the emission of each chunk's first step.
    if chunks > 1:
        effects = columns[0][:, :-1, :, None] + transitions[:, None]
        for column in columns[1:]:
            effects = move((effects + column[:, :-1, None]).flatten(1, 2)).unflatten(1, (chunks - 1, tags))
        reduce = torch.amax if product is _max_product else torch.logsumexp
        for effect in effects.unbind(1):
            entries.append(reduce(entries[-1].mT + effect, 1, keepdim=True))
    scores = [torch.cat(entries, dim=1) + columns[0]]
    for column in columns[1:]:
        scores.append(move(scores[-1]) + column)
    return torch.stack(scores, dim=2).flatten(1, 2)[:, :steps]


def _lattice(emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor) -> Lattice:
    emissions, transitions, start, end = map(_wide, (emissions, transitions, start, end))
    emissions, rows = emissions.masked_fill(~mask[..., None], 0), len(emissions)
    # The backward sums are the forward sums of the reversed rows, so one scan gives both.
    forward, backward = _scan(
        torch.stack([start, end]).repeat_interleave(rows, dim=0),
        torch.stack([transitions, transitions.T]).repeat_interleave(rows, dim=0),
        torch.cat([emissions, reverse_steps(emissions, mask)]),
        _log_product,
    ).chunk(2)
    log_total = (_at_last_step(forward, mask) + end).logsumexp(-1)
    return Lattice(emissions, forward, reverse_steps(backward, mask), log_total)


def _shapes(emissions: Tensor, transitions: Tensor, start: Tensor, *_: Tensor) -> list[Tensor]:
    shapes = (), emissions.shape[1:], transitions.shape, start.shape, start.shape
    return [emissions.new_empty(len(emissions), *shape) for shape in shapes]


# `custom_op` would import Dynamo, which an uncompiled run has no other use for.
@operator(fake=_shapes)
def crf_loss_and_grads(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, tags: Tensor, mask: Tensor
) -> list[Tensor]:
    """Each row's loss, then its gradient for each of the four scores: expected counts less gold counts.

    As an operator, it is one node of a compiled step.
    """
    with torch.autocast(emissions.device.type, enabled=False):
        lattice, real = _lattice(emissions, transitions, start, end, mask), mask[..., None]
        gold = (tags[..., None] == torch.arange(len(start), device=tags.device)) & real
        gold = gold.to(lattice.forward.dtype)
        gold_moves = gold[:, :-1].mT @ gold[:, 1:]
        gold_score = (lattice.emissions * gold).sum((1, 2)) + (gold_moves * transitions).sum((1, 2))
        gold_score += (gold[:, 0] * start + _at_last_step(gold, mask) * end).sum(1)
        before = lattice.forward[:, :-1] - lattice.log_total[:, None, None]
        after = lattice.backward[:, 1:].masked_fill(~real[:, 1:], -math.inf)
        moves = (before[..., None] + after[:, :, None]).add_(transitions).exp_().sum(1)
        excess = lattice.marginals().masked_fill(~real, 0) - gold
    results = (
        lattice.log_total - gold_score,
        excess,
        moves - gold_moves,
        excess[:, 0],
        _at_last_step(excess, mask),
    )
    return [
        result.to(emissions.dtype, copy=True, memory_format=torch.contiguous_format) for result in results
    ]


class _Likelihood(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.ops.purestep.crf_loss_and_grads(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*output[1:])

    @staticmethod
    def backward(ctx: Any, weight: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        emissions, *shared = (grad * weight.reshape(-1, *[1] * (grad.ndim - 1)) for grad in ctx.saved_tensors)
        return emissions, *(grad.sum(0) for grad in shared), None, None
