"""Chooses among a question's few answers from a clip's statistics: ridge regression, solved exactly."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PENALTIES = torch.logspace(-3, 1, 9, dtype=torch.float64)  # For each feature.


def describe_parts(statistics: Sequence[Tensor]) -> Tensor:
    """The mean and the deviation over a record's files. The deviation shows whether they sound alike."""
    parts = torch.stack(list(statistics))
    return torch.cat([parts.mean(0), parts.std(0, correction=0)])


class Classifier(nn.Linear):
    """A row for each answer of each question."""

    def __init__(self, statistics_width: int, answers: int) -> None:
        super().__init__(2 * statistics_width, max(answers, 1))  # A checkpoint cannot hold an empty array.
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    @torch.no_grad()
    def fit(self, rows: Sequence[int], features: Tensor, choices: Tensor) -> float:
        """Sets one question's `rows`. `choices` [records] index them. Returns the leave-one-out accuracy."""
        x, y = features.double(), F.one_hot(choices, len(rows)).double()
        mean, deviation = x.mean(0), x.std(0, correction=0)
        scale = torch.where(deviation > 1e-6, 1 / deviation, 0)
        x, prior = (x - mean) * scale, y.mean(0)
        values, vectors = torch.linalg.eigh(x @ x.T)
        rotated = vectors.T @ (y - prior)

        def solve(penalty: Tensor) -> tuple[Tensor, Tensor]:
            """The dual weights, and each record's residual had it been left out."""
            inverse = 1 / (values + penalty * x.shape[1])
            dual = vectors @ (inverse[:, None] * rotated)
            # The last term is the intercept's share of a record's leverage.
            spared = vectors.square() @ inverse - 1 / (len(x) * penalty * x.shape[1])
            return dual, dual / spared[:, None]

        dual, residuals = min(map(solve, PENALTIES), key=lambda solved: solved[1].square().sum().item())
        weight = dual.T @ x * scale
        self.weight[rows], self.bias[rows] = weight.to(self.weight), (prior - weight @ mean).to(self.bias)
        return ((y - residuals).argmax(1) == choices).double().mean().item()
