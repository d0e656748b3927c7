"""Finds where a run starts: at its last good checkpoint, at one of another run, or at step 0."""

import itertools
import logging
import shutil
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pipeline.core.errors import InputError
from pipeline.run.config import identity
from pipeline.run.processes.team import Team
from pipeline.run.store import checkpoints, orbax_io, rundir, storage
from pipeline.run.store.checkpoints import Checkpoint

log = logging.getLogger(__name__)

_RUN_FILES = ("checkpoints", "metrics.jsonl", "results.json", "report.json", "assets.json", "frozen", "dump")


def require_ours(workdir: Path) -> None:
    """Refuses a directory in which a run would overwrite another program's files."""
    if (workdir / "config.json").exists():
        rundir.read_record(workdir)
    elif taken := [name for name in _RUN_FILES if (workdir / name).exists()]:
        raise InputError(
            f"{workdir} is not a run directory, but has its own {taken[0]}. Choose another --workdir."
        )


def previous_record(workdir: Path, config: ConfigDict, data_id: str) -> dict[str, Any] | None:
    """The config.json that this run continues, after checking that it may; None for a new run."""
    if checkpoints.steps_in(workdir) or (workdir / "damaged").exists():
        source = workdir
    elif config.checkpoint.resume_from:
        source = _source_checkpoint(config).parents[1]
    else:
        return None  # A run that never saved starts anew.
    record = rundir.read_record(source)
    identity.require_resumable(record, config, data_id, source)
    return record


def adopt_source(workdir: Path, config: ConfigDict) -> None:
    """Copies the checkpoint that `checkpoint.resume_from` names, with its history, into a new workdir."""
    if not config.checkpoint.resume_from or checkpoints.steps_in(workdir):
        return
    source = _source_checkpoint(config)
    run, progress = source.parents[1], checkpoints.read(source).meta["progress"]
    rundir.write_json(workdir / "config.json", rundir.read_record(run))
    if (run / storage.RUN_FROZEN_FOLDER).exists():
        shutil.copytree(
            run / storage.RUN_FROZEN_FOLDER, workdir / storage.RUN_FROZEN_FOLDER, dirs_exist_ok=True
        )
    if (run / "metrics.jsonl").exists():
        with (run / "metrics.jsonl").open("rb") as rows, (workdir / "metrics.jsonl").open("wb") as copy:
            copy.writelines(itertools.islice(rows, progress["log_rows"]))
    # The best so far comes second: were the copying cut short, it alone would be taken as the last.
    for step in dict.fromkeys([int(source.name), progress["monitor"]["best_step"]]):
        if step in checkpoints.steps_in(run):
            target = checkpoints.path_of(workdir, step)
            partial = shutil.copytree(checkpoints.path_of(run, step), target.with_name(f"partial-{step}"))
            Path(partial).rename(target)
    log.info("Continuing %s here.", source)


def find_together(workdir: Path, which: str, team: Team, *, set_aside: bool) -> Checkpoint | None:
    """Rank 0 finds a good checkpoint, and then all processes read that one."""
    found: list[Checkpoint | None] = []

    def find() -> Path | None:
        found.append(checkpoints.find(workdir, which, set_aside=set_aside))
        return found[0].path if found[0] else None

    path = team.by_leader(find)
    return found[0] if found else checkpoints.read(path) if path else None


def _source_checkpoint(config: ConfigDict) -> Path:
    path = Path(config.checkpoint.resume_from).resolve()
    if not (path.is_dir() and path.name.isdigit() and "progress" in orbax_io.read_meta(path)):
        raise InputError(
            f"config.checkpoint.resume_from must name a run's checkpoints/STEP, and {path} is none."
        )
    return path
