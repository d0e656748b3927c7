import jax
import jax.numpy as jnp
import optax
import pytest
import torch

import pipeline
from pipeline import InputError, from_jax, optim, to_jax
from pipeline.core.batches import to_device
from tests.helpers import assert_close, assert_same, classify, make_batch, mlp, mlp_task, run_steps

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.fixture
def jax_gpu():
    to_jax(torch.ones(1))  # Starts JAX as a user's first call does, without its claim on the memory.
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no CUDA backend")
    return jax.devices()[0]


def cuda_batches(count):
    return [to_device(make_batch(seed), CUDA) for seed in range(count)]


def test_cuda_tensors_are_refused_when_jax_has_only_the_cpu():
    to_jax(torch.ones(1))
    if jax.default_backend() != "cpu":
        pytest.skip("JAX has a CUDA backend")
    with pytest.raises(InputError, match=r"x is on cuda:0, but JAX has only the CPU"):
        to_jax({"x": torch.ones(1, device=CUDA)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int64])
def test_arrays_stay_on_their_device(jax_gpu, dtype):
    tensor = (torch.randn(33, 65, device=CUDA) * 100).to(dtype)
    tree = {"whole": tensor, "transposed": tensor.T, "offset": tensor.flatten()[1:], "host": tensor.cpu()}
    for copy in (True, False):
        converted = to_jax(tree, copy=copy)
        assert converted["whole"].devices() == {jax_gpu}
        assert from_jax(converted)["transposed"].device == CUDA
        assert not from_jax(converted)["host"].is_cuda
        assert_same(from_jax(jax.tree.map(jnp.copy, converted), like=tree), tree)


def test_gpu_memory_is_shared_only_on_request_and_is_not_claimed(jax_gpu):
    tensor = torch.zeros(2**20, device=CUDA)
    copied = to_jax(tensor)
    assert to_jax(tensor, copy=False).unsafe_buffer_pointer() == tensor.data_ptr()
    tensor.add_(1)
    assert not copied.any()
    assert from_jax(copied, copy=False).data_ptr() == copied.unsafe_buffer_pointer()
    assert jax_gpu.memory_stats()["pool_bytes"] < torch.cuda.mem_get_info()[1] / 4


def test_a_gpu_state_goes_through_a_jitted_function_and_optax(jax_gpu):
    state = pipeline.init_state(mlp_task(batchnorm=True), optim.adam(0.1), 2**40, device=CUDA)
    state, _ = run_steps(state, cuda_batches(2))
    tree = jax.jit(lambda tree: tree)(to_jax(state))
    assert_same(from_jax(tree, like=state), state)
    opt_state = pipeline.to_optax(state, optax.adam(0.1).init(pipeline.to_flax(state)["params"]))
    assert opt_state[0].mu["0"]["kernel"].devices() == {jax_gpu}
    assert_same(pipeline.from_optax(opt_state, state), state)


def test_an_optax_loss_trains_in_a_compiled_gpu_step(jax_gpu):
    cross_entropy = pipeline.wrap_jax(optax.softmax_cross_entropy_with_integer_labels)
    losses = lambda model, batch: cross_entropy(model(batch["x"]), batch["y"]).mean(), classify
    ours, plain = (
        pipeline.init_state(pipeline.Task(mlp(), fn), optim.sgd(0.3), device=CUDA) for fn in losses
    )
    step = pipeline.jit(pipeline.train_step, donate=True)
    assert_close(run_steps(ours, cuda_batches(6), step), run_steps(plain, cuda_batches(6)), atol=1e-4)
    assert step.fallback is None
