"""Batches: each row is start, prompt, audio, prompt and answer without gaps, padded on the right.

tokens         [rows, length]   the input; 0 where audio or padding stands
audio_start    [rows]           where the audio tokens begin
audio_length   [rows]
prompt_length  [rows]           all that comes before the answer; 0 in a padding row
answer         [rows, answers]  the targets, with the end token
answer_mask    [rows, answers]
frame_mask     [rows, frames]   True for each clip's own encoder frames
samples        [rows]           each clip's length, before it was cut or filled with silence
waves          a list of [samples], which `FeatureStore.encode` replaces by `frames` and `inputs`
asked          outside training, each row's utterance, for the baselines
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.order import Order
from pipeline.data.padding import Buckets, choose_buckets
from pipeline.tasks.speech.examples import Example
from pipeline.tasks.speech.framing import MAX_FRAMES

Batch = dict[str, Any]
_SIMULATED_BATCHES = 256


def collate(examples: Sequence[Example], buckets: Buckets | None = None) -> Batch:
    # The end token is only ever a target.
    rows = [[*one.before, *[0] * one.audio_tokens, *one.after, *one.answer[:-1]] for one in examples]
    answers = [one.answer for one in examples]
    shape: Sequence[int] = (
        max(one.frames for one in examples),
        max(1, *map(len, answers)),
        max(map(len, rows)),
    )
    frames, answer_length, length = buckets.fit(*shape) if buckets else shape
    batch = {
        "tokens": _padded(rows, length),
        "audio_start": torch.tensor([len(one.before) for one in examples]),
        "audio_length": torch.tensor([one.audio_tokens for one in examples]),
        "prompt_length": torch.tensor([one.prompt_length for one in examples]),
        "answer": _padded(answers, answer_length),
        "answer_mask": _mask([len(answer) for answer in answers], answer_length),
        "frame_mask": _mask([one.frames for one in examples], min(frames, MAX_FRAMES)),
        "samples": torch.tensor([one.utterance.samples for one in examples]),
        "waves": [one.wave for one in examples],
    }
    if examples[0].training:
        return batch
    return {**batch, "asked": [one.utterance for one in examples]}


def lengths_of(sizes: np.ndarray) -> np.ndarray:
    """Each example's row length, from `SpeechDataset.measure`."""
    return sizes[:, 2] + sizes[:, 1] - 1


def sizes_with_drafts(sizes: np.ndarray, marks: int) -> np.ndarray:
    """`sizes` with room in each prompt for a draft as long as the answer, and for its `marks` tokens."""
    return np.column_stack([sizes[:, :2], sizes[:, 2] + sizes[:, 1] - 1 + marks])


def plan_buckets(sizes: np.ndarray, batch_size: int, count: int) -> Buckets:
    """Shapes (frames, answers, length) for batches that the loop has grouped by length."""
    lengths = lengths_of(sizes)
    table = np.column_stack([sizes[:, :2], lengths])
    order = Order(len(table), batch_size, seed=0, sizes=lengths)  # type: ignore[arg-type]
    largest = [table[order.batch(number)].max(0) for number in range(_SIMULATED_BATCHES)]
    return choose_buckets(np.array([*largest, table.max(0)]), count, multiple=1)


def _padded(rows: Sequence[list[int]], length: int) -> Tensor:
    return torch.tensor([row + [0] * (length - len(row)) for row in rows])


def _mask(counts: Sequence[int], length: int) -> Tensor:
    return torch.arange(length) < torch.tensor(counts)[:, None]
