import dataclasses
import subprocess
import sys
from collections import OrderedDict, UserDict, namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import pipeline
from pipeline import InputError, from_jax, optim, to_jax
from pipeline.core import state_tree
from pipeline.run.store import any_orbax
from tests.helpers import assert_same, make_batch, mlp_task, run_steps

DTYPES = "float32 bfloat16 float16 float8_e4m3fn complex64 int8 uint8 int16 int32 uint32".split()  # noqa: SIM905


def bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).tolist()


def trained(seed=0, **options):
    task = mlp_task(dropout=0.2, batchnorm=True)
    state = pipeline.init_state(task, optim.adamw(0.1), seed, ema_decay=0.9, freeze=["0"], **options)
    return run_steps(state, [make_batch(step) for step in range(3)])[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("through_numpy", [False, True])
def test_any_bit_pattern_survives_a_round_trip(dtype, through_numpy):
    raw = torch.randint(256, (64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensor = raw.view(getattr(torch, dtype))
    array = to_jax(tensor)
    assert (array.dtype.name, array.shape) == (dtype, tensor.shape)
    assert np.asarray(array).tobytes() == raw.numpy().tobytes()
    back = from_jax(np.asarray(array) if through_numpy else array)
    assert (back.dtype, bits(back)) == (tensor.dtype, bits(tensor))


@pytest.mark.parametrize("copy", [True, False])
def test_views_and_odd_shapes_keep_their_values(copy):
    grid = torch.arange(24.0).reshape(4, 6)
    tree = {
        "transposed": grid.T,
        "strided": grid[:, ::2],
        "offset": grid.flatten()[1:],
        "expanded": grid[0].expand(3, 6),
        "scalar": grid[1, 1],
        "empty": grid[:0],
        "mask": grid > 5,
        "leaf": grid.clone().requires_grad_(),
        "conjugate": torch.complex(grid, grid).conj(),
        "labels": torch.tensor([-(2**31), 2**31 - 1]),
    }
    converted = to_jax(tree, copy=copy)
    for name, tensor in tree.items():
        np.testing.assert_array_equal(converted[name], tensor.detach().resolve_conj().numpy())
    assert_same(from_jax(converted, like=tree, copy=copy), tree)


def test_a_batch_keeps_its_structure_and_enters_a_jitted_function():
    pair = namedtuple("pair", "first second")
    batch = pipeline.MicroBatches(
        [OrderedDict(z=torch.ones(2), a=pair(torch.arange(3), None)), UserDict(ids=torch.arange(2), n=3)]
    )
    converted = to_jax(batch)
    assert converted[0]["a"].first.dtype == jnp.int32
    back = from_jax(jax.jit(lambda tree: tree)(converted), like=batch)
    assert [type(part) for part in (back, *back)] == [pipeline.MicroBatches, OrderedDict, UserDict]
    assert_same([back[0], back[1]["ids"]], [batch[0], batch[1]["ids"]])
    assert to_jax({"name": "cat"}) == from_jax({"name": "cat"}) == {"name": "cat"}


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (torch.tensor([1, 2**40 + 5]), "beyond 32 bits"),
        (torch.tensor(2**31), "beyond 32 bits"),
        (np.array([-(2**31) - 1]), "beyond 32 bits"),
        (torch.ones(2, dtype=torch.float64), "would round"),
        (torch.eye(2).to_sparse(), "not a dense tensor"),
        (torch.nn.Linear(1, 1), "not a tree of tensors"),
        (dataclasses.make_dataclass("Box", ["x"])(torch.ones(1)), "not a tree of tensors"),
    ],
)
def test_what_jax_would_change_is_refused_by_name(leaf, message):
    with pytest.raises(InputError, match=rf"outer\.0\.ids .*{message}"):
        to_jax({"outer": [{"ids": leaf}]})


def test_64_bit_mode_keeps_64_bits():
    tree = {"big": torch.tensor([2**62 + 1]), "fine": torch.tensor([1 + 2**-50], dtype=torch.float64)}
    with jax.enable_x64(True):
        assert_same(from_jax(to_jax(tree)), tree)


def test_memory_is_shared_only_on_request():
    tensor = torch.zeros(1000)
    copied, shared = to_jax(tensor), to_jax(tensor, copy=False)
    assert shared.unsafe_buffer_pointer() == tensor.data_ptr()
    tensor.add_(1)
    assert not copied.any()
    array = jnp.zeros(1000)
    assert from_jax(array, copy=False).data_ptr() == array.unsafe_buffer_pointer()
    from_jax(array).add_(1)
    assert not array.any()


def test_donating_steps_never_change_an_exported_or_imported_array():
    step, state = pipeline.jit(pipeline.train_step, donate=True, compile=False), trained()
    tree = to_jax(state)
    before = jax.tree.map(np.array, tree)
    imported = from_jax(tree, like=state, copy=False)
    for donated in (state, imported):
        step(donated, make_batch())
    jax.tree.map(np.testing.assert_array_equal, tree, before)
    with pytest.raises(RuntimeError, match="donated"):
        to_jax(state)


@pytest.mark.parametrize("seed", [0, 7, 2**31, 2**63 - 1, -3])
def test_a_state_round_trips_with_any_seed(seed):
    state = trained(seed, precision="fp16")
    like = pipeline.init_state(
        mlp_task(dropout=0.2, batchnorm=True, seed=1),
        state.optimizer,
        ema_decay=0.5,
        freeze=["0"],
        precision="fp16",
    )
    back = from_jax(jax.jit(lambda tree: tree)(to_jax(state)), like=like)
    assert_same(back, state)
    assert_same(pipeline.train_step(back, make_batch()), pipeline.train_step(state, make_batch()))


def test_the_seed_is_the_raw_jax_key_and_equal_frozen_weights_stay_shared():
    state = trained(7)
    tree = to_jax(state)
    np.testing.assert_array_equal(tree["rng"], jax.random.PRNGKey(7))
    back = from_jax({**tree, "rng": jax.random.key(9)}, like=state)
    assert back.rng == 9
    assert back.frozen["0.weight"] is state.frozen["0.weight"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: layer.update(weight=layer["weight"].T), r"params\.4\.weight is float32\[8, 3\]"),
        (lambda layer: layer.update(bias=layer["bias"].astype("bfloat16")), r"params\.4\.bias is bfloat16"),
        (
            lambda layer: layer.update(kernel=layer.pop("weight")),
            r"lacks params\.4\.weight.*no params\.4\.kernel",
        ),
        (lambda layer: layer.update(bias="zero"), r"params\.4\.bias is a str"),
        (lambda layer: layer.update(bias=jax.random.key(0)), r"params\.4\.bias is key.*key_data"),
        (lambda layer: layer["bias"].delete(), r"params\.4\.bias was donated"),
    ],
)
def test_a_wrong_shape_dtype_or_name_is_refused_by_name(change, message):
    state = trained()
    tree = to_jax(state)
    change(tree["params"]["4"])
    with pytest.raises(InputError, match=message):
        from_jax(tree, like=state)


def test_like_checks_a_plain_tree_too():
    like = {"a": {"b": torch.ones(2)}}
    with pytest.raises(InputError, match=r"a\.b is int32\[2\], not float32\[2\]"):
        from_jax({"a": {"b": jnp.ones(2, int)}}, like=like)
    with pytest.raises(InputError, match=r"Two arrays have the name a\.b"):
        from_jax({"a.b": jnp.ones(2), "a": {"b": jnp.ones(2)}}, like=like)


def test_the_tree_has_the_names_of_a_checkpoint_and_either_comes_back(tmp_path):
    state = trained(2**40)
    pipeline.save(tmp_path, state)
    stored = any_orbax.read_tree(tmp_path / "state")
    assert jax.tree.structure(stored) == jax.tree.structure(to_jax(state))
    assert_same(from_jax(stored, like=pytree.tree_map(torch.zeros_like, state)), state)


READER = """
import sys
sys.modules.update(torch=None, pipeline=None)  # Importing either now fails.
import orbax.checkpoint as ocp
tree = ocp.StandardCheckpointer().restore(sys.argv[1])
moment = tree["opt_state"]["mu"]["4"]["weight"]
print(int(tree["step"]), tree["params"]["4"]["bias"].dtype, moment.tobytes().hex())
"""


def test_plain_orbax_opens_a_checkpoint_without_torch_or_this_package(tmp_path):
    task = mlp_task()
    task.model.bfloat16()
    batch = {**make_batch(), "x": make_batch()["x"].bfloat16()}
    state, _ = pipeline.train_step(pipeline.init_state(task, optim.adam(0.1)), batch)
    pipeline.save(tmp_path, state)
    command = [sys.executable, "-I", "-c", READER, str(tmp_path / "state")]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    moment = state_tree.named_tensors(state)["opt_state.mu.4.weight"]
    assert printed.split() == ["1", "bfloat16", bytes(bits(moment)).hex()]
