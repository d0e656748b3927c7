"""Any module that trains in a plain loop trains here, uncompiled and as a traced graph."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import pipeline
from pipeline import optim
from tests.helpers import assert_close, assert_same, classify, make_batch, mlp, run_steps


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.again = self.first

    def forward(self, x):
        return self.again(self.second(self.first(x).tanh()).tanh())


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.rnn = cell(2, 3, batch_first=True)

    def forward(self, x):
        return self.rnn(x.view(-1, 2, 2))[0][:, -1]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class Wrapped(nn.Module):
    def __init__(self, apply, dropout=0.0):
        super().__init__()
        self.stem, self.body, self.apply_body = nn.Linear(4, 4), mlp(dropout), apply

    def forward(self, x):
        return self.apply_body(self.body, self.stem(x))


class Assigning(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.mean(0)
        return super().forward(x - self.mean)


class Growing(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x[0]])
        return super().forward(x) * self.seen.mean()


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 3, dtype=torch.cfloat))

    def forward(self, x):
        return (x.cfloat() @ self.weight).abs()


class Adapted(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def tiny_llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2,
        tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    model.gradient_checkpointing_enable()
    return Adapted(model, lambda inner, x: inner((x.abs() * 3).long().clamp(max=15)).logits[:, -1])


def tiny_timm():
    import timm

    model = timm.create_model("test_resnet", num_classes=3, in_chans=1)
    return Adapted(model, lambda inner, x: inner(x.view(-1, 1, 2, 2).repeat(1, 1, 16, 16)))


MODELS = {
    "batchnorm": lambda: mlp(batchnorm=True),
    "tied, shared and unused": Tied,
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "old-style function": lambda: Wrapped(lambda body, x: Cube.apply(body(x))),
    "checkpoint": lambda: Wrapped(lambda body, x: checkpoint(body, x, use_reentrant=False)),
    "reentrant checkpoint": lambda: Wrapped(lambda body, x: checkpoint(body, x, use_reentrant=True)),
    "assigned buffer": Assigning,
    "growing buffer": Growing,
    "branch on data": lambda: Branching(4, 3),
    "complex": Complex,
    "sparse embedding": lambda: Adapted(nn.Embedding(9, 3, sparse=True), lambda e, x: e(x.argmax(1))),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    "hugging face": tiny_llama,
    "timm": tiny_timm,
}
UNTRACEABLE = {
    "growing buffer": "changes shape",
    "branch on data": "reads a tensor's value",
}


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_matches_a_plain_loop_and_leaves_the_module_alone(name, traced):
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    before, batches = copy.deepcopy(model.state_dict()), [make_batch(seed) for seed in range(3)]
    step = pipeline.jit(pipeline.train_step, donate=True, compile=traced, backend="fx")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state, _ = run_steps(
            pipeline.init_state(pipeline.Task(model, classify), optim.sgd(0.05)), batches, step
        )

    said = [str(warning.message) for warning in caught if "uncompiled" in str(warning.message)]
    if traced and name in UNTRACEABLE:
        assert len(said) == 1
        assert UNTRACEABLE[name] in said[0]
    elif name != "sparse embedding":
        assert (said, step.num_graphs) == ([], int(traced))
    assert_same(model.state_dict(), before)
    assert not any(module.training for module in model.modules())
    assert all(param.grad is None for param in model.parameters())

    reference = copy.deepcopy(model).train()
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.05)
    for batch in batches:
        optimizer.zero_grad()
        classify(reference, batch).backward()
        optimizer.step()
    assert_close(
        state.params, {key: value.detach() for key, value in reference.named_parameters()}, atol=1e-5
    )
    assert_close(state.buffers, dict(reference.named_buffers()), atol=1e-5)


NOISES = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "scaled in place": lambda x: x * torch.empty_like(x).bernoulli_(0.5).div_(0.5),
    "normal": lambda x: x * torch.randn_like(x),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5)[0, 0],
}


@pytest.mark.parametrize(
    ("noise", "reentrant", "backend"),
    [
        *((noise, reentrant, "fx") for noise in NOISES for reentrant in (False, True)),
        pytest.param("dropout", False, "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_recomputed_part_draws_what_it_drew_before(noise, reentrant, backend):
    def final_params(call):
        def twice(body, x):
            x = call(lambda x: NOISES[noise](x).tanh(), x)
            return call(lambda x: body(NOISES[noise](x)), x)

        torch.manual_seed(0)
        state = pipeline.init_state(pipeline.Task(Wrapped(twice, dropout=0.5), classify), optim.sgd(0.1))
        step = pipeline.jit(pipeline.train_step, backend=backend)
        state, _ = run_steps(state, [make_batch()] * 2, step)
        assert (step.fallback, step.num_graphs) == (None, 1)
        return state.params

    recomputed = final_params(lambda fn, x: checkpoint(fn, x, use_reentrant=reentrant))
    assert_close(recomputed, final_params(lambda fn, x: fn(x)))


def test_a_model_that_seeds_the_generator_is_not_traced():
    def reseeding(body, x):
        torch.manual_seed(3)
        return body(x + torch.randn(4))

    state = pipeline.init_state(pipeline.Task(Wrapped(reseeding), classify), optim.sgd(0.1))
    with pytest.warns(UserWarning, match="seeds or rewinds"):
        pipeline.jit(pipeline.train_step, backend="fx")(state, make_batch())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nn.LazyLinear(3), "lazy"),
        (nn.Tanh, "nothing to train"),
        (lambda: nn.DataParallel(mlp()), "itself"),
    ],
)
def test_unusable_modules_are_refused(model, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.init_state(pipeline.Task(model(), classify), optim.sgd(0.1))
