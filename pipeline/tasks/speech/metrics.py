"""Loss and token accuracy by token, word error rate and exact match; overall and for each task."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jiwer

from pipeline.core.task import Scores, Table
from pipeline.tasks.speech.batches import Batch
from pipeline.tasks.speech.examples import Example, Speller
from pipeline.tasks.speech.inference import Outputs, describe

_FLAGS = ("empty", "unfinished")
DECODED = ("wer", "exact", *_FLAGS)
_APOSTROPHES = str.maketrans("\u2019\u02bc", "''")


def normalize(text: str) -> str:
    """Case-folded words of letters, marks, digits and inner apostrophes, with one space between."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    kept = (
        c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in folded.translate(_APOSTROPHES)
    )
    return " ".join(filter(None, (word.strip("'") for word in "".join(kept).split())))


def word_errors(reference: str, output: str) -> tuple[int, int]:
    """(substitutions + deletions + insertions, reference words), after `normalize`."""
    reference, output = normalize(reference), normalize(output)
    if not reference:
        return len(output.split()), 0
    found = jiwer.process_words(reference, output)
    return found.substitutions + found.deletions + found.insertions, len(reference.split())


def score_fn(
    batch: Batch, outputs: Outputs, *, examples: Sequence[Example], speller: Speller
) -> dict[str, Any]:
    records = describe(examples, outputs, speller)
    columns = outputs["loss"].tolist(), outputs["hits"].tolist(), batch["answer_mask"].sum(1).tolist()
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for record, example, loss, hits, tokens in zip(records, examples, *columns, strict=True):
        reference = example.utterance.text or ""
        record.update(reference=reference, loss=loss / tokens, token_accuracy=hits / tokens, tokens=tokens)
        counts = {"examples": 1, "loss": loss, "hits": hits, "tokens": tokens}
        if "output" in record:
            errors, words = word_errors(reference, record["output"])
            record.update(exact=not errors, word_errors=errors, words=words)
            counts |= {key: int(record[key]) for key in ("word_errors", "words", "exact", *_FLAGS)}
        elif "texts" in outputs:  # A baseline has no score on a task that it does not answer, nor overall.
            counts |= dict.fromkeys(("word_errors", "words", "exact", *_FLAGS), math.nan)
        totals[record["task"]].update(counts)
    return {"tasks": totals, "records": records}


def summarize_fn(totals: Mapping[str, Any]) -> Scores:
    tasks = dict(sorted(totals["tasks"].items()))
    overall: Counter[str] = Counter()
    for counts in tasks.values():
        overall.update(counts)
    by_task = {task: _means(counts) for task, counts in tasks.items()}
    metrics = _means(overall)
    columns = ["task", "examples", *metrics]
    rows = [[task, int(tasks[task]["examples"]), *means.values()] for task, means in by_task.items()]
    for task, means in by_task.items():
        metrics |= {f"{task}-{name}": value for name, value in means.items() if name not in _FLAGS}
    return Scores(metrics, [Table("By task", columns, rows)], records=totals["records"])


def _means(counts: Mapping[str, float]) -> dict[str, float]:
    means = {"loss": counts["loss"] / counts["tokens"], "token_accuracy": counts["hits"] / counts["tokens"]}
    if "words" in counts:
        means["wer"] = counts["word_errors"] / counts["words"] if counts["words"] else math.nan
        means |= {name: counts[name] / counts["examples"] for name in ("exact", *_FLAGS)}
    return means
