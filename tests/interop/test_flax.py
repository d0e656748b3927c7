import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from flax.core import FrozenDict, freeze
from torch import nn

import pipeline
from pipeline import InputError, from_flax, from_jax, optim, to_flax, to_jax
from tests.helpers import assert_close, assert_same, classify
from tests.interop.models import NNX_RENAMES, RENAMES, LinenNet, NnxNet, images, net_state


def state_of(model, **options):
    for param in model.parameters():
        nn.init.normal_(param, std=0.5)
    return pipeline.init_state(pipeline.Task(model, classify), optim.sgd(0.1), **options)


def weights(state):
    every = {**state.params, **state.buffers, **state.frozen}
    return {name: weight for name, weight in every.items() if "num_batches" not in name}


def linen_shapes(**options):
    return jax.eval_shape(LinenNet(**options).init, jax.random.key(0), to_jax(images()["x"]))


def test_linen_computes_the_same_from_our_weights_and_they_come_back():
    state = net_state(steps=3, freeze=["position"])
    variables = to_flax(state, renames=RENAMES)
    assert jax.tree.map(jnp.shape, variables) == jax.tree.map(jnp.shape, linen_shapes())
    logits = jax.jit(LinenNet().apply)(variables, to_jax(images()["x"]))
    assert_close(from_jax(logits), pipeline.eval_step(state, images()), atol=1e-5)
    back = from_flax(variables, net_state(seed=1, freeze=["position"]), renames=RENAMES)
    assert_same(weights(back), weights(state))
    assert isinstance(to_flax(state, freeze(linen_shapes()), renames=RENAMES), FrozenDict)


def test_nnx_computes_the_same_from_our_weights_and_they_come_back():
    state, model = net_state(steps=3), NnxNet(nnx.Rngs(0))
    nnx.update(model, to_flax(state, nnx.state(model), renames=NNX_RENAMES))
    model.eval()
    logits = nnx.jit(NnxNet.__call__)(model, to_jax(images()["x"]))
    assert_close(from_jax(logits), pipeline.eval_step(state, images()), atol=1e-5)
    for variables in (nnx.state(model), nnx.to_pure_dict(nnx.state(model))):
        assert_same(weights(from_flax(variables, net_state(seed=1), renames=NNX_RENAMES)), weights(state))


@pytest.mark.parametrize(
    ("ours", "theirs", "shape"),
    [
        (
            nn.Conv1d(4, 6, 3, groups=2),
            linen.Conv(6, (3,), padding="VALID", feature_group_count=2),
            (2, 4, 5),
        ),
        (nn.Conv3d(2, 2, (1, 2, 3)), linen.Conv(2, (1, 2, 3), padding="VALID"), (1, 2, 3, 4, 5)),
        (nn.GroupNorm(2, 4), linen.GroupNorm(2, epsilon=1e-5), (2, 4, 5)),
        (nn.RMSNorm(4, 1e-6), linen.RMSNorm(), (2, 4)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_layers_compute_the_same(ours, theirs, shape):
    x = torch.randn(shape)
    result = jax.jit(theirs.apply)(to_flax(state_of(ours)), to_jax(x.movedim(1, -1)))
    assert_close(from_jax(result).movedim(-1, 1), ours(x).detach(), atol=1e-5)


def test_cross_attention_with_other_key_widths_computes_the_same():
    ours = nn.MultiheadAttention(8, 4, kdim=3, vdim=5, batch_first=True)
    inputs = torch.randn(2, 4, 8), torch.randn(2, 6, 3), torch.randn(2, 6, 5)
    result = jax.jit(linen.MultiHeadDotProductAttention(4).apply)(to_flax(state_of(ours)), *to_jax(inputs))
    assert_close(from_jax(result), ours(*inputs)[0].detach(), atol=1e-5)


def test_attention_made_of_linear_layers_takes_the_shapes_of_flax():
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in "qkvo"})
    state, x, theirs = state_of(model), torch.randn(2, 5, 8), linen.MultiHeadDotProductAttention(2)
    renames = {"q": "query", "k": "key", "v": "value", "o": "out"}
    variables = to_flax(state, jax.eval_shape(theirs.init, jax.random.key(0), to_jax(x)), renames=renames)
    heads = (model[name](x).unflatten(2, (2, 4)).transpose(1, 2) for name in "qkv")
    expected = model["o"](nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
    assert_close(from_jax(jax.jit(theirs.apply)(variables, to_jax(x))), expected.detach(), atol=1e-4)
    assert_same(from_flax(variables, state_of(model), renames=renames).params, state.params)


def test_tied_weights_cross_once_and_bf16_stays_exact():
    model = nn.ModuleDict({"embed": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False)}).bfloat16()
    model["head"].weight = model["embed"].weight
    state = state_of(model)
    variables = to_flax(state, renames={"embed.weight": "table/embedding"})
    assert jax.tree.map(lambda x: x.dtype.name, variables) == {"params": {"table": {"embedding": "bfloat16"}}}
    assert_same(from_flax(variables, state_of(model), renames={"embed": "table"}).params, state.params)


def test_the_averages_cross_on_request():
    state, fresh = net_state(steps=2, ema_decay=0.5), net_state(seed=1, ema_decay=0.5)
    averages = to_flax(state, ema=True)
    np.testing.assert_array_equal(averages["params"]["norm"]["scale"], state.ema["norm.weight"])
    back = from_flax(averages, fresh, ema=True)
    assert_same([back.ema["conv.weight"], back.params], [state.ema["conv.weight"], fresh.params])
    with pytest.raises(InputError, match="ema_decay"):
        to_flax(net_state(), ema=True)


def test_excluded_weights_keep_their_values_on_both_sides():
    state, fresh = net_state(steps=1), net_state(seed=1)
    variables = to_flax(state, renames=RENAMES, exclude=["blocks.1"])
    variables["params"]["extra"] = {"kernel": jnp.ones(3)}
    back = from_flax(variables, fresh, renames=RENAMES, exclude=["blocks.1", "extra"])
    assert_same(back.params["blocks.1.weight"], fresh.params["blocks.1.weight"])
    assert_same(back.params["blocks.0.weight"], state.params["blocks.0.weight"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"renames": {}}, r"lacks conv\.kernel, blocks\.0\.kernel.*has no Conv_0\.kernel"),
        ({"renames": {**RENAMES, "cnov": "x"}}, "'cnov' matches none"),
        ({"renames": {**RENAMES, "norm": "bn"}}, r"bn\.weight and norm\.weight would both be bn\.scale"),
        ({"renames": {"blocks.*": "Dense"}}, r"as many \*"),
        ({"exclude": ["nrom"]}, "'nrom' matches none"),
        ({"like": {"heads": 4}}, r"attention\.query\.kernel is float32\[8, 4, 2\], not float32\[8, 2, 4\]"),
    ],
)
def test_wrong_names_and_shapes_are_refused_by_name(options, message):
    options = {"renames": RENAMES, **options}
    like = linen_shapes(**options.pop("like", {}))
    with pytest.raises(InputError, match=message):
        to_flax(net_state(), like, **options)


def test_a_transposed_kernel_and_another_dtype_are_refused_by_name():
    state = net_state()
    variables = to_flax(state)
    last = variables["params"]["blocks"]["1"]
    last.update(kernel=last["kernel"].T, bias=last["bias"].astype("float16"))
    with pytest.raises(InputError, match=r"blocks\.1\.kernel is float32\[3, 8\].*blocks\.1\.bias is float16"):
        from_flax(variables, state)
