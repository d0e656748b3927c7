"""Three models as a stranger would bring them, with generated data. Nothing here imports purestep."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

_WORDS, _CLASSES = 256, 10


class Encoder(nn.Module):
    """Tokens [batch, 24] -> logits [batch, classes], through three Transformer layers of width 48."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(_WORDS, 48), nn.Parameter(torch.zeros(24, 48))
        layer = nn.TransformerEncoderLayer(48, 4, 96, dropout, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 3), nn.Linear(48, _CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(tokens) + self.positions).mean(1))


def convnet(dropout: float) -> nn.Module:
    """Images [batch, 3, 32, 32] -> logits [batch, classes]."""
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), nn.Linear(64 * 4 * 4, _CLASSES))


class _Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        hidden = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mix = nn.Sequential(nn.LayerNorm(width), *hidden, nn.Dropout(dropout))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attend(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mix(x)


class LanguageModel(nn.Module):
    """Tokens [batch, 64] -> logits [batch, 64, words], through four causal layers of width 128."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(_WORDS, 128), nn.Parameter(torch.zeros(64, 128))
        self.blocks = nn.Sequential(*(_Block(128, dropout) for _ in range(4)), nn.LayerNorm(128))
        self.head = nn.Linear(128, _WORDS, bias=False)
        self.head.weight = nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions))


def _sentences(size: int, generator: torch.Generator) -> TensorDataset:
    """A fifth of a sentence's words come from a range that its label selects."""
    labels = torch.randint(_CLASSES, (size,), generator=generator)
    tokens = torch.randint(_WORDS, (size, 24), generator=generator)
    telling = torch.rand(size, 24, generator=generator) < 0.2
    return TensorDataset(torch.where(telling, 8 * labels[:, None] + tokens % 8, tokens), labels)


def _images(size: int, generator: torch.Generator) -> TensorDataset:
    """Noise, over a faint wave whose frequency is the label."""
    labels = torch.randint(_CLASSES, (size,), generator=generator)
    waves = torch.sin((labels[:, None, None, None] + 1) * torch.linspace(0, 6, 32))
    return TensorDataset(torch.randn(size, 3, 32, 32, generator=generator) + 0.1 * waves, labels)


def _texts(size: int, generator: torch.Generator) -> TensorDataset:
    """Each token is one of the four after the one before."""
    tokens = torch.randint(1, 5, (size, 65), generator=generator).cumsum(1)
    tokens = (tokens + torch.randint(_WORDS, (size, 1), generator=generator)) % _WORDS
    return TensorDataset(tokens[:, :-1].clone(), tokens[:, 1:].clone())


def loss_fn(model: nn.Module, batch: list[Tensor]) -> Tensor:
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


@dataclass(frozen=True)
class UserModel:
    build: Callable[[float], nn.Module]
    """Dropout rate -> the model."""
    generate: Callable[[int, torch.Generator], TensorDataset]
    batch_size: int

    def splits(self) -> dict[str, TensorDataset]:
        generator = torch.Generator().manual_seed(0)
        return {"train": self.generate(4096, generator), "val": self.generate(256, generator)}


USER_MODELS = {
    "transformer": UserModel(Encoder, _sentences, 8),
    "convnet": UserModel(convnet, _images, 32),
    "language_model": UserModel(LanguageModel, _texts, 8),
}
