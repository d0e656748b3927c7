"""With `deterministic=true`, the tasks' layers avoid the kernels whose gradient a GPU cannot repeat."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pipeline.compiler import tracing
from pipeline.run.config import config_files
from pipeline.tasks.grounding import deformable
from pipeline.tasks.grounding.blocks import DyConv
from pipeline.tasks.kie import pooling
from pipeline.tasks.kie.appearance import Appearance
from pipeline.tasks.speech import encoders
from tests.helpers import assert_close, assert_same
from tests.runs import last_tensors, train_shipped

UNREPEATABLE = ("_deform_conv2d", "_roi_align", "_roi_pool", "upsample_linear1d", "upsample_bilinear2d")


class Stretching(nn.Module):
    """Stands for an audio encoder that gives 7 frames where 30 are wanted."""

    def __init__(self):
        super().__init__()
        self.frames = nn.Parameter(torch.randn(1, 7, 4))

    def encoder(self):
        return SimpleNamespace(last_hidden_state=self.frames)

    def forward(self):
        return encoders.AnyFrames.forward(self, {"clips": [{}], "frames": [30], "padded": 32})


def layer_and_inputs(kind):
    torch.manual_seed(0)
    if kind == "stretch":
        return Stretching(), ()
    if kind == "deformable":
        return DyConv(32, deformable=True), ([torch.randn(2, 32, *size) for size in ((6, 5), (3, 3))],)
    model = config_files.load_config("kie").model
    model.update(backbone="test_resnet", roi_pooling=kind)
    images, mask = torch.randint(256, (2, 3, 96, 64), dtype=torch.uint8), torch.ones(2, 3, dtype=torch.bool)
    return Appearance(model, load_weights=False), (images, torch.rand(2, 3, 4).sort().values, mask)


def on(device, layer, inputs):
    return layer.to(device), torch.utils._pytree.tree_map(lambda tensor: tensor.to(device), inputs)


def gradients(layer, inputs):
    loss = sum(output.sin().sum() for output in layer(*inputs))
    return torch.autograd.grad(loss, list(layer.parameters()))


def output_and_gradients(fn, *leaves):
    output = fn()
    return output, torch.autograd.grad(output.sin().sum(), leaves)


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


KINDS = ["deformable", "align", "pool", "stretch"]


@pytest.mark.parametrize("kind", KINDS)
def test_off_the_cpu_the_step_traces_without_those_kernels(kind, deterministic):
    layer, inputs = on("meta", *layer_and_inputs(kind))
    names, weights = zip(*layer.state_dict(keep_vars=True).items(), strict=True)

    def step(*tensors):
        leaves = [t.detach().requires_grad_(w.requires_grad) for t, w in zip(tensors, weights, strict=True)]
        with torch.nn.utils.stateless._reparametrize_module(layer, dict(zip(names, leaves, strict=True))):
            return gradients(layer, inputs)

    operators = " ".join(str(node.target) for node in tracing.trace(step, weights).graph.nodes)
    assert [name for name in UNREPEATABLE if f"{name}_backward" in operators] == []


@pytest.mark.parametrize("stride", [1, 2])
def test_deformable_convolution_by_indexing_is_torchvisions(monkeypatch, stride):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(3, 4, 3, stride, 1).double(), torch.randn(2, 3, 7, 5).double().requires_grad_()
    grid = conv(x).shape[2:]
    shifts = (3 * torch.randn(2, 18, *grid)).double().requires_grad_()  # Many taps land off the map.
    gates = torch.rand(2, 9, *grid).double().requires_grad_()

    def compute():
        leaves = x, shifts, gates, conv.weight, conv.bias
        return output_and_gradients(lambda: deformable.deformable_conv(conv, x, shifts, gates), *leaves)

    expected = compute()
    monkeypatch.setattr(deformable, "must_be_deterministic", lambda _: True)
    assert_close(compute(), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("kind", ["align", "pool"])
@pytest.mark.parametrize("resolution", [1, 2, 7])
def test_pooling_by_products_or_gathering_is_torchvisions(monkeypatch, kind, resolution):
    torch.manual_seed(0)
    maps = torch.randn(2, 3, 11, 6).double().requires_grad_()
    anywhere = (8 * torch.randn(2, 100, 2, 2).double() + 4).sort(2).values.flatten(2)
    edges = torch.tensor([[0, 0, 0, 0], [0, 0, 6, 11], [2, 3, 2.1, 3.1], [-1.5, -1.5, 6.5, 11.5]])
    boxes = torch.cat([anywhere, edges.expand(2, -1, -1)], dim=1)

    def compute():
        return output_and_gradients(lambda: pooling.pool_boxes(maps, boxes, resolution, kind), maps)

    expected = compute()
    monkeypatch.setattr(pooling, "must_be_deterministic", lambda _: True)
    assert_close(compute(), expected, atol=1e-11, rtol=0)


def test_stretching_along_two_axes_is_stretching_along_one(monkeypatch):
    layer = Stretching().double()
    expected = output_and_gradients(layer, layer.frames)
    monkeypatch.setattr(encoders, "must_be_deterministic", lambda _: True)
    assert_close(output_and_gradients(layer, layer.frames), expected, atol=1e-12, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_on_a_gpu_the_gradients_repeat_and_are_the_cpus(kind, deterministic):
    layer, inputs = layer_and_inputs(kind)
    expected = gradients(layer, inputs)
    layer, inputs = on("cuda", layer, inputs)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        first, second = gradients(layer, inputs), gradients(layer, inputs)
    assert_same(first, second)
    assert_close(tuple(gradient.cpu() for gradient in first), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("grounding", {"model.deformable": True}),
        ("kie", {"model.backbone": "test_resnet", "model.roi_pooling": "align"}),
        ("kie", {"model.backbone": "test_resnet", "model.roi_pooling": "pool"}),
    ],
)
def test_on_a_gpu_a_compiled_run_resumes_exactly(tmp_path, name, changes):
    settings = changes | {"device": "cuda", "deterministic": True, "train.steps": 4, "optim.horizon": 4}
    settings |= {"data.val": "none", "monitor.metric": "none", "monitor.patience": 0, "optim.decay_drop": 0.0}
    settings |= {"optim.schedule": "constant"}
    train_shipped(name, tmp_path / "whole", settings)
    train_shipped(name, tmp_path / "parts", settings | {"train.steps": 2})
    train_shipped(name, tmp_path / "parts", settings)
    assert_same(last_tensors(tmp_path / "parts"), last_tensors(tmp_path / "whole"))
    assert "runs uncompiled" not in (tmp_path / "whole" / "log.txt").read_text()
