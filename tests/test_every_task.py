"""What every shipped task must do. A new task is tested here by being in `pipeline.tasks`."""

import pytest

from pipeline import cli, tasks
from tests.helpers import assert_close
from tests.runs import flags, last_tensors, rows, run_ranks

SHORT_AND_COMPARABLE = {
    "device": "cpu",
    "train.steps": 2,  # Over more, rounding tips a ReLU on a page's blank paper, and gradients jump.
    "train.accum_steps": 2,
    "data.batch_size": 6,
    "model.dropout": 0.0,
    "optim.name": "sgd",
    "optim.warmup_steps": 0,
    "parallel.sync_batchnorm": True,
    "parallel.shard_optimizer": True,
    "log.tensorboard": False,
    "log.pictures": 0,
}


@pytest.mark.parametrize("name", tasks.names())
def test_two_processes_match_one(tmp_path, name):
    def command(folder):
        return [f"--config={name}", f"--workdir={tmp_path / folder}", *flags(SHORT_AND_COMPARABLE)]

    cache = {"PURESTEP_CACHE": str(tmp_path / "shared-cache")}
    run_ranks(tmp_path, 2, cli.run, command("two"), environments={0: cache, 1: cache})
    assert cli.run(command("one")) == 0
    two, one = (last_tensors(tmp_path / folder) for folder in ("two", "one"))
    assert_close(two, one, atol=1e-4)  # The momentum holds whole gradients.
    assert_close(*({name: run[name] for name in one if "trace" not in name} for run in (two, one)), atol=1e-5)
    assert rows(tmp_path / "two", "train") == [
        pytest.approx(row, abs=1e-3) for row in rows(tmp_path / "one", "train")
    ]
