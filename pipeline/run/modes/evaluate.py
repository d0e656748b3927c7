"""`--mode=eval`."""

import logging
from typing import Any

from ml_collections import ConfigDict

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.run.config import building
from pipeline.run.config.paths import PathLike, local_path
from pipeline.run.feed import loading
from pipeline.run.loop import report
from pipeline.run.modes import opening
from pipeline.run.modes.context import run_context
from pipeline.run.processes import exchange
from pipeline.run.store.claiming import RUNS
from pipeline.run.store.rundir import RunDir

log = logging.getLogger(__name__)


def evaluate(
    config: ConfigDict | None = None,
    workdir: PathLike | None = None,
    *,
    data: PathLike | None = None,
    split: str = "val",
    checkpoint: str | int = "best",
    output: PathLike | None = None,
) -> dict[str, Any]:
    """Scores a run's checkpoint, or with no run `config.init_from`. Writes and returns results.json.

    Args:
        config: By default, the run's. To change a key, or for a task of your own, start from `stored_config`.
        workdir: The run directory.
        data: Other data than the run was trained with.
        split: "val", "test", or "all" for every labelled example.
        checkpoint: "best", "last" or a step.
        output: The folder for the results. By default, eval/ in the run directory.
    """
    config, run = opening.choose_source(config, workdir)
    folder = RunDir(local_path(output, "--output") if output else (run or RunDir(RUNS)).evaluation)
    if folder.config.exists() and (folder.checkpoints.exists() or folder.assets.exists()):
        raise InputError(
            f"--output={folder} is a run directory, whose own results.json would be lost. Name another."
        )
    with run_context(config, run) as context:
        request = Request("eval", data=local_path(data, "--data") if data else None, split=split)
        state = opening.open_weights(context, run, str(checkpoint), request)
        names = building.split_names(state.task, split)
        if not names:
            raise InputError(
                f"The data has no {split} split. Try --split=all, or name one with --config.data.{split}."
            )
        loading.prepare(state)
        scores = {name: context.scorer.score(state, name, with_baselines=True) for name in names}

        def conclude() -> dict[str, Any]:
            opening.say_if_replacing(folder.results, folder.report, folder.records)
            results = report.write_results(folder, int(state.step), scores, units=state.task.units)
            report.show_results(folder)
            log.info("\nWrote %s", folder.results)
            return results

        return exchange.on_main(context.group, conclude)
