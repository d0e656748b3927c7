"""`--mode=eval`."""

import logging
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.run.config import building
from pipeline.run.feed import loading
from pipeline.run.loop import report, scoring
from pipeline.run.modes import opening
from pipeline.run.modes.context import entered

log = logging.getLogger(__name__)


def evaluate(
    config: ConfigDict,
    workdir: Path | None,
    *,
    data: Path | None = None,
    split: str = "val",
    checkpoint: str = "best",
    output: Path | None = None,
) -> dict[str, Any]:
    """Scores a run's checkpoint, or with no run `config.init_from`. Writes and returns results.json."""
    output = output or (workdir or Path("runs")) / "eval"
    if (output / "config.json").exists() and (output / "checkpoints").exists():
        raise InputError(
            f"--output={output} is a run directory, whose own results.json would be lost. Name another."
        )
    with entered(config) as context:
        request = Request("eval", data=data, split=split)
        if workdir:
            state = opening.open_state(context, workdir, checkpoint, request)
        else:
            state = opening.open_initial_state(context, request)
        names = building.split_names(state.task, split)
        if not names:
            raise InputError(
                f"The data has no {split} split. Try --split=all, or name one with --config.data.{split}."
            )
        loading.prepare(state)
        scores = {
            name: scoring.score_split(state, name, context.config, with_baselines=True) for name in names
        }

        def conclude() -> dict[str, Any]:
            results = report.write_results(output, int(state.step), scores)
            report.show_results(output)
            log.info("\nWrote %s", output / "results.json")
            return results

        return context.team.by_leader(conclude)
