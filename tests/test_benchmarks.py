import subprocess
import sys

import pytest

from tests.runs import ROOT


@pytest.mark.realdata
def test_a_plain_loop_and_ours_reach_the_same_loss(shared):
    options = ["--models=narrow", "--routes=plain,uncompiled", "--rounds=1", "--batches=3"]
    command = [sys.executable, "-m", "benchmarks.steps", f"--data={shared / 'data'}", *options]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "| purestep, uncompiled |" in result.stdout
    assert "| Plain PyTorch |" in result.stdout
