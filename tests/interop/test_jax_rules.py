"""The rules against torch, on torch's own OpInfo samples."""

import functools
import re
import warnings
from unittest import mock

import jax
import pytest
import torch
import torchvision.ops
from torch._decomp import decomposition_table
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from pipeline import InputError
from pipeline.interop.jax.lowering import decompositions, registry
from tests.interop.lowered import assert_agree, slow_but

pytestmark = pytest.mark.filterwarnings("ignore")

EVERYDAY = (
    "gather", "index_add", "scatter_reduce.mean", "sort", "as_strided", "nn.functional.avg_pool2d",
    "nn.functional.conv2d", "nn.functional.conv_transpose1d", "nn.functional.interpolate.bilinear",
    "nn.functional.max_pool2d", "nn.functional.pad.reflect",
)  # fmt: skip
# Their results are uninitialised or outside the tensor, or they need CUDA or other kinds of tensor.
INCOMPARABLE = (
    "empty",
    "resize_",
    "as_strided.partial_views",
    "jiterator",
    "chalf",
    "lu_solve",
    "lu_unpack",
    "sparse",
)


@functools.cache
def op_infos():
    # Importing torch's test helpers would otherwise freeze its backend flags for all later tests.
    unfrozen = mock.patch.object(torch.backends, "disable_global_flags")
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), unfrozen:
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.full_name: info for info in op_db if torch.float32 in info.supported_dtypes("cpu")}


def single_precision(leaves):
    narrower = {torch.float64: torch.float32, torch.complex128: torch.complex64}
    return [leaf.to(narrower.get(leaf.dtype, leaf.dtype)) for leaf in leaves if torch.is_tensor(leaf)]


def check_samples(name, count):
    """Compares `count` samples, spread over the operator's list and ending with its last."""
    info = op_infos()[name]
    torch.manual_seed(0)
    samples = [one for one in info.sample_inputs("cpu", torch.float32) if not one.kwargs.get("sparse")]
    for sample in samples[:: -max(len(samples) // count, 1)][:count]:
        leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        leaves = [tuple(leaf) if isinstance(leaf, torch.Size) else leaf for leaf in leaves]

        def call(*tensors, leaves=leaves, structure=structure):
            given = iter(tensors)
            x, args, kwargs = structure.unflatten([next(given) if torch.is_tensor(v) else v for v in leaves])
            return single_precision(pytree.tree_leaves(info.op(x, *args, **kwargs)))

        tensors = [tensor.detach().contiguous() for tensor in single_precision(leaves)]
        assert_agree(call, *tensors, gradients=info.supports_autograd)


@pytest.mark.parametrize("name", EVERYDAY)
def test_everyday_operators_match_in_value_and_gradient(name):
    check_samples(name, 1)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(8))
def test_every_operator_is_right_or_refused(part, record_property):
    matched, refused, wrong = [], [], {}
    for name, info in sorted(op_infos().items())[part::8]:
        seeded = "wrapper_set_seed" in getattr(getattr(info.op, "__code__", None), "co_names", ())
        if seeded or any(word in name for word in INCOMPARABLE):
            continue
        try:
            check_samples(name, 2)
            matched.append(name)
        except InputError:
            refused.append(name)
        except Exception as error:
            if re.search("derivative .* not implemented|gradients are only implemented", str(error)):
                refused.append(name)  # By torch's or JAX's own differentiation.
            else:
                wrong[name] = error
        jax.clear_caches()
    record_property("matched", len(matched))
    record_property("refused", " ".join(refused))
    assert wrong == {}
    assert not set(refused) & set(EVERYDAY)


def test_every_core_operator_has_a_rule_or_a_decomposition():
    names = [
        name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if "aten::" in name
    ]
    parts = [name.partition(".") for name in names]
    operators = [getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts]
    core = [op for op in operators if torch.Tag.core in op.tags and not op._opname.startswith("sym_")]
    covered = [registry.find, decompositions.is_composite, decomposition_table.__contains__]
    assert len(core) > 150
    # The shape of its result depends on the values.
    assert [str(op) for op in core if not any(check(op) for check in covered)] == ["aten.nonzero.default"]


KINKS = [
    *(
        torch.abs,
        F.relu,
        F.relu6,
        F.leaky_relu,
        F.elu,
        F.celu,
        F.selu,
        F.hardtanh,
        F.hardsigmoid,
        F.hardswish,
    ),
    *(F.softplus, F.logsigmoid, F.mish, F.silu, F.gelu, F.softshrink, F.hardshrink, F.softsign, torch.sign),
    lambda x: x.clamp(-1, 1),
    lambda x: x.clamp(min=0) + x.clamp_min(1) + x.clamp_max(3),
    lambda x: x.clamp(x.flip(0), x.flip(0) + 1),
    lambda x: torch.maximum(x, x.flip(0)) + torch.minimum(x, 0 * x),
    lambda x: x.relu().amin() + x.sign().mul(x).max() + x.relu().min(0).values,
    lambda x: (x - x.detach()).norm() + (x - x.detach()).std() + (x - x.detach()).norm(3),
    lambda x: F.normalize(x[:, None], dim=1) * 1e-12,
    lambda x: torch.cdist(x[:, None], x[:, None]),
    lambda x: F.binary_cross_entropy_with_logits(x, torch.full_like(x, 0.3), reduction="none"),
    lambda x: F.binary_cross_entropy((x * 9).sigmoid(), torch.full_like(x, 0.3), reduction="none"),
    lambda x: F.smooth_l1_loss(x, 0 * x, reduction="none") + F.huber_loss(x, 0 * x) + F.l1_loss(x, 0 * x),
    lambda x: F.max_pool2d((x - x.detach()).view(1, 3, 3), 2, 1, 1),
    lambda x: F.scaled_dot_product_attention(*[x.view(1, 3, 3) / 99] * 3, attn_mask=x.view(3, 3) > 0),
    lambda x: x.view(3, 3).div(50).prod(1) + torch.logaddexp(x, x.flip(0)).sum() + x.pow(2).sum() / 1e4,
]


def test_gradients_at_ties_bounds_and_extremes_are_torchs():
    x = torch.tensor([-100.0, -3, -1, -0.5, 0, 1, 3, 6, 100])
    assert_agree(lambda *xs: [fn(x) for fn, x in zip(KINKS, xs, strict=True)], *(x.clone() for _ in KINKS))


BOXES = torch.tensor(
    [[0, 1.2, 0.4, 9.0, 7.7], [1, -30, -4, 55, 3.1], [1, 5, 5, 5.2, 5.3], [0, 40, 40, 50, 50]]
)
WITHOUT_SAMPLES = {
    "roi_align": (lambda x: torchvision.ops.roi_align(x, BOXES, (2, 3), 0.5, 2, True), (2, 3, 6, 7)),
    "adaptive roi_align": (
        lambda x: torchvision.ops.roi_align(x, BOXES.repeat(5, 1), (2, 3), 0.7),
        (2, 3, 6, 7),
    ),
    "expanded indices": (
        lambda x, y: [
            x.gather(1, torch.tensor([[2, 0, 2], [1, 1, 3]])[..., None].expand(2, 3, 4)),
            x.scatter_add(0, torch.tensor([1, 1, 0])[:, None, None].expand(3, 2, 4), y),
            x.gather(-1, torch.tensor([4, 0]).expand(3, 4, 2)),
        ],
        *((3, 4, 5), (3, 2, 4)),
    ),
    "weight norm": (lambda direction, gain: torch._weight_norm(direction, gain, 2), (3, 2, 4), (1, 1, 4)),
    "grouped products": (
        lambda x, experts: torch._grouped_mm(x, experts, torch.tensor([2, 2, 8], dtype=torch.int32)),
        *((8, 4), (3, 4, 8)),
    ),
    "roi_pool": (lambda x: torchvision.ops.roi_pool(x, BOXES, (2, 3), 0.5), (2, 3, 6, 7)),
    "deform_conv2d": (
        lambda x, offset, weight, bias, mask: torchvision.ops.deform_conv2d(
            x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask
        ),
        *((2, 4, 5, 6), (2, 24, 3, 4), (6, 2, 3, 2), (6,), (2, 12, 3, 4)),
    ),
}


@pytest.mark.parametrize("name", slow_but(WITHOUT_SAMPLES, ["roi_align", "expanded indices"]))
def test_operators_without_samples_match(name):
    fn, *shapes = WITHOUT_SAMPLES[name]
    torch.manual_seed(0)
    assert_agree(fn, *map(torch.randn, shapes))


@pytest.mark.parametrize(
    "build",
    [
        functools.partial(torch.nn.GRU, 3, 4, bidirectional=True),
        functools.partial(torch.nn.RNN, 3, 4, 2, nonlinearity="relu", bias=False),
        functools.partial(torch.nn.LSTM, 3, 4, proj_size=2),
    ],
    ids=["GRU", "RNN", "projected LSTM"],
)
def test_recurrent_layers_match(build):
    torch.manual_seed(0)
    layer = build()
    names, weights = zip(*layer.named_parameters(), strict=True)

    def run(x, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), x)

    assert_agree(run, torch.randn(6, 2, 3), *(weight.detach() for weight in weights))


def test_a_quotient_that_is_whole_stays_whole():
    assert_agree(lambda x: torch.stack([(x / n).floor() for n in (7, 41, 47, 49, 55)]), torch.arange(400.0))
