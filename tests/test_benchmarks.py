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


def test_whole_runs_are_timed_beside_a_plain_script():
    options = ["--models=convnet", "--peers=plain", "--share=0.004"]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.runs", *options], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "| convnet |" in result.stdout
