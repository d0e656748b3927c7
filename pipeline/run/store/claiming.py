"""Chooses a run's directory, and checks that this config and data may go on with what is in it."""

import glob
import itertools
import logging
import shutil
from pathlib import Path

from ml_collections import ConfigDict

from pipeline import atomic
from pipeline.core.errors import InputError
from pipeline.run.config import identity
from pipeline.run.config.data_identity import DataIdentity
from pipeline.run.store import checkpoints, downloading, json_files, orbax_io, records
from pipeline.run.store.records import Record
from pipeline.run.store.rundir import RunDir

log = logging.getLogger(__name__)

RUNS = Path("runs")


def default_run_dir(name: str, config: ConfigDict, data: DataIdentity) -> RunDir:
    """runs/<name>-<hash>. The same settings and data find the same directory, also in later releases."""
    usual = RunDir(RUNS / f"{name}-{identity.run_hash(config, data.id)}")
    if usual.has_saved() and data.matches(records.read_record(usual)):
        return usual
    # A run whose data has moved, or which was told apart from `usual` by the data's digest, has another name.
    for path in sorted(RUNS.glob(f"{glob.escape(name)}-{'?' * 8}")):
        record = json_files.read_if_whole(RunDir(path).config) or {}
        if record.get("data_digest") == data.digest:
            hashes = [
                identity.run_hash(config, key, record["config"]) for key in (data.id, data.id + data.digest)
            ]
            if path.name[-8:] in hashes:
                return RunDir(path)
    if not usual.has_saved():
        return usual
    log.warning(
        "%s has these settings but other data, so this is a new run. To go on with that one, add "
        "--workdir=%s --config.checkpoint.accept_changed_data.",
        *(usual, usual),
    )
    return RunDir(RUNS / f"{name}-{identity.run_hash(config, data.id + data.digest)}")


def take_over(run: RunDir, config: ConfigDict, data: DataIdentity) -> Record | None:
    """The config.json of the run that this one continues, or None for a new run. The lock must be held."""
    if taken := run.overwritten_entries():
        if not (run.config.exists() or run.steps()):
            raise InputError(
                f"{run} is not a run directory, but has its own {taken[0].name}. Choose another --workdir."
            )
        records.read_record(run)
    run.tidy()
    if config.checkpoint.mirror:
        if run.has_saved():
            _resumable_record(run, config, data)  # Nothing is downloaded for a start that will be refused.
        downloading.catch_up(
            run, config.checkpoint.mirror, lambda record: _mirror_differences(record, config, data)
        )
    branches = bool(config.checkpoint.resume_from) and not run.steps()
    if not (run.has_saved() or branches):
        return None
    record = None
    if run.has_saved():
        record = _resumable_record(run, config, data)
    if branches:
        source = _source_checkpoint(config.checkpoint.resume_from)
        record = _resumable_record(RunDir.holding(source), config, data)
        _copy_history(source, run, record)
    return record


def _resumable_record(run: RunDir, config: ConfigDict, data: DataIdentity) -> Record:
    record = records.read_record(run)
    changes, remedies = identity.differences(record["config"], config), ["Undo the change to resume it."]
    if changes and isinstance(config.task, str):
        remedies.append(f"--workdir={run} without --config resumes it with its own settings.")
    if not data.matches(record) and not config.checkpoint.accept_changed_data:
        changes.append("the content of the data")
        remedies.append("After repairing the data, --config.checkpoint.accept_changed_data resumes it.")
    if not changes:
        return record
    elsewhere = f", where --config.init_from={run} starts from its weights" if run.steps() else ""
    raise InputError(
        f"{run} holds a run with other settings: {', '.join(changes)}.\n"
        f"{' '.join(remedies)}\nOr choose another --workdir{elsewhere}."
    )


def _mirror_differences(record: Record, config: ConfigDict, data: DataIdentity) -> list[str]:
    """How this run differs from the one in the mirror. A new branch of that run is another run."""
    changes = identity.differences(record["config"], config)
    if not data.matches(record) and not config.checkpoint.accept_changed_data:
        changes.append("the content of the data")
    if config.checkpoint.resume_from not in ("", record["config"]["checkpoint"]["resume_from"]):
        changes.append("checkpoint.resume_from")
    return changes


def _source_checkpoint(written: str) -> Path:
    path = Path(written).resolve()
    if not (path.is_dir() and path.name.isdigit() and "progress" in orbax_io.read_meta(path)):
        raise InputError(
            f"config.checkpoint.resume_from must name a run's checkpoints/STEP, and {path} is none."
        )
    return path


def _copy_history(source: Path, run: RunDir, record: Record) -> None:
    """Copies another run's checkpoint, with its best one and its metrics so far."""
    other, progress = RunDir.holding(source), checkpoints.read(source).meta["progress"]
    json_files.write_json(run.config, record)
    if other.frozen.exists():
        shutil.copytree(other.frozen, run.frozen, dirs_exist_ok=True)
    if other.metrics.exists():
        with other.metrics.open("rb") as rows, run.metrics.open("wb") as copy:
            copy.writelines(itertools.islice(rows, progress["log_rows"]))
    # The best comes second. If the copying were cut short, it would otherwise be taken for the last.
    for step in dict.fromkeys([int(source.name), progress["monitor"]["best_step"]]):
        if step in other.steps():
            with atomic.replacing(run.checkpoint(step)) as partial:
                shutil.copytree(other.checkpoint(step), partial)
    log.info("Continuing %s here.", source)
