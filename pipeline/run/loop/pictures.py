"""Draws examples and predictions, under names that cannot leave their folder."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import IterableDataset

from pipeline.core.batches import map_tensors, to_device
from pipeline.core.errors import InputError
from pipeline.core.state import TrainState
from pipeline.core.steps import eval_step
from pipeline.core.task import Batch
from pipeline.data import order
from pipeline.run.feed import loading


def spread_examples(split: Any, count: int) -> list[Any]:
    """A few examples from all over the split, the same on every call."""
    with order.generators_kept():
        if isinstance(split, IterableDataset):
            return list(itertools.islice(split, count))
        count = min(count, len(split))
        return [loading.read_example(split, place * len(split) // count) for place in range(count)]


def predict_records(
    state: TrainState, examples: list[Any], batch: Batch, ema: bool
) -> Sequence[Mapping[str, Any]]:
    assert state.task.predict_fn is not None
    outputs = map_tensors(lambda tensor: tensor.cpu(), eval_step(state, batch, ema=ema))
    records = state.task.predict_fn(examples, outputs)
    if len(records) != len(examples):
        raise InputError(f"predict_fn gave {len(records)} records for {len(examples)} examples.")
    return records


def predict_one(state: TrainState, example: Any, ema: bool) -> Mapping[str, Any]:
    batch = to_device(loading.encode(state, loading.collate(state.task, [example])), state.device)
    return predict_records(state, [example], batch, ema)[0]


def save_picture(picture: Image.Image, folder: Path, name: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    safe = re.sub(r"[^\w.-]+", "_", name).strip("._")[:60]
    picture.save(folder / f"{safe}.png", compress_level=3)
    return folder / f"{safe}.png"
