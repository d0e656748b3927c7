"""The loop on a CUDA device."""

import pytest
import torch
import torch.distributed as dist

from pipeline import cli
from pipeline.core import block_exchange, parallel, shards
from pipeline.run.processes import exchange
from tests import recurrent
from tests.helpers import assert_close, assert_same
from tests.runs import TOY, flags, last_tensors, run_ranks, train

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "deterministic": True, "optim.ema_decay": 0.9, "optim.horizon": 12}
COMPARABLE = ON_GPU | {"model.dropout": 0.0, "optim.name": "sgd", "optim.weight_decay": 0.01}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_compiled_run_resumes_exactly(tmp_path, precision):
    settings = ON_GPU | {"precision": precision, "data.num_workers": 2}
    train(tmp_path / "whole", settings)
    train(tmp_path / "parts", settings | {"train.steps": 5})
    train(tmp_path / "parts", settings)
    assert_same(last_tensors(tmp_path / "parts"), last_tensors(tmp_path / "whole"))
    assert "Compiled in" in (tmp_path / "whole" / "log.txt").read_text()
    assert "runs uncompiled" not in (tmp_path / "whole" / "log.txt").read_text()


@pytest.mark.parametrize("get_config", [lambda: None, recurrent.get_config], ids=["toy", "recurrent"])
def test_a_run_moves_between_gpu_and_cpu(tmp_path, get_config):
    train(tmp_path / "moved", COMPARABLE | {"train.steps": 7}, get_config())
    train(tmp_path / "moved", COMPARABLE | {"device": "cpu", "compile": "off"}, get_config())
    train(tmp_path / "cpu", COMPARABLE | {"device": "cpu"}, get_config())
    assert_close(last_tensors(tmp_path / "moved"), last_tensors(tmp_path / "cpu"), atol=1e-5)


def share_one_gpu(arguments):
    dist.init_process_group("gloo")  # NCCL refuses two processes on one GPU.
    return cli.run(arguments)


def test_two_processes_on_one_gpu_match_one(tmp_path):
    # No sharding: Gloo's all-gather of CUDA tensors crashes.
    settings = COMPARABLE | {"device": "cuda:0", "parallel.sync_batchnorm": True}
    jobs = run_ranks(tmp_path, 2, share_one_gpu, [TOY, f"--workdir={tmp_path / 'two'}", *flags(settings)])
    assert "runs uncompiled" not in jobs[0].output
    train(tmp_path / "one", settings)
    assert_close(last_tensors(tmp_path / "two"), last_tensors(tmp_path / "one"), atol=1e-5)


def use_nccl_alone():
    dist.init_process_group("nccl")
    tensors = [
        torch.randn(3, 2, device="cuda"),
        torch.arange(4, device="cuda"),
        torch.ones(2, device="cuda") > 0,
    ]
    assert_same(parallel.sum_all(tensors[:2]), tensors[:2])
    assert_same(parallel.from_first(tensors), tensors)
    assert_same(shards.start_gather(tensors, [3, 4, 2], 1)(), tensors)
    assert_same(shards.start_sum(tensors[:2], tensors[:2], [3, 4], 1)(), tensors[:2])
    block_exchange.host_group_name()
    assert dist.get_backend(exchange.host_group()) == "gloo"
    dist.destroy_process_group()


def test_the_collectives_run_on_nccl(tmp_path):
    run_ranks(tmp_path, 1, use_nccl_alone, environments={0: {"NCCL_SOCKET_IFNAME": "lo"}})
