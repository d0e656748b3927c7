"""What the processes of the tests of sharded weights run. Each case also runs alone, for comparison."""

import copy
import dataclasses
import pickle
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import pipeline
from pipeline import optim
from pipeline.core import parallel, sharded, shards
from pipeline.core.state_tree import named_tensors
from pipeline.run.processes import launch
from tests.helpers import assert_same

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
    # Each process multiplies a sharded weight by its own data.
    prior = (state.ema["head.bias"] * tokens.float().mean()) @ model.head.bias
    return loss_fn(model, batch) + F.mse_loss(model(tokens), teacher) + prior / 10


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
    "sharpness-aware": Case(SGD, pipeline.make_step(sharpness_aware)),
    "sharpness-aware, traced": Case(
        SGD, pipeline.make_step(sharpness_aware), backend="fx", fallback="needs the whole"
    ),
    "two updates": Case(SGD, pipeline.one_step(in_turn)),
    "two updates, traced": Case(SGD, pipeline.one_step(in_turn), backend="fx"),
    "traced": Case(backend="fx"),
    "teacher, traced": Case(loss=distilling_loss, backend="fx", reentrant=False),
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


def evaluate_unevenly(group):
    """Each process scores and generates for another number of batches and tokens."""
    state, found = first_state(CASES["plain"], group), {}
    state, _ = pipeline.train_step(state, batch_of(0, CASES["plain"], group))
    with pipeline.evaluating(state) as state:
        for number in {1: [[0, 1, 2]], 2: [[1], [0, 2]], 3: [[0, 2], [], [1]]}[group.size][group.rank]:
            batch = batch_of(number, CASES["branches"], pipeline.DataParallel())
            found[f"loss {number}"] = pipeline.eval_step(state, batch, ema=number == 1)["loss"]
            prompt, length = batch["tokens"][:, :2], 4 + 2 * number
            found[f"text {number}"] = pipeline.apply_model(state, LanguageModel.generate, prompt, length)
    return found


def check_bf16(group):
    """Rounding depends on how a batch is cut, so the comparison is with as many unsharded processes."""
    grads = {}
    for shard in (True, False):
        state = first_state(Case(shard_weights=shard), group, precision="bf16")
        grads[shard], _ = pipeline.compute_grads(state, batch_of(0, CASES["branches"], group))
    for name, grad in grads[False].items():
        torch.testing.assert_close(
            sharded.share_of(grads[True][name]), shards.own(grad, group.rank, group.size)
        )


def check_memory(group):
    """A process holds its share of the state, and at most three blocks of weights at any time of a step."""
    model = nn.Sequential(*(nn.Linear(12, 12, bias=False) for _ in range(10)))
    model[3].requires_grad_(False)
    task = pipeline.Task(model, lambda model, x: model(x).square().mean())
    own = dataclasses.replace(group, shard_weights=True)
    state = pipeline.init_state(task, optim.adam(0.1), ema_decay=0.5, parallel=own, donate=True)
    held = [leaf.untyped_storage().nbytes() for leaf in pytree.tree_leaves(state) if leaf.ndim]
    assert held == [12 * 12 * 4 // group.size] * (10 + 3 * 9)
    assert all(isinstance(param, sharded.Sharded) for param in model.parameters())

    wholes, alive, make = [], [], shards.empty_wholes

    def noting(*arguments):
        made = make(*arguments)
        wholes.extend(StorageWeakRef(whole.untyped_storage()) for whole in made)
        alive.append(sum(not whole.expired() for whole in wholes))
        return made

    for precision in ("fp32", "fp32", "bf16"):  # From the second step on, the next block is fetched ahead.
        wholes.clear()
        state = state.replace(settings=dataclasses.replace(state.settings, precision=precision))
        with mock.patch.object(shards, "empty_wholes", noting):
            grads, _ = pipeline.compute_grads(state, torch.ones(2, 12))
        # The last two blocks stay for the backward pass, which does not need the first.
        assert len(wholes) == 10 + 7
        assert {grad.share.shape for grad in grads.values()} == {(12 // group.size, 12)}
    assert max(alive) == 3


def check_overlap(group):
    """Unsharded, all buckets but the last are on their way before the first layer has its gradient."""
    model, events, start = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8))), [], parallel.start

    def loss(model, x):
        x = model[0](x)
        x.register_hook(lambda _: events.append("first layer"))
        return model[1:](x).sum()

    state = pipeline.init_state(pipeline.Task(model, loss), SGD, parallel=group)
    with (
        mock.patch("pipeline.core.overlap._SMALLEST_BUCKET", 1),
        mock.patch.object(parallel, "start", lambda ts, how: events.append(how) or start(ts, how)),
    ):
        pipeline.compute_grads(state, torch.ones(2, 4))
    assert events[:5] == ["all_reduce"] * 3 + ["first layer", "all_reduce"]


def check_tensors(group):
    """A sharded tensor gives what the whole one gives."""
    whole, other = torch.arange(20.0).view(5, 4), torch.arange(5.0)[:, None]
    uses = [
        lambda x: (x * other + other.T[:, :4]).relu().to(torch.float64),
        lambda x: x[:1].expand(5, 4) + x + torch.ones(2, 1, 1),
        lambda x: torch.stack([x.norm(), x.max(), x.T.reshape(-1)[7], x.split(2)[1].sum()]),
        lambda x: x.__setitem__((slice(1, 4), 2), -1.0) or x,
        lambda x: torch._foreach_mul_([x, x.new_ones(1)], 2) and x,
        lambda x: x.gather(1, torch.ones(5, 1, dtype=torch.int64)),
        lambda x: x.clone().copy_(x.flip(0)).sub_(x),
        lambda x: torch.tensor(copy.deepcopy(x).tolist()),
    ]
    for use in uses:
        assert torch.equal(use(sharded.split(whole, group)), use(whole.clone()))
    with pytest.raises(pipeline.InputError, match="cannot be pickled"):
        pickle.dumps(sharded.split(whole, group))
    state = first_state(CASES["plain"], group)
    again = pipeline.shard_state(pipeline.gather_state(state))
    assert again.settings == state.settings
    assert_same(pytree.tree_leaves(again), pytree.tree_leaves(state))


def check_refusals(group):
    """Every process gets an error at once, and can go on afterwards."""
    state, batch = first_state(CASES["plain"], group), batch_of(0, CASES["plain"], group)

    def failing(model, batch):
        if group.is_main:
            raise KeyError("of this process alone")
        return loss_fn(model, batch)

    with pytest.raises(pipeline.RunError, match=r"pipeline\.evaluating"):
        (pipeline.eval_step if group.is_main else pipeline.train_step)(state, batch)
    with (
        pytest.raises(KeyError) if group.is_main else pytest.raises(pipeline.RunError, match="Rank 0 failed")
    ):
        pipeline.compute_grads(state, batch, loss_fn=failing)
    with pytest.raises(pipeline.InputError, match=r"overwrites embed\.weight"):
        pipeline.apply_model(state, lambda model: model.embed.weight.data[0].zero_())
    x = torch.ones(1, WIDTH, requires_grad=True)
    with pytest.raises(pipeline.InputError, match="after the call"):
        pipeline.apply_model(state, lambda model: model.rare(x)).sum().backward()
    with pytest.raises(pipeline.InputError, match="Muon is not known"):
        first_state(Case(optim.muon(0.1)), group)


def save_llama(folder):
    """Writes a tiny tied Llama in bfloat16 and in several files. Returns it in float32."""
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder, max_shard_size=600)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def from_meta(group, folder):
    """The logits of a Llama that was built on the meta device: drawn, and read from sharded safetensors."""
    import transformers

    config, found = transformers.AutoConfig.from_pretrained(folder), {}
    for source in ("drawn", "read"):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        if source == "read":
            pipeline.load_weights(model, folder)
        own = dataclasses.replace(group, shard_weights=True)
        state = pipeline.init_state(pipeline.Task(model, loss_fn), SGD, parallel=own)
        found[source] = pipeline.apply_model(
            state, lambda model: model(torch.arange(5)[None]).logits.detach()
        )
    return found


def run_all(folder, names):
    group, _ = pipeline.init_distributed("cpu", timeout_seconds=300)
    for check in (check_refusals, check_tensors, check_memory, check_overlap, check_bf16):
        check(group)
    results = {name: train(CASES[name], group) for name in names}
    torch.save({**results, "evaluation": evaluate_unevenly(group)}, folder / f"{group.rank}.pt")
    torch.distributed.destroy_process_group()


def run_speech(folder, config, sounds):
    group, _ = pipeline.init_distributed("cpu")
    torch.save(from_meta(group, folder / "llama"), folder / f"{group.rank}.pt")
    pipeline.train(config, folder / "together")
    pipeline.predict(config, folder / "together", sounds)
    launch.leave()
