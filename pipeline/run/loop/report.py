"""A run's final scores: results.json, report.json and the closing tables."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline import atomic
from pipeline.core.task import Scores, Table
from pipeline.run.logs import console
from pipeline.run.loop.scoring import MODEL
from pipeline.run.store import json_files
from pipeline.run.store.rundir import RunDir

WEIGHT_SETS = ("raw", "ema")


def by_split(scores: Mapping[str, Mapping[str, Scores]]) -> dict[str, dict[str, float]]:
    """The model's metrics under each split's name, and its other weights' under "val_raw" or "val_ema"."""
    return {
        split if who == MODEL else f"{split}_{who}": dict(result.metrics)
        for split, contenders in scores.items()
        for who, result in contenders.items()
        if who == MODEL or who in WEIGHT_SETS
    }


def write_results(
    run: RunDir, step: int, scores: Mapping[str, Mapping[str, Scores]], **details: Any
) -> dict[str, Any]:
    """Writes both files and any records, and returns the content of results.json."""
    baselines = {
        split: {who: result.metrics for who, result in contenders.items() if who not in (MODEL, *WEIGHT_SETS)}
        for split, contenders in scores.items()
    }
    # With a test split, the details of validation would only bury its own.
    detailed = [split for split in scores if not split.startswith("val")] or list(scores)
    tables = [
        dataclasses.replace(table, title=f"{table.title} ({split})")
        for split in detailed
        for table in scores[split][MODEL].tables
    ]
    results = json_files.finite_json({"step": step, **by_split(scores)})
    report = {"baselines": baselines, "tables": [dataclasses.asdict(table) for table in tables], **details}
    for split, contenders in scores.items():
        _write_records(run.records, split, contenders[MODEL].records)
    json_files.write_json(run.results, results)
    json_files.write_json(run.report, json_files.finite_json(report))
    return results


def _write_records(folder: Path, split: str, records: Sequence[Mapping[str, Any]]) -> None:
    if not records:
        return
    name = re.sub(r"[^\w.-]+", "_", split)
    with atomic.replacing(folder / f"{name}.jsonl") as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(
            json.dumps(json_files.finite_json(record), ensure_ascii=False) + "\n" for record in records
        )


def trained_steps(run: RunDir) -> int | None:
    """The step at which the run's results were written, or None if it has none that can be shown."""
    results, report = (json_files.read_if_whole(path) or {} for path in (run.results, run.report))
    return (
        report.get("trained_steps")
        if "step" in results and {"tables", "baselines"} <= report.keys()
        else None
    )


def show_results(run: RunDir) -> None:
    results, report = map(json_files.read_json, (run.results, run.report))
    for table in report["tables"]:
        console.show_table(Table(**table))
    step, columns = results.pop("step"), {}
    for split, metrics in results.items():
        columns[split] = metrics
        columns.update(
            {f"{split}: {who}": values for who, values in report["baselines"].get(split, {}).items()}
        )
    names = dict.fromkeys(name for metrics in columns.values() for name in metrics)
    rows = [[name, *(metrics.get(name) for metrics in columns.values())] for name in names]
    if rows:
        console.show_table(Table(f"Results at step {step}", ["metric", *columns], rows))
        if report.get("units"):
            console.log.info("%s", report["units"])
