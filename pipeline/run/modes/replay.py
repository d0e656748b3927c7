"""`--mode=replay`: repeats a dumped step, and names the operation that first went non-finite."""

import contextlib
import dataclasses
import logging
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict
from safetensors.torch import load_file
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.core import filling
from pipeline.core.batch_plan import BatchPlan
from pipeline.core.batches import map_tensors
from pipeline.core.errors import InputError, listed
from pipeline.core.gradients import compute_grads
from pipeline.core.parallel import DataParallel
from pipeline.core.state import TrainState
from pipeline.core.steps import one_step
from pipeline.core.task import Batch, Request
from pipeline.data import order
from pipeline.run.feed import loading
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.training import training_batches
from pipeline.run.loop import divergence, solver
from pipeline.run.loop.durations import Calendar
from pipeline.run.modes.context import run_context
from pipeline.run.store import records, storage
from pipeline.run.store.rundir import RunDir

log = logging.getLogger(__name__)

# These make infinities on purpose, as in attention masks, or leave memory unset.
_FILLS = ("empty", "full", "fill", "scalar_tensor", "lift_fresh")


class _FirstFault(TorchDispatchMode):
    """Notes the first forward operations that make a NaN, and an infinity, out of inputs without one."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[str, str] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = _kinds((args, kwargs))
        result = func(*args, **(kwargs or {}))
        if torch._C._current_graph_task_id() == -1 and not any(word in func.__name__ for word in _FILLS):
            for kind in _kinds(result) - before - self.found.keys():
                library = str(Path(torch.__file__).parent)
                frame = [f for f in traceback.extract_stack()[:-1] if not f.filename.startswith(library)][-1]
                self.found[kind] = (
                    f"{func} first gave {kind}, at {frame.filename}:{frame.lineno}: {frame.line}"
                )
        return result


def _kinds(tree: Any) -> set[str]:
    floats = [
        leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_floating_point()
    ]
    tests = {"NaN": torch.isnan, "an infinity": torch.isinf}
    return {kind for kind, test in tests.items() if any(test(leaf).any() for leaf in floats)}


def replay(config: ConfigDict, workdir: Path) -> list[str]:
    """Returns the findings, which it also prints. The batches of all processes are replayed in this one."""
    run = RunDir(workdir)
    folder = run.dump
    files = sorted(folder.glob("batch_*.safetensors"), key=lambda path: int(path.stem.partition("_")[2]))
    if not files:
        raise InputError(f"{workdir} has no dump: a run leaves one when it stops after guard.max_bad_steps.")
    with run_context(config, run) as context:
        config = context.config
        task = context.build_task(Request("train"))
        optimizer = solver.optimizer_for(
            task, config, records.read_record(run)["horizon"], Calendar.of(config, task)
        )
        filling.expect_checkpoint(task.model)
        state = storage.restore(
            folder, solver.first_state(config, task, optimizer, context.device, DataParallel())
        )
        loading.prepare(state)
        step, findings = int(state.step), []
        # The dump holds tensors only; the tree around them is that of a freshly loaded batch.
        with contextlib.closing(training_batches(state, Feed.of(config), range(step, step + 1))) as batches:
            template = next(batches)
        for rank, file in enumerate(files):
            lines = _examine(
                _as_rank(state, rank, len(files)), _fill(template, load_file(file, str(state.device)))
            )
            findings += [f"Rank {rank}: {line}" if len(files) > 1 else line for line in lines]
        log.info("Step %d, replayed:\n  %s", step + 1, "\n  ".join(findings))
        return findings


def _fill(template: Batch, tensors: dict[str, Tensor]) -> Batch:
    ordered = iter([tensors[name] for name in divergence.named_leaves(template)])
    return pytree.tree_map_only(Tensor, lambda _: next(ordered), template)


def _as_rank(state: TrainState, rank: int, size: int) -> TrainState:
    """The state with that rank's randomness and rows of the carry, but nobody to talk to."""
    carry = map_tensors(
        lambda rows: BatchPlan(len(rows), state.settings.accum_steps, DataParallel(rank, size)).own_rows(
            rows
        ),
        state.carry,
    )
    return state.replace(
        carry=carry, settings=dataclasses.replace(state.settings, parallel=DataParallel(rank, 1))
    )


def _repeat(state: TrainState, batch: Batch) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
    """The step's gradients and metrics. A task's own step keeps its gradients to itself."""
    with order.generators_seeded("step", int(state.rng), int(state.step), state.settings.parallel.rank):
        if state.task.step_fn:
            return {}, one_step(state.task.step_fn)(state, batch)[1]
        grads, aux = compute_grads(state, batch)
    return grads, aux["metrics"]


def _examine(state: TrainState, batch: Batch) -> list[str]:
    inputs = {**divergence.named_leaves(batch), **state.params}
    faulty = [name for name, tensor in inputs.items() if _kinds(tensor)]
    findings = [f"Not finite before the step: {listed(faulty)}."] if faulty else []
    with _FirstFault() as forward:
        grads, metrics = _repeat(state, batch)
    terms = ", ".join(f"{name} {float(value):.4g}" for name, value in metrics.items())
    if not _kinds((grads, metrics)):
        return [*findings, f"The loss and the gradients are finite: {terms}."]
    findings += [f"Forward: {text}" for text in forward.found.values()]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with torch.autograd.set_detect_anomaly(True):
                _repeat(state, batch)
        except RuntimeError as error:
            findings.append(f"Backward: {error}{_forward_call(caught)}")
    bad = [name for name, grad in grads.items() if _kinds(grad)]
    gradients = f" Gradients that are not finite: {listed(bad) or 'none'}." if grads else ""
    return [*findings, f"Values: {terms}.{gradients}"]


def _forward_call(caught: list[warnings.WarningMessage]) -> str:
    """The innermost line outside torch in the forward traceback that anomaly detection reports."""
    lines = "\n".join(str(warning.message) for warning in caught).splitlines()
    library = str(Path(torch.__file__).parent)
    places = [
        i for i, line in enumerate(lines[:-1]) if line.lstrip().startswith("File ") and library not in line
    ]
    return (
        f" Its forward call: {lines[places[-1]].strip()}: {lines[places[-1] + 1].strip()}" if places else ""
    )
