"""What is counted from the training annotations: the frequency table, predicate priors and seen triplets."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.core.errors import InputError
from pipeline.core.saved_files import refuse_legacy_format
from pipeline.data import records
from pipeline.data.boxes import candidate_pairs
from pipeline.data.text import read_json
from pipeline.tasks.sgg.scenes import Scene, Vocabulary

MAX_TABLE_ENTRIES = 2**28
_DOUBTING_PAIRS = 3


class Statistics(nn.Module):
    """With no scenes it holds placeholders, for a checkpoint to fill."""

    frequency: Tensor
    """[classes, classes, predicates]: log(share of the predicate among such pairs + 0.001)."""
    log_prior: Tensor
    """[predicates]: log share of each predicate among the relations; the background's entry is unused."""
    inverses: Tensor | None
    """[predicates, predicates], if asked for: see `inverse_shares`."""

    def __init__(self, vocabulary: Vocabulary, scenes: Sequence[Scene] = (), inverses: bool = False) -> None:
        super().__init__()
        classes, predicates = map(len, vocabulary)
        if classes**2 * predicates > MAX_TABLE_ENTRIES:
            raise InputError(
                f"{classes - 1:,} classes and {predicates - 1:,} predicates need a frequency table of "
                f"more than {MAX_TABLE_ENTRIES:,} entries, the limit. Merge or remove rare ones."
            )
        counts = np.zeros((classes, classes, predicates), np.float32)
        counts[..., 0] = 1
        for scene in scenes:
            np.add.at(counts, tuple(scene.triplets.T), 1)
            overlapping = candidate_pairs(scene.boxes, overlap_only=True)
            subjects, objects = np.nonzero(overlapping if overlapping.any() else candidate_pairs(scene.boxes))
            np.add.at(counts[..., 0], (scene.labels[subjects], scene.labels[objects]), 1)
        totals = counts.sum((0, 1)) + 1
        self.register_buffer(
            "frequency", torch.from_numpy(np.log(counts / counts.sum(-1, keepdims=True) + 1e-3))
        )
        self.register_buffer("log_prior", torch.from_numpy(np.log(totals / totals[1:].sum())))
        self.register_buffer("inverses", inverse_shares(scenes, predicates) if inverses else None)


def inverse_shares(scenes: Iterable[Scene], predicates: int) -> Tensor:
    """[p, q]: among the pairs that are related both ways and have p, the share whose reverse has q.

    A row sums to less than 1, and to much less if it rests on few pairs. The background's is 0.
    """
    counts = np.zeros((predicates, predicates), np.float32)
    for scene in scenes:
        subjects, objects, labels = scene.relations.T
        opposite = (subjects[:, None] == objects) & (objects[:, None] == subjects) & (subjects != objects)
        forth, back = opposite.nonzero()
        np.add.at(counts, (labels[forth], labels[back]), 1)
    return torch.from_numpy(counts / (counts.sum(1, keepdims=True) + _DOUBTING_PAIRS))


def seen_triplets(scenes: Sequence[Scene]) -> list[list[int]]:
    """The distinct [subject label, object label, predicate] of the scenes."""
    return np.unique(np.concatenate([scene.triplets for scene in scenes]), axis=0).tolist()


def triplet_table(triplets: Sequence[Sequence[int]], vocabulary: Vocabulary) -> np.ndarray:
    """bool [classes, classes, predicates]: True at the triplets."""
    classes, predicates = map(len, vocabulary)
    table = np.zeros((classes, classes, predicates), bool)
    table[tuple(np.array(triplets, np.int64).reshape(-1, 3).T)] = True
    return table


def read_triplets(path: Path, vocabulary: Vocabulary) -> list[list[int]]:
    """A fixed list of [subject label, object label, predicate], from JSON or a saved tensor."""
    if path.suffix.lower() == ".json":
        rows = read_json(path)
    else:
        try:
            rows = torch.load(path, map_location="cpu", weights_only=True).tolist()
        except Exception as error:  # torch.load raises many kinds.
            refuse_legacy_format(path, error)
            raise InputError(f"config.data.zero_shot: {path} is neither JSON nor one saved tensor.") from None
    limits = len(vocabulary.classes), len(vocabulary.classes), len(vocabulary.predicates)
    triplets = []
    for position, row in enumerate(records.sequence(rows, str(path))):
        with records.located(f"{path}, row {position}"):
            values = records.sequence(row, "a triplet", 3)
            triplets.append(
                [records.index(value, "a label", n) for value, n in zip(values, limits, strict=True)]
            )
    return triplets
