"""IOB tags: from spans to a tag for each character, and back."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.tasks.kie.documents import Span


def tag_names(entities: Sequence[str]) -> list[str]:
    """With n entities, entity e has the tags e (B) and n + e (I), and O is 2n."""
    return [*(f"{prefix}-{entity}" for prefix in "BI" for entity in entities), "O"]


def iob_constraints(entities: int, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """The allowed moves [from, to] and first tags: I-x follows only B-x or I-x."""
    tags = torch.arange(2 * entities + 1, device=device)
    free = (tags < entities) | (tags == 2 * entities)
    return free | (tags[:, None] == tags) | (tags[:, None] == tags - entities), free


def tags_of(spans: Iterable[Span], length: int, entities: Sequence[str]) -> np.ndarray:
    """[length] tag ids. A later span overwrites an earlier one."""
    tags = np.full(length, 2 * len(entities), np.int64)
    for entity, first, last in spans:
        tags[first] = entities.index(entity)
        tags[first + 1 : last + 1] = len(entities) + entities.index(entity)
    return tags


def spans_of(tags: Iterable[int], entities: Sequence[str]) -> list[Span]:
    """B opens a span. I extends an open span of its entity, or else opens one. Any higher id is O."""
    spans: list[Span] = []
    for position, tag in enumerate(tags):
        if tag >= 2 * len(entities):
            continue
        entity = entities[tag % len(entities)]
        if tag >= len(entities) and spans and (spans[-1].entity, spans[-1].last) == (entity, position - 1):
            spans[-1] = spans[-1]._replace(last=position)
        else:
            spans.append(Span(entity, position, position))
    return spans
