"""`tune`: checks a search, gives it a folder, hands it to an engine, and reports."""

import dataclasses
import hashlib
import json
import logging
import os
import shlex
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pipeline import keys
from pipeline.core.errors import InputError, RunError
from pipeline.core.task import Request
from pipeline.run.config import building, command_line, identity, shared_keys, unused_keys
from pipeline.run.config.data_identity import DataIdentity
from pipeline.run.config.paths import local_path
from pipeline.run.logs import console
from pipeline.run.processes import signals
from pipeline.run.store import json_files, source_settings
from pipeline.run.store.claiming import RUNS
from pipeline.run.store.rundir import RunDir
from pipeline.run.tuning import checks, optuna_engine, outputs, overrides, plots, ray_start, sampling
from pipeline.run.tuning.ledger import Ledger
from pipeline.run.tuning.space import Space, read_space

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RECORD = "search.json"
_FIXED_ON_RESUME = ("sampler", "grace_epochs", "reduction_factor")


def tune(
    config: ConfigDict,
    workdir: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    flags: Sequence[str] = (),
) -> dict[str, Any]:
    """Searches the space that `config.tune` declares, or resumes, and returns the content of best.json.

    Args:
        config: The task, its settings, and the search in `config.tune`.
        workdir: By default, runs/<name>-tune-<hash of the config, the space and the data>.
        name: By default, the task's.
        flags: The command-line flags that give `config`. The commands in best.json start with them.

    Raises:
        InputError: The config, the space, the data or the directory cannot be used.
        RunError: Every trial failed, or the disk is full.
        SystemExit: With status 75, on SIGTERM, SIGINT or SIGUSR1.
    """
    config = source_settings.adopt(building.resolve(config))
    checks.check_settings(config)
    space = read_space(config)
    checks.check_keys(config, space)
    if config.tune.engine == "ray":
        ray_start.require_ray()
    command = f"{command_line.program()} {shlex.join(flags) or command_line.config_flag()}"
    with signals.deferred(), console.console_logging(config.log.verbosity) as log_to, sampling.quiet_optuna():
        folder, settings = _prepare(config, space, workdir, name)
        is_new = not folder.exists()
        with RunDir(folder).locked():
            ledger = _open(config, space, folder, settings)
            log_to(folder / "log.txt")
            try:
                _search(ledger)
            except signals.Interrupted:
                outputs.write_csv(ledger)
                log.error("The search was stopped by a signal. To resume:\n  %s", command_line.whole())
                raise
            except InputError:
                if is_new and not any(trial.evaluations for trial in ledger.trials):
                    shutil.rmtree(folder, ignore_errors=True)
                raise
            return _conclude(ledger, command)


def _prepare(
    config: ConfigDict, space: Space, workdir: str | os.PathLike[str] | None, name: str | None
) -> tuple[Path, dict[str, Any]]:
    """The search's folder and what defines the search, after the checks that need the task."""
    first = overrides.trial_config(config, {})
    task = building.build_task(first, Request("train"))
    checks.check_task(first, task)
    for note in task.notes:
        log.info("%s", note)
    data = DataIdentity.of(task)
    settings = {
        **identity.settings(first),
        **{f"tune.{key}": config.tune[key] for key in _FIXED_ON_RESUME},
        "tune.space": identity.to_json([dataclasses.astuple(each) for each in space.dimensions]),
        "the content of the data": data.id,
    }
    digest = hashlib.sha256(json.dumps([settings, config.tune.engine], sort_keys=True).encode()).hexdigest()
    name = name or (config.task if isinstance(config.task, str) else "run")
    folder = local_path(workdir or RUNS / f"{name}-tune-{digest[:8]}", "--workdir")
    settings["the data's text and files"] = data.digest  # The first release named folders without it.
    if RunDir(folder).config.exists():
        raise InputError(f"--workdir={folder} holds a training run. A search needs a folder of its own.")
    if _stored_settings(folder) != settings:
        unused_keys.check(config, refuse=not folder.exists())
        checks.check_values(config, space, task)
    return folder, settings


def _stored_settings(folder: Path) -> dict[str, Any] | None:
    path = folder / _RECORD
    if not path.is_file():
        return None
    record = json_files.read_json(path)
    if not isinstance(record, dict) or not {"format_version", "settings"} <= record.keys():
        raise InputError(f"{path} was not written by purestep. Choose another --workdir.")
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a later purestep. Upgrade to open it.")
    return record["settings"]


def _open(config: ConfigDict, space: Space, folder: Path, settings: Mapping[str, Any]) -> Ledger:
    stored = _stored_settings(folder)
    written = [folder / name for name in ("trials", "tensorboard", "ray") if (folder / name).exists()]
    if stored is None and written:
        raise InputError(f"{written[0]} was not written by a search. Choose another --workdir.")
    # A key that a later release added is among the settings only if it changes the behaviour.
    compared = [*stored, *keys.earlier_values(shared_keys.table_for(config))] if stored else []
    changed = [key for key in dict.fromkeys(compared) if (stored or {}).get(key) != settings.get(key)]
    if changed and any(folder.glob("trials/*/checkpoints/*")):
        public = {"train.epochs": "tune.epochs", "train.epoch_examples": "tune.epoch_examples"}
        raise InputError(
            f"{folder} holds a search with other settings: {', '.join(public.get(k, k) for k in changed)}. "
            "Undo the change to resume it, or choose another --workdir."
        )
    if changed or stored is None:  # A search that never saved anything starts anew.
        for path in written:
            shutil.rmtree(path)
        json_files.write_json(folder / _RECORD, {"format_version": FORMAT_VERSION, "settings": settings})
    return Ledger(config, space, folder, on_finish=outputs.announce)


def _search(ledger: Ledger) -> None:
    settings = ledger.config.tune
    if ledger.next_number() == 0:
        ledger.add(ledger.space.given_point())
    finished = len(ledger.trials) - len(ledger.unfinished())
    if not ledger.unfinished() and finished >= settings.trials:
        log.info("The search in %s is already finished: a larger tune.trials continues it.", ledger.workdir)
        return
    log.info(
        "Searching %s: %d trials%s of up to %d epochs of %d examples, with %s and %s, in %s",
        ", ".join(ledger.space.keys),
        *(settings.trials, f" ({finished} finished)" if finished else ""),
        *(settings.epochs, settings.epoch_examples, settings.engine, settings.sampler, ledger.workdir),
    )
    if signals.stop_requested():
        raise signals.Interrupted
    if settings.engine == "ray":
        with ray_start.connected(settings.address) as started_here:
            from pipeline.run.tuning import ray_engine

            ray_engine.run(ledger, started_here)
    else:
        optuna_engine.run(ledger)
    if len(ledger.trials) < settings.trials:
        log.info("The space has no untried point left after %d trials.", len(ledger.trials))


def _conclude(ledger: Ledger, command: str) -> dict[str, Any]:
    outputs.write_csv(ledger)
    for trial in ledger.trials:
        outputs.write_hparams(ledger, trial)
    if not ledger.ranking():
        causes = Counter(trial.error for trial in ledger.trials).most_common(3)
        lines = "".join(f"\n  {count} x {cause}" for cause, count in causes)
        raise RunError(f"All {len(ledger.trials)} trials in {ledger.workdir} failed:{lines}")
    best = outputs.write_best(ledger, command)
    plots.plot_history(ledger)
    plots.plot_importance(ledger)
    outputs.show(ledger, best)
    return best
