"""One network three times: in torch, in Linen and in NNX."""

import flax.linen as linen
import torch
from flax import nnx
from torch import nn

import pipeline
from tests.helpers import classify

WIDTH, HEADS = 8, 2
RENAMES = {"conv": "Conv_0", "blocks.*": "Dense_*"}
NNX_RENAMES = {"blocks": "stack"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        # A bias before BatchNorm would have no true gradient.
        self.conv = nn.Conv2d(3, WIDTH, (3, 2), bias=False)
        self.bn = nn.BatchNorm2d(WIDTH)
        self.position = nn.Embedding(12, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.norm = nn.LayerNorm(WIDTH)
        self.blocks = nn.ModuleList([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)])

    def forward(self, images):
        x = self.bn(self.conv(images)).tanh().flatten(2).transpose(1, 2) + self.position.weight
        x = self.norm(x + self.attention(x, x, x, need_weights=False)[0]).mean(1)
        return self.blocks[1](self.blocks[0](x).tanh())


class LinenNet(linen.Module):
    heads: int = HEADS

    @linen.compact
    def __call__(self, images, train=False):
        x = linen.Conv(WIDTH, (3, 2), padding="VALID", use_bias=False)(images.transpose(0, 2, 3, 1))
        x = linen.tanh(linen.BatchNorm(not train, momentum=0.9, name="bn")(x)).reshape(len(x), -1, WIDTH)
        x = x + linen.Embed(12, WIDTH, name="position").embedding
        x = x + linen.MultiHeadDotProductAttention(self.heads, name="attention")(x)
        x = linen.tanh(linen.Dense(WIDTH)(linen.LayerNorm(1e-5, name="norm")(x).mean(1)))
        return linen.Dense(3)(x)


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(3, WIDTH, (3, 2), padding="VALID", use_bias=False, rngs=rngs)
        self.bn = nnx.BatchNorm(WIDTH, momentum=0.9, rngs=rngs)
        self.position = nnx.Embed(12, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.dropout = nnx.Dropout(0.0, rngs=rngs)  # It has a random stream, which is no weight.
        self.stack = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 3, rngs=rngs)])

    def __call__(self, images):
        x = nnx.tanh(self.bn(self.conv(images.transpose(0, 2, 3, 1)))).reshape(len(images), -1, WIDTH)
        x = x + self.position.embedding[...]
        x = self.dropout(self.norm(x + self.attention(x)).mean(1))
        return self.stack[1](nnx.tanh(self.stack[0](x)))


def images(seed=0):
    x = torch.randn(6, 3, 5, 5, generator=torch.Generator().manual_seed(seed))
    return {"x": x, "y": x.mean((2, 3)).argmax(1)}


def net_state(optimizer=None, seed=0, steps=0, **options):
    torch.manual_seed(seed)
    task = pipeline.Task(Net(), classify, eval_fn=lambda model, batch: model(batch["x"]))
    state = pipeline.init_state(task, optimizer or pipeline.optim.adamw(0.05), **options)
    for step in range(steps):
        state, _ = pipeline.train_step(state, images(step))
    return state
