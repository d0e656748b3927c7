"""Graph learning and graph convolution over a document's boxes. Padding boxes take no part in either."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MAX_EXPONENT = 20.0


class GraphLearning(nn.Module):
    """A_ij = softmax_j(leaky_relu(w . |z_i - z_j|)), and the loss that keeps it sparse and smooth."""

    def __init__(self, width: int, learning_width: int, eta: float, gamma: float) -> None:
        super().__init__()
        self.project = nn.Linear(width, learning_width, bias=False)
        self.weight = nn.Parameter(torch.rand(learning_width))
        self.eta, self.gamma = eta, gamma

    def forward(self, nodes: Tensor, mask: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The adjacency [docs, i, j], 0 at padding, and each document's loss, both in float32.

        Args:
            nodes: [docs, boxes, width].
            mask: bool [docs, boxes], False for padding.
            bias: [docs, i, j], added before the softmax.
        """
        points = self.project(nodes).float()
        gaps = points[:, :, None] - points[:, None]
        scores = F.leaky_relu((gaps.abs() * self.weight).sum(-1))
        scores = scores if bias is None else scores + bias
        pairs = mask[:, :, None] & mask[:, None]
        adjacency = (
            scores.masked_fill(~mask[:, None], torch.finfo(scores.dtype).min).softmax(-1) + 1e-10
        ) * pairs
        # The norm's gradient at 0, which every diagonal entry has, is 0.
        exponents = adjacency + self.eta * torch.linalg.vector_norm(gaps, dim=-1)
        smoothness = (_bounded_exp(exponents) * pairs).sum((1, 2)) / pairs.sum((1, 2))
        return adjacency, smoothness + self.gamma * torch.linalg.vector_norm(adjacency, dim=(1, 2))


def _bounded_exp(x: Tensor) -> Tensor:
    """exp, continued along its tangent past a point: it cannot overflow, and still has a gradient."""
    return x.clamp(max=_MAX_EXPONENT).exp() * (1 + (x - _MAX_EXPONENT).relu())


class GraphConvolution(nn.Module):
    """H_ij = relu(x_i W_i + x_j W_j + a_ij + b); x_i <- relu(sum_j A_ij H_ij W_n); a_ij <- relu(H_ij W_a)."""

    def __init__(self, width: int, edge_width: int, updates_edges: bool) -> None:
        super().__init__()
        self.own = nn.Linear(width, edge_width, bias=False)
        self.other = nn.Linear(width, edge_width, bias=False)
        self.bias = nn.Parameter(torch.rand(edge_width))
        self.node = nn.Linear(edge_width, width, bias=False)
        self.edge = nn.Linear(edge_width, edge_width, bias=False) if updates_edges else None

    def forward(self, nodes: Tensor, edges: Tensor, adjacency: Tensor) -> tuple[Tensor, Tensor]:
        hidden = ((self.own(nodes) + self.bias)[:, :, None] + self.other(nodes)[:, None] + edges).relu()
        nodes = self.node((adjacency[..., None] * hidden).sum(2)).relu()
        return nodes, self.edge(hidden).relu() if self.edge else edges


class Graph(nn.Module):
    def __init__(
        self,
        width: int,
        *,
        edge_width: int,
        learning_width: int,
        relations: int,
        layers: int,
        eta: float = 1.0,
        gamma: float = 1.0,
        steered: bool = False,
    ) -> None:
        """With `steered`, the relations also weigh on the adjacency, which PICK takes from the nodes."""
        super().__init__()
        self.learning = GraphLearning(width, learning_width, eta, gamma)
        self.relation = nn.Linear(relations, edge_width, bias=False)
        self.steer = nn.Linear(relations, 1, bias=False) if steered else None
        self.layers = nn.ModuleList(
            GraphConvolution(width, edge_width, updates_edges=layer < layers - 1) for layer in range(layers)
        )

    def forward(self, nodes: Tensor, relations: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """New nodes [docs, boxes, width] and each document's loss. `relations` is [docs, i, j, r]."""
        # To single out one box among a hundred takes a weight that plain Adam steps would be slow to reach.
        bias = 8 * (relations * self.steer.weight[0]).sum(-1) if self.steer else None
        adjacency, loss = self.learning(nodes, mask, bias)
        edges = self.relation(relations)
        for layer in self.layers:
            nodes, edges = layer(nodes, edges, adjacency)
        return nodes, loss
