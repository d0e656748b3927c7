"""Where our step's time goes, by kind of operation, for a model of `benchmarks.peers`.

python -m benchmarks.profile_step --data=DATA --model=narrow [--compile]
"""

import re
import time
from pathlib import Path

import torch
from absl import app, flags, logging

from benchmarks.peers import ours, workloads
from benchmarks.peers.workloads import MODELS, Workload
from pipeline.run.loop import allocator

DATA = flags.DEFINE_string("data", None, "The folder that holds sgg/vrd and the rest.", required=True)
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
    logging.set_verbosity(logging.WARNING)
    workload = Workload(MODELS[MODEL.value], Path(DATA.value).absolute(), (), rounds=1)
    config = workload.config(COMPILE.value)
    encoder = workloads.build(config)[1]
    batches = workloads.load_batches(encoder, config, workload.model.batches, bucketed=COMPILE.value)
    state, step = ours.start(workload, config, encoder)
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
