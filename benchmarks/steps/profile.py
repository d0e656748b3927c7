"""Where our step's time goes, by kind of operation, for a model of the benchmarks.

python -m benchmarks.steps.profile --data=DATA --model=narrow [--compile]
"""

import re
import time
from pathlib import Path

import torch
from absl import app, flags

from benchmarks.steps import ours
from benchmarks.workloads import MODELS, Workload
from pipeline.run.loop import allocator, compiling

DATA = flags.DEFINE_string("data", None, "The folder that holds sgg/vrd and the rest.")
MODEL = flags.DEFINE_enum("model", "narrow", list(MODELS), "The model to profile.")
COMPILE = flags.DEFINE_bool("compile", False, "Profiles the compiled step.")

KINDS = {
    "matrix products": r"aten::(mm|addmm|bmm|baddbmm)$",
    "convolutions": r"conv",
    "attention": r"attention",
    "recurrent layers": r"rnn|lstm|gru|recurrent",
    "the update": r"_fused_|_foreach_|purestep::(adam|sgd|global_norm)",
    "other library kernels": r"aten::",
    "generated kernels and Python": r"",
}


def main(_arguments: list[str]) -> None:
    workload = Workload(MODELS[MODEL.value], Path(DATA.value).absolute() if DATA.value else None)
    config = workload.config(("compile", "on" if COMPILE.value else "off"))
    state, batches = ours.start(config, workload.model.batches)
    step = compiling.donating_step(COMPILE.value)
    with allocator.keeping_freed_memory():
        for batch in batches:
            state, _ = step(state, batch)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            start = time.perf_counter()
            for batch in batches:
                state, _ = step(state, batch)
            total = time.perf_counter() - start
    seconds = dict.fromkeys(KINDS, 0.0)
    for event in profile.key_averages():
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, event.key))
        seconds[kind] += event.self_cpu_time_total / 1e6
    seconds[list(KINDS)[-1]] += total - sum(seconds.values())
    shares = ", ".join(f"{kind} {spent / total:.0%}" for kind, spent in seconds.items() if spent)
    print(f"{1000 * total / len(batches):.1f} ms a step under the profiler: {shares}")


if __name__ == "__main__":
    app.run(main)
