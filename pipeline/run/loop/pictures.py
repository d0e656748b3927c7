"""Draws examples and predictions, under names that cannot leave their folder."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from pipeline.core.batches import map_tensors
from pipeline.core.errors import InputError
from pipeline.core.state import TrainState
from pipeline.core.steps import eval_step
from pipeline.data import order, streams
from pipeline.run.feed import loading
from pipeline.run.feed.evaluation import EvalBatch, on_device


def spread_examples(split: Any, count: int) -> list[Any]:
    """A few examples from all over the split, the same on every call."""
    with order.generators_kept():
        if isinstance(split, IterableDataset):
            order.seed_generators("evaluation", "stream", 0)
            return list(itertools.islice(streams.fresh(split), count))
        count = min(count, len(split))
        return [loading.read_example(split, place * len(split) // count) for place in range(count)]


def predict_records(state: TrainState, item: EvalBatch, ema: bool) -> Sequence[Mapping[str, Any]]:
    assert state.task.predict_fn is not None
    examples = item.examples
    with order.generators_seeded("scoring", item.number):
        outputs = eval_step(state, item.batch, ema=ema, index=item.number)
        records = state.task.predict_fn(examples, map_tensors(Tensor.cpu, outputs))
    if len(records) != len(examples):
        raise InputError(f"predict_fn gave {len(records)} records for {len(examples)} examples.")
    return records


def predict_one(state: TrainState, example: Any, number: int, ema: bool) -> Mapping[str, Any]:
    with order.generators_seeded("evaluation", number):
        item = EvalBatch(number, [example], loading.collate(state.task, [example]))
    return predict_records(state, on_device(state, item), ema)[0]


def save_picture(picture: Image.Image, folder: Path, name: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    safe = re.sub(r"[^\w.-]+", "_", name).strip("._")[:60]
    picture.save(folder / f"{safe}.png", compress_level=3)
    return folder / f"{safe}.png"
