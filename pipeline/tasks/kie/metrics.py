"""PICK's span metrics, entity F1 and the SROIE contest's string score, from counts that add over pages."""

import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.core.task import Scores, Table
from pipeline.tasks.kie.batches import Batch
from pipeline.tasks.kie.documents import Document, Entity
from pipeline.tasks.kie.entities import entity_of, gold_entities
from pipeline.tasks.kie.examples import Example
from pipeline.tasks.kie.inference import Outputs, Reader

OVERALL = "overall"
SPAN_METRICS = ("mEP", "mER", "mEF", "mEA")
STRING_METRICS = ("string_precision", "string_recall", "string_f1")
ENTITY_METRICS = ("entity_precision", "entity_recall", "entity_f1")


def count_matches(
    gold: Iterable[tuple[Any, ...]], predicted: Iterable[tuple[Any, ...]], entities: Sequence[str]
) -> np.ndarray:
    """[entities, 3]: right, predicted and gold items of one document. An item starts with its entity."""
    gold, predicted = set(gold), set(predicted)
    groups = gold & predicted, predicted, gold
    return np.array([[sum(item[0] == entity for item in group) for group in groups] for entity in entities])


def count_entities(gold: Iterable[Entity], predicted: Iterable[Entity], labels: Sequence[str]) -> np.ndarray:
    """`count_matches`, and a last row for the gold entities of other labels.

    An entity is right if its label and its set of characters, spaces aside, are.
    """
    wanted, found = ({(label, frozenset(pieces)) for label, pieces in side} for side in (gold, predicted))
    others = sum(label not in labels for label, _ in wanted)
    return np.vstack([count_matches(wanted, found, labels), [0, 0, others]])


def has_one_value_a_field(document: Document) -> bool:
    return document.keys is not None and len(document.keys) == len(document.key_texts)


def score_fn(
    batch: Batch, outputs: Outputs, *, examples: Sequence[Example], reader: Reader
) -> dict[str, np.ndarray]:
    documents, entities = [example.document for example in examples], reader.entities
    totals = {name: np.zeros((len(entities), 3), np.int64) for name in ("spans", "strings")}
    totals["entities"] = np.zeros((len(entities) + 1, 3), np.int64)
    totals["repeating"] = np.array(sum(not has_one_value_a_field(document) for document in documents))
    for document, reading in zip(documents, reader.read(documents, outputs), strict=True):
        totals["spans"] += count_matches(document.spans, (found.span for found in reading.spans), entities)
        predicted = (entity_of(found.spans, document) for found in reading.entities)
        totals["entities"] += count_entities(gold_entities(document), predicted, entities)
        if document.keys is not None:
            answers = [(entity, one["text"]) for entity, one in reader.answers(document, reading).items()]
            totals["strings"] += count_matches(_as_read(document.key_texts), _as_read(answers), entities)
    return totals


def _as_read(texts: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """(entity, text), without what no reader sees: how accents are composed, and the kind of a space."""
    return [(entity, unicodedata.normalize("NFC", text).replace("\xa0", " ")) for entity, text in texts]


def summarize_fn(totals: Mapping[str, np.ndarray], *, entities: Sequence[str]) -> Scores:
    """An entity that is neither in the labels nor predicted has NaN, and so do strings without keys.

    `f1` is the string score, unless a document lacks keys or repeats a field.
    """
    metrics: dict[str, float] = {}
    span_rows = []
    for name, counts in _rows(totals["spans"], entities):
        precision, recall, f1 = _shares(counts, 0.0 if name == OVERALL else math.nan)
        values = precision, recall, f1, recall
        metrics |= {f"{name}-{metric}": value for metric, value in zip(SPAN_METRICS, values, strict=True)}
        span_rows.append((name, *values, int(counts[2])))
    tables = [Table("Tagged spans", ["entity", *SPAN_METRICS, "spans"], span_rows)]
    repeats = bool(totals.get("repeating"))
    for kind, names, title, unit, shown in (
        ("strings", STRING_METRICS, "Exact strings", "keys", totals["strings"].any()),
        ("entities", ENTITY_METRICS, "Whole entities", "entities", repeats),
    ):
        rows = []
        for name, counts in _rows(totals.get(kind, 0 * totals["spans"]), entities):
            shares, prefix = _shares(counts, math.nan), "" if name == OVERALL else f"{name}-"
            metrics |= {prefix + metric: value for metric, value in zip(names, shares, strict=True)}
            rows.append((name, *shares, int(counts[2])))
        tables += [Table(title, ["entity", "precision", "recall", "F1", unit], rows)] if shown else []
    return Scores(metrics | {"f1": metrics["entity_f1" if repeats else "string_f1"]}, tables)


def _rows(counts: np.ndarray, entities: Sequence[str]) -> list[tuple[str, np.ndarray]]:
    return [*zip(entities, counts, strict=False), (OVERALL, counts.sum(0))]


def _shares(counts: np.ndarray, undefined: float) -> tuple[float, float, float]:
    """Precision, recall and F1."""
    right, predicted, gold = counts.tolist()
    if not predicted + gold:
        return undefined, undefined, undefined
    return right / (predicted or 1), right / (gold or 1), 2 * right / (predicted + gold)
