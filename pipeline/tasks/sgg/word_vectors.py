"""Starting the label embeddings from word vectors in GloVe's text format."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.records import Tally
from pipeline.data.text import read_lines


def start_from_word_vectors(model: nn.Module, path: Path, classes: Sequence[str], width: int) -> list[str]:
    """Sets each class's embeddings to the mean vector of its words. Returns notes for the user."""
    words = [re.findall(r"[^\W_]+", name.lower()) for name in classes]
    vectors = _read_vectors(path, {word for name in words[1:] for word in name}, width)
    tables = [module for name, module in model.named_modules() if name.endswith("label_embedding")]
    tally = Tally()
    for label in range(1, len(classes)):
        known = [vectors[word] for word in words[label] if word in vectors]
        if not known:
            tally.add(
                f"Classes with no word in {path.name}, whose embeddings start at random", classes[label]
            )
            continue
        for table in tables:
            # The ensemble's table holds a vector for each member.
            table.get_parameter("weight").data[label].view(-1, width)[:] = torch.stack(known).mean(0)
    return tally.lines()


def _read_vectors(path: Path, wanted: set[str], width: int) -> dict[str, Tensor]:
    vectors = {}
    for number, line in read_lines(path):
        word = line.split(maxsplit=1)[0]
        if word in wanted and word not in vectors:
            values = line.split()[1:]
            with records.located(f"{path}, line {number}"):
                if len(values) != width:
                    raise InputError(
                        f"{word!r} has {len(values)} values, but config.model.embed_dim is {width}."
                    )
                vectors[word] = torch.tensor(records.numbers(values, "the vector"))
    return vectors
