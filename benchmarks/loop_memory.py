"""Resident memory over a long run of the real command, with evaluation, logs and checkpoints.

python benchmarks/loop_memory.py --config=configs/sgg.py [more flags for main.py]
"""

import re
import subprocess
import sys
import tempfile

import psutil

STEPS, BASELINE_STEP = 20_000, 2_000


def main() -> None:
    settings = {
        "train.steps": STEPS,
        "train.log_every": 100,
        "train.eval_every": 500,
        "train.eval_every_epochs": 0,
    }
    settings["checkpoint.every"] = 500
    resident = {}
    with tempfile.TemporaryDirectory() as workdir:
        flags = [f"--workdir={workdir}", *(f"--config.{key}={value}" for key, value in settings.items())]
        run = psutil.Popen(
            [sys.executable, "-m", "pipeline", *flags, *sys.argv[1:]], stdout=subprocess.PIPE, text=True
        )
        for line in run.stdout:
            if progress := re.match(r"step (\d+)/", line):
                resident[int(progress[1])] = run.memory_info().rss / 2**20
        if run.wait():
            raise SystemExit("The run failed.")
    for step in range(BASELINE_STEP, max(resident) + 1, BASELINE_STEP):
        print(f"step {step:6}: {resident[step]:7.1f} MB")
    changes = [
        megabytes / resident[BASELINE_STEP] - 1
        for step, megabytes in resident.items()
        if step > BASELINE_STEP
    ]
    print(
        f"Against step {BASELINE_STEP}, read every 100 steps: from {min(changes):+.1%} to {max(changes):+.1%}"
    )


if __name__ == "__main__":
    main()
