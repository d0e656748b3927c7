"""What a run will need: memory, graphs and cache. A step is taken on tensors without values."""

import contextlib
import dataclasses
import logging
import shutil
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import IterableDataset

from pipeline.core import modes, optim
from pipeline.core.batches import map_tensors
from pipeline.core.errors import InputError
from pipeline.core.gradients import compute_grads
from pipeline.core.parallel import DataParallel
from pipeline.core.state import TrainState
from pipeline.core.task import Batch, Table, Task
from pipeline.data.cache import cache_folder
from pipeline.data.order import POOL_BATCHES
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.training import sampled_parts, training_batches
from pipeline.run.loop import solver
from pipeline.run.loop.durations import Calendar

log = logging.getLogger(__name__)

Row = tuple[str, str]
_TITLE, _COLUMNS = "Needs of one process", ["what", "estimate"]
_META = torch.device("meta")


def needs(config: ConfigDict, task: Task) -> tuple[Table, list[str]]:
    """The needs of one process, and warnings."""
    calendar, fake = Calendar.of(config, task), FakeTensorMode(allow_non_fake_inputs=True)
    if calendar.batches_per_epoch is None and not config.train.steps:
        return Table(_TITLE, _COLUMNS, [("all", "unknown, as a stream needs config.train.steps")]), []
    steps = calendar.total_steps(config)
    optimizer = solver.optimizer_for(task, config, config.optim.horizon or steps, calendar)
    with _on_meta(task.model):
        try:
            state, warnings = solver.first_state(config, task, optimizer, _META, DataParallel()), []
        except (InputError, NotImplementedError) as error:
            state = solver.first_state(config, task, optim.sgd(0.0), _META, DataParallel())
            warnings = [f"The optimizer's state is not counted, as it cannot be made without values: {error}"]
    with fake:  # Autocast and the choice of kernels go by the device, so the tensors must claim a real one.
        state = map_tensors(lambda x: torch.empty_like(x, device="cpu") if x.is_meta else x, state)
    trained, frozen = (
        sum(weight.numel() for name, weight in task.model.named_parameters() if name in part)
        for part in (state.params, state.frozen)
    )
    rows = [
        ("parameters", f"{trained:,} trained, {frozen:,} frozen"),
        ("weights and optimizer", _size(_bytes_of(state))),
        *_step_rows(state, config, fake, steps),
    ]
    if task.cache_fn:
        row, more = _cache_row(task.cache_fn(task.model), config.data.cache_dir, config.data.cache_gb)
        rows.append(row)
        warnings += more
    return Table(_TITLE, _COLUMNS, rows), warnings


@contextlib.contextmanager
def _on_meta(model: nn.Module) -> Iterator[None]:
    """Inside, the model's weights are on the meta device. Tied ones stay tied."""
    places = [
        (module, name, weight)
        for module in model.modules()
        for members in (module.named_parameters, module.named_buffers)
        for name, weight in members(recurse=False, remove_duplicate=False)
    ]
    empty: dict[Tensor, Tensor] = {
        weight: nn.Parameter(weight.to("meta"), weight.requires_grad) for weight in model.parameters()
    }
    try:
        for module, name, weight in places:
            setattr(module, name, empty.setdefault(weight, weight.to("meta")))
        yield
    finally:
        for module, name, weight in places:
            setattr(module, name, weight)


def _step_rows(state: TrainState, config: ConfigDict, fake: FakeTensorMode, steps: int) -> list[Row]:
    feed, task = Feed.of(config, DataParallel()), state.task
    if task.step_fn:
        return [("step", "not estimated for a task with its own step")]
    # Batches are grouped by size within a pool, so one pool shows the usual shapes.
    steps = min(steps, POOL_BATCHES)
    try:
        shapes, largest = set(), None
        for batch in _batches(state, feed, steps):
            shapes.add(_shapes(batch))
            largest = batch if _bytes_of(batch) > _bytes_of(largest) else largest
        peak = _step_bytes(state, largest, fake)
    except Exception as error:  # A model may need values in many ways, such as to choose a branch.
        log.debug("The step cannot be taken without values.", exc_info=True)
        return [("step", f"unknown, as it cannot be taken without values ({type(error).__name__})")]
    examples = f"{feed.plan.largest_share} example(s) at a time, in {config.precision}"
    return [
        ("batch, activations and gradients", f"{_size(peak)} for {examples}"),
        ("device memory", f"{_size(_bytes_of(state) + peak)}, uncompiled"),
        (
            "graphs to compile",
            f"{len(shapes)} in the first {steps} steps" if feed.plan.may_compile else "none",
        ),
    ]


def _batches(state: TrainState, feed: Feed, steps: int) -> Iterator[Batch]:
    """The first steps' batches. Encoding is slow even without values, so of those alike only one is taken."""
    task, bucketed, spans = state.task, feed.plan.may_compile, [range(steps)]
    if task.encode_fn and not task.recurrence and not isinstance(task.splits["train"], IterableDataset):
        if bucketed and task.bucket_fn:
            task = dataclasses.replace(task, collate_fn=task.bucket_fn)
        alike = {
            # A list holds what `encode_fn` has yet to turn into tensors, such as clips of any length.
            _shapes(tuple(parts), is_leaf=lambda node: isinstance(node, list)): range(step, step + 1)
            for step, parts in enumerate(sampled_parts(task, feed, range(steps)))
        }
        spans = list(alike.values())
    for span in spans:
        yield from training_batches(state, feed, span, bucketed=bucketed)


def _shapes(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[torch.Size, ...]:
    return tuple(leaf.shape for leaf in pytree.tree_leaves(tree, is_leaf) if isinstance(leaf, Tensor))


def _step_bytes(state: TrainState, batch: Batch, fake: FakeTensorMode) -> int:
    batch = map_tensors(
        lambda tensor: tensor if fake.is_our_fake(tensor) else fake.from_tensor(tensor), batch
    )
    with fake, _PeakMemory((state, batch)) as memory, _fused_attention(), modes.tracing():
        compute_grads(state, batch)
    return _bytes_of(batch) + memory.peak


class _PeakMemory(TorchDispatchMode):
    """The most bytes that the results of operations hold at one time."""

    def __init__(self, given: Any) -> None:
        super().__init__()
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in _tensors(given))
        self._live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (tensor.untyped_storage() for tensor in _tensors(result)):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)


def _fused_attention() -> contextlib.AbstractContextManager[Any]:
    """A GPU's attention never stores its scores. A CPU's does with dropout, which is therefore left out.

    A TorchFunctionMode would miss the calls that activation checkpointing makes in the backward pass.
    """
    attention: Any = F.scaled_dot_product_attention

    def without_dropout(*args: Any, **kwargs: Any) -> Tensor:
        named = dict(zip(("dropout_p", "is_causal"), args[4:], strict=False)) | kwargs
        return attention(*args[:4], **named | {"dropout_p": 0.0})

    return mock.patch.object(F, "scaled_dot_product_attention", without_dropout)


def _cache_row(needed: int, cache_dir: str, budget_gb: float) -> tuple[Row, list[str]]:
    folder, budget = cache_folder(cache_dir).absolute(), round(budget_gb * 1e9)
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    warnings = []
    if 0 < budget < needed:
        warnings.append(
            f"config.data.cache_gb={budget_gb:g} holds {budget / needed:.0%} of the features. The others are "
            "computed again at each visit."
        )
    if min(needed, budget) > free:
        warnings.append(
            f"The feature cache can fill the disk of {folder}. Lower config.data.cache_gb, or set "
            "config.data.cache_dir to a larger disk."
        )
    return (
        "feature cache",
        f"{_size(needed)}; the budget is {_size(budget)}, and {_size(free)} are free",
    ), warnings


def _tensors(tree: Any) -> Iterator[Tensor]:
    return (leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor))


def _bytes_of(tree: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(tree))


def _size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
