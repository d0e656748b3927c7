"""A task: a model and a record of plain functions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from pipeline.core.errors import InputError

if TYPE_CHECKING:
    from pipeline.core.batch_plan import BatchPlan

Batch = Any
"""Any tree of tensors."""


@dataclass(frozen=True)
class Loss:
    """What `loss_fn` returns when a scalar or a dict of terms is not enough.

    A term or metric that `Task.count_fn` counts is a sum; any other is a mean over the examples.
    """

    terms: Tensor | Mapping[str, Tensor]
    """Scalars that add up to the loss."""
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    """Scalars that are only logged."""
    carry: Any = None
    """The recurrent state after this window."""


@dataclass(frozen=True)
class Recurrence:
    """Truncated back-propagation. With it, the loss is `loss_fn(model, batch, carry) -> Loss`."""

    init_fn: Callable[[int], Any]
    """Number of rows -> the carry at a sequence's start, a tree of [rows, ...] tensors."""
    starts_fn: Callable[[Batch], Tensor]
    """Batch -> bool [rows] or []: True where this window begins a sequence."""
    windows: int = 1
    """Steps that the loop takes on each collated batch of sequences."""
    window_fn: Callable[[Batch, int], Batch] | None = None
    """(batch of sequences, window index) -> the batch for that step."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | int | float]]


@dataclass(frozen=True)
class Scores:
    """The result of one split. A metric that the split leaves undefined is NaN, never absent."""

    metrics: Mapping[str, float]
    tables: Sequence[Table] = ()
    records: Sequence[Mapping[str, Any]] = ()
    """JSON for each example. The final scores and eval write it to records/<split>.jsonl."""


@dataclass(frozen=True)
class Audio:
    samples: Any
    """A mono waveform in [-1, 1], as an array or a tensor."""
    rate: int


@dataclass(frozen=True)
class Hook:
    """A function that the loop calls after every `every` steps, before their evaluation and checkpoint."""

    fn: Callable[[Any, Callable[..., None]], Any]
    """(state, log) -> a new state, or None. `log(name, value)` takes numbers, pictures and text.
    It runs on every process. The next step overwrites the state's tensors, so clone those that you keep."""
    every: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.every, int) or self.every < 1:
            raise InputError(f"A hook's `every` must be a number of steps, 1 or more, not {self.every!r}.")


@dataclass(frozen=True)
class Request:
    """What a task is built for. A builder gets it if it takes a second argument."""

    mode: Literal["train", "check", "eval", "predict", "export"] = "train"
    assets: Mapping[str, Any] | None = None
    """`Task.assets` of the run being opened. When given, the training data must not be needed."""
    data: Path | None = None
    """`--data`. Eval reads it in place of `data.root`; predict offers it as the split "predict"."""
    split: str = ""
    """In eval: "val", "test", or "all" for a split of that name that holds every labelled example."""
    plan: "BatchPlan | None" = None
    """How a batch is shared among micro-batches and processes. The loop always gives it."""
    device: torch.device | None = None
    """Where this process computes, for a network that the builder runs itself."""


@dataclass(frozen=True, eq=False)
class Task:
    """A model and a loss. Everything else is optional.

    Functions that take `model` get it with the state's weights in place, and may call any method.
    Name patterns are shell globs over dotted names; a module's name covers all that is under it.
    """

    model: nn.Module
    loss_fn: Callable[..., Tensor | Mapping[str, Tensor] | Loss]
    """(model, batch) -> a mean over examples, a dict of terms, or a `Loss`."""

    _: KW_ONLY

    # Used by the steps.
    count_fn: Callable[[Batch], Mapping[str, Tensor]] | None = None
    """Batch -> the count that divides each summed term. "examples" replaces the leading axis's size."""
    eval_fn: Callable[[Any, Batch], Any] | None = None
    """(model, batch) -> what `eval_step` returns. By default, the loss and its terms."""
    empty_fn: Callable[[Batch], Tensor] | None = None
    """Batch -> bool [examples]: True for an example with no target."""
    recurrence: Recurrence | None = None
    freeze: Sequence[str] = ()
    """Patterns of parts that never train and stay in eval mode."""
    mutable: Sequence[str] = ()
    """Patterns of weights that the model itself overwrites, such as a teacher's. They get no gradient,
    and are kept in `state.buffers`."""
    step_fn: Callable[[Any, Batch], tuple[Any, dict[str, Tensor]]] | None = None
    """A pure (state, batch) -> (state, metrics) in place of `train_step`. One call is one step."""
    optimizer_fn: Callable[[int], Any] | None = None
    """Total steps -> an optimizer, in place of the rule and the schedule of `config.optim`."""

    # Used by the loop to load data.
    splits: Mapping[str, Any] = field(default_factory=dict)
    """Data sets named "train", "val" (or several "val/NAME") and "test". An example may draw from the
    global generators of torch, NumPy and `random`: the loop seeds them for each visit."""
    collate_fn: Callable[[list[Any]], Batch] | None = None
    """Examples -> a batch, in a worker process. By default, torch's. In training, a keyword-only `sizes` is
    given the `Task.sizes` of the whole update's examples, so that all its parts can agree on one shape."""
    eval_collate_fn: Callable[[list[Any]], Batch] | None = None
    """Replaces `collate_fn` outside training, such as to leave mixup out."""
    bucket_fn: Callable[[list[Any]], Batch] | None = None
    """Replaces `collate_fn` for a compiled step's training batches, and pads them to a few shapes."""
    sizes: Sequence[int] | None = None
    """A size for each training example; batches then hold examples of similar size."""
    sample_weights: Sequence[float] | Tensor | None = None
    """A weight for each training example. Examples are then drawn in proportion, with replacement."""
    prepare_fn: Callable[[Any], None] | None = None
    """(model), once, with the run's weights on its device, before any example is loaded."""
    encode_fn: Callable[[Any, Batch], Batch] | None = None
    """(model, collated batch on the CPU) -> the step's batch. It runs in the training process, in eval
    mode, without gradients and outside the compiled step: the place for a frozen, cached stage."""
    cache_fn: Callable[[Any], int] | None = None
    """(model, whose weights have no values) -> the bytes that its cache needs for all splits."""
    align_fn: Callable[[Sequence[Batch]], Sequence[Batch]] | None = None
    """Pads a compiled step's micro-batches to the same shapes, so that accumulation needs few graphs."""

    # Used by the loop to score and show.
    quick_eval_fn: Callable[[Any, Batch], Any] | None = None
    """Replaces `eval_fn` in the validations during training, but not for the final scores."""
    score_fn: Callable[..., Mapping[str, Any]] | None = None
    """(batch, outputs of `eval_step`) -> totals. Over batches, numbers and arrays add and lists join.
    A keyword-only `examples` is given the list that the batch was collated from."""
    summarize_fn: Callable[[Mapping[str, Any]], Scores | Mapping[str, float]] | None = None
    """Totals (tensors as NumPy arrays) -> metrics. By default, each total's sum per example."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """torchmetrics objects by name. Fresh copies are updated with each batch of a split."""
    metric_inputs_fn: Callable[[Batch, Any], Any] | None = None
    """(batch, outputs of `eval_step`) -> the arguments of their `update`. By default, the outputs."""
    baselines: Mapping[str, Callable[[Any, Batch], Any]] = field(default_factory=dict)
    """Stand-ins for `eval_fn`, scored at the end and shown beside the model."""
    headline: Sequence[str] = ()
    """The metrics that a one-line report shows."""
    units: str = ""
    """A sentence on the scale of the metrics, shown under the table of results."""
    hooks: Sequence[Hook] = ()
    writers: Sequence[Callable[[Path], Any]] = ()
    """Run directory -> a `Writer`, which gets all that TensorBoard gets. Only rank 0 makes them."""
    predict_fn: Callable[[list[Any], Any], Sequence[Mapping[str, Any]]] | None = None
    """(examples, outputs of `eval_step`) -> one JSON record for each example; its "id" names its picture."""
    draw_fn: Callable[[Any, Mapping[str, Any] | None], Any] | None = None
    """(example, its record, or None for its labels) -> a PIL image."""
    show_fn: Callable[[Any, Mapping[str, Any]], Mapping[str, str | Audio]] | None = None
    """(validation example, its record) -> named text and sound for TensorBoard."""
    entries_fn: Callable[[Mapping[str, Any]], Sequence[Mapping[str, Any]]] | None = None
    """Record -> what stands for it in predictions.json, such as an entry for each box."""
    files_fn: Callable[[Mapping[str, Any]], Mapping[str, str | Callable[[Path], None]]] | None = None
    """Record -> file name -> text, or a function that writes to a path. Predict puts them under files/."""
    preview_fn: Callable[[Iterator[Any], Path], None] | None = None
    """(the training examples, read on demand; a folder) writes what `--mode=check` shows besides pictures."""

    # Kept with the run.
    assets: Mapping[str, Any] = field(default_factory=dict)
    """JSON of all that was derived from the training data and is not a weight, such as vocabularies."""
    data_id: str = ""
    """A digest of the annotations' content, not their path. By default, of a sample of the examples."""
    data_files: Sequence[Path] = ()
    """The files that the examples are read from, in a fixed order. A run knows them by content."""
    notes: Sequence[str] = ()
    """Lines for the user: what was read, and what was dropped, cut or guessed."""
    pretrained: Sequence[str] = ()
    """Patterns of weights that the builder loads by name. Frozen ones are checked, not stored."""
    label_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    """Weight name -> axis -> the key in `assets` of the label names along that axis, for `init_from`."""
    statistics: Sequence[str] = ()
    """Patterns of weights counted from the training data. With other labels, `init_from` keeps the new."""
