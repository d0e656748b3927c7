"""PICK's span metrics and the SROIE contest's string score, from counts that add over documents."""

import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.core.task import Scores, Table
from pipeline.tasks.kie.batches import Batch
from pipeline.tasks.kie.examples import Example
from pipeline.tasks.kie.inference import Outputs, Reader

OVERALL = "overall"
SPAN_METRICS = ("mEP", "mER", "mEF", "mEA")
STRING_METRICS = ("string_precision", "string_recall", "string_f1")


def count_matches(
    gold: Iterable[tuple[Any, ...]], predicted: Iterable[tuple[Any, ...]], entities: Sequence[str]
) -> np.ndarray:
    """[entities, 3]: right, predicted and gold items of one document. An item starts with its entity."""
    gold, predicted = set(gold), set(predicted)
    groups = gold & predicted, predicted, gold
    return np.array([[sum(item[0] == entity for item in group) for group in groups] for entity in entities])


def score_fn(
    batch: Batch, outputs: Outputs, *, examples: Sequence[Example], reader: Reader
) -> dict[str, np.ndarray]:
    documents, entities = [example.document for example in examples], reader.entities
    totals = {name: np.zeros((len(entities), 3), np.int64) for name in ("spans", "strings")}
    for document, reading in zip(documents, reader.read(documents, outputs), strict=True):
        totals["spans"] += count_matches(document.spans, (found.span for found in reading.spans), entities)
        if document.keys is not None:
            answers = [(entity, document.text_of(found.span)) for entity, found in reading.fields.items()]
            totals["strings"] += count_matches(_as_read(document.key_texts), _as_read(answers), entities)
    return totals


def _as_read(texts: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """(entity, text), without what no reader sees: how accents are composed, and the kind of a space."""
    return [(entity, unicodedata.normalize("NFC", text).replace("\xa0", " ")) for entity, text in texts]


def summarize_fn(totals: Mapping[str, np.ndarray], *, entities: Sequence[str]) -> Scores:
    """An entity that is neither in the labels nor predicted has NaN, and so do strings without keys."""
    spans, strings = (np.vstack([totals[name], totals[name].sum(0)]) for name in ("spans", "strings"))
    metrics: dict[str, float] = {}
    span_rows, string_rows = [], []
    for name, span_counts, string_counts in zip([*entities, OVERALL], spans, strings, strict=True):
        precision, recall, f1 = _shares(span_counts, 0.0 if name == OVERALL else math.nan)
        span_values, string_values = (precision, recall, f1, recall), _shares(string_counts, math.nan)
        metrics |= {
            f"{name}-{metric}": value for metric, value in zip(SPAN_METRICS, span_values, strict=True)
        }
        prefix = "" if name == OVERALL else f"{name}-"
        metrics |= {
            prefix + metric: value for metric, value in zip(STRING_METRICS, string_values, strict=True)
        }
        span_rows.append((name, *span_values, int(span_counts[2])))
        string_rows.append((name, *string_values, int(string_counts[2])))
    tables = [Table("Tagged spans", ["entity", *SPAN_METRICS, "spans"], span_rows)]
    if strings.any():
        tables.append(Table("Exact strings", ["entity", "precision", "recall", "F1", "keys"], string_rows))
    return Scores(metrics, tables)


def _shares(counts: np.ndarray, undefined: float) -> tuple[float, float, float]:
    """Precision, recall and F1."""
    right, predicted, gold = counts.tolist()
    if not predicted + gold:
        return undefined, undefined, undefined
    return right / (predicted or 1), right / (gold or 1), 2 * right / (predicted + gold)
