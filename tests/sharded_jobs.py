"""What the processes of the tests of sharded weights run. Each case also runs alone, for comparison."""

import dataclasses
import warnings
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import pipeline
from pipeline import optim
from pipeline.core import shards
from pipeline.core.state_tree import named_tensors

WORDS, WIDTH, ROWS = 11, 8, 12


class LanguageModel(nn.Module):
    """Tied embeddings, a frozen layer, a scalar, a weight of one row, and one that is read from outside."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.embed, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(1, 9, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 10, dropout=0.0, batch_first=True) for _ in range(3)
        )
        self.layers[1].requires_grad_(False)
        self.recurrent, self.rare = nn.GRU(WIDTH, WIDTH, batch_first=True), nn.Linear(WIDTH, WIDTH)
        self.head, self.scale = nn.Linear(WIDTH, WORDS), nn.Parameter(torch.tensor(0.5))
        self.head.weight, self.reentrant = self.embed.weight, reentrant

    def forward(self, tokens, rare=None):
        x = self.embed(tokens) + self.places[:, : tokens.shape[1]]
        mask = torch.full((tokens.shape[1],) * 2, -torch.inf).triu(1)
        for layer in [*self.layers, self.layers[0]]:
            plain = self.reentrant is None or not torch.is_grad_enabled()
            x = layer(x, mask) if plain else checkpoint(layer, x, mask, use_reentrant=self.reentrant)
        if rare is not None and rare.any():  # Only some processes have such rows.
            x = x + rare[:, None, None] * (self.recurrent(x)[0] @ self.rare.weight.T)
        return self.scale * self.head(x)

    def generate(self, tokens, length):
        while tokens.shape[1] < length:
            tokens = torch.cat([tokens, self(tokens)[:, -1:].argmax(-1)], 1)
        return tokens


def loss_fn(model, batch):
    logits = model(batch["tokens"][:, :-1], batch.get("rare"))
    each = F.cross_entropy(logits.float().transpose(1, 2), batch["tokens"][:, 1:], reduction="none")
    return (each * batch["weight"][:, None]).mean()


def distilling_loss(model, batch, *, state):
    tokens = batch["tokens"][:, :-1]
    teacher = pipeline.apply_model(state, lambda averaged: averaged(tokens), ema=True)
    return loss_fn(model, batch) + F.mse_loss(model(tokens), teacher)


def sharpness_aware(state, batch):
    grads, _ = pipeline.compute_grads(state, batch)
    norm = torch.stack([grad.norm() for grad in grads.values()]).norm()
    moved = {name: param + 0.05 * grads[name] / norm for name, param in state.params.items()}
    return pipeline.compute_grads(state.replace(params=moved), batch)


def in_turn(state, batch):
    for part in (["layers"], ["embed", "scale"]):
        state, metrics = pipeline.apply_update(state, *pipeline.compute_grads(state, batch, wrt=part))
    return state.replace(params={name: param.clamp(-1, 1) for name, param in state.params.items()}), metrics


@dataclasses.dataclass(frozen=True)
class Case:
    optimizer: optim.Optimizer = dataclasses.field(
        default_factory=lambda: optim.adamw(0.01, eps=1e-4, clip_norm=0.5)
    )
    step: object = pipeline.train_step
    loss: object = loss_fn
    backend: str | None = None
    fallback: str | None = None
    reentrant: bool | None = None
    branches: bool = False
    poisoned: bool = False
    shard_weights: bool = True
    as_on_gpus: bool = False
    options: dict = dataclasses.field(default_factory=dict)


SGD = optim.sgd(0.1, momentum=0.9)
CASES = {
    "plain": Case(options={"accum_steps": 2}),
    "all-gather and reduce-scatter": Case(as_on_gpus=True),
    "branches": Case(branches=True, options={"accum_steps": 2}),
    "checkpointed": Case(reentrant=False, branches=True),
    "reentrant": Case(reentrant=True, branches=True),
    "NaN on the last rank": Case(poisoned=True),
    "late parts": Case(options={"unfreeze_at": {"layers.2": 2}}),
    "teacher": Case(SGD, loss=distilling_loss),
    "torch's rule": Case(
        optim.partition(
            {"layers": optim.from_torch(torch.optim.RMSprop, 0.003, eps=1e-3, clip_norm=0.1), "*": SGD}
        )
    ),
    "sharpness-aware": Case(
        SGD, pipeline.make_step(sharpness_aware), backend="fx", fallback="needs the whole"
    ),
    "two updates": Case(SGD, pipeline.one_step(in_turn), backend="fx"),
    "traced": Case(loss=distilling_loss, backend="fx", reentrant=False),
    "inductor": Case(SGD, backend="inductor"),
    "overlapped": Case(branches=True, shard_weights=False, options={"accum_steps": 2}),
    "overlapped, reentrant": Case(branches=True, shard_weights=False, reentrant=True),
    "overlapped, traced": Case(shard_weights=False, backend="fx"),
}


def batch_of(step, case, group):
    generator = torch.Generator().manual_seed(step)
    batch = {"tokens": torch.randint(WORDS, (ROWS, 6), generator=generator), "weight": torch.ones(ROWS)}
    if case.branches:
        batch["rare"] = torch.arange(ROWS) == 5 * step % (ROWS + 3)
    if case.poisoned and step == 1:
        batch["weight"][-1] = torch.nan
    return {key: rows.chunk(group.size)[group.rank] for key, rows in batch.items()}


def first_state(case, group, **options):
    torch.manual_seed(group.rank)  # Every process builds other weights; all must start from rank 0's.
    task = pipeline.Task(LanguageModel(case.reentrant), case.loss)
    group = dataclasses.replace(group, shard_weights=case.shard_weights)
    return pipeline.init_state(task, case.optimizer, ema_decay=0.8, parallel=group, **case.options, **options)


def train(case, group):
    """The whole state and the metrics of four steps."""
    state, compiles = first_state(case, group), bool(case.backend) and group.size > 1
    step = pipeline.jit(case.step, donate=True, compile=compiles, backend=case.backend or "fx")
    history = []
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(shards, "_prefers_all_to_all", return_value=not case.as_on_gpus),
        mock.patch("pipeline.core.overlap._SMALLEST_BUCKET", 1),
    ):
        for number in range(4):
            state, metrics = step(state, batch_of(number, case, group))
            history += [metrics["loss"], metrics["grad_norm"]]
    if compiles:
        assert case.fallback in step.fallback if case.fallback else step.fallback is None, step.fallback
    whole = pipeline.gather_state(state)
    return {**named_tensors(whole), **whole.frozen, "metrics": torch.stack(history).nan_to_num(-1)}
