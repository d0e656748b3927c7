"""Runs the trials side by side with Ray Tune. Import it only within `ray_start.connected`.

Ray's own snapshots are pickles, and lag behind the trials. They are never read: each start is a new Ray
experiment, whose searcher and scheduler first learn the ledger.
"""

import json
import logging
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import optuna
import ray
from ml_collections import ConfigDict
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from pipeline.core.errors import InputError, RunError
from pipeline.run.config import config_files
from pipeline.run.processes import signals
from pipeline.run.tuning import ray_worker, sampling
from pipeline.run.tuning.ledger import RUNNING, Ledger, Outcome, Pruner, Trial

log = logging.getLogger(__name__)


def run(ledger: Ledger, started_here: bool) -> None:
    resources = _resources(ledger.config, started_here)
    ray_worker.pack(ledger.config)  # Refused here, since Ray would bury the message.
    scratch = ledger.workdir.absolute() / "ray"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    scheduler = _Scheduler(ledger)
    searcher = _Searcher(ledger, scheduler, scratch, os.environ.get("HOME") if started_here else None)
    tuner = tune.Tuner(
        tune.with_resources(ray_worker.trainable, resources),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=scheduler,
            num_samples=-1,  # The searcher says when it has no more.
            reuse_actors=True,  # A worker keeps its imports and its compiled graphs.
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="search", storage_path=str(scratch), stop=_Stopper(scheduler), verbose=0
        ),
    )
    try:
        tuner.fit()
    except Exception:
        if not signals.stop_requested():  # A signal to the whole job also ends Ray's processes.
            raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if scheduler.fatal:
        raise scheduler.fatal
    if ledger.unfinished() or not searcher.is_done():  # Ray itself answers SIGUSR1, by returning.
        raise signals.Interrupted


def _resources(config: ConfigDict, started_here: bool) -> dict[str, float]:
    available, gpus = ray.cluster_resources(), config.tune.gpus_per_trial
    if gpus is None:
        gpus = int(config.device != "cpu" and (config.device != "auto" or "GPU" in available))
    wanted = {"CPU": config.tune.cpus_per_trial, "GPU": gpus}
    for kind, count in wanted.items():
        if count > available.get(kind, 0):
            shortage = (
                f"config.tune.{kind.lower()}s_per_trial asks for {count:g}, "
                f"but Ray has {available.get(kind, 0):g} {kind}s."
            )
            if started_here:
                raise InputError(shortage)
            log.warning("%s The trials wait until the cluster grows.", shortage)
    return wanted


class _Scheduler(ASHAScheduler):
    """Writes each report into the ledger.

    Ray would kill a pruned trial before its checkpoint is written, so the trial is told, and ends itself.
    """

    def __init__(self, ledger: Ledger) -> None:
        settings = ledger.config.tune
        super().__init__(
            time_attr="epoch",
            metric="merit",
            mode="max",
            max_t=max(settings.epochs, settings.grace_epochs),
            grace_period=settings.grace_epochs,
            reduction_factor=settings.reduction_factor,
            stop_last_trials=False,
        )
        self.ledger = ledger
        self.assigned: dict[str, tuple[Trial, ray_worker.Job]] = {}
        self.fatal: Exception | None = None
        self._pruners: dict[int, Pruner] = {}
        for trial in ledger.trials:
            ledger.replay(trial, self._pruner(trial))

    def _pruner(self, trial: Trial) -> Pruner:
        """ASHA knows the trial by its number, which unlike Ray's id outlasts a restart."""
        if trial.number not in self._pruners:
            entrant, judge = SimpleNamespace(trial_id=f"number-{trial.number}"), super().on_trial_result
            super().on_trial_add(None, entrant)
            self._pruners[trial.number] = lambda epoch, merit: (
                judge(None, entrant, {"epoch": epoch, "merit": merit}) == self.STOP
            )
        return self._pruners[trial.number]

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        own, job = self.assigned[trial.trial_id]
        try:
            if "fatal" in result:
                raise (InputError if result["of_input"] else RunError)(result["fatal"])
            if "outcome" in result:
                if own.state == RUNNING:  # Ray repeats a trial's last report.
                    self.ledger.finish(own, Outcome(*result["outcome"]))
            elif self.ledger.evaluated(own, result["step"], result["value"], self._pruner(own)):
                job.verdict(result["step"]).touch()
        except (InputError, RunError, OSError) as error:
            self.fatal = self.fatal or error
        return self.CONTINUE

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        own = self.assigned[trial.trial_id][0]
        if own.state == RUNNING and not signals.stop_requested():
            details = self.ledger.folder(own) / "error.txt"
            details.write_text(str(trial.get_error()), encoding="utf-8")
            cause = f"Its Ray worker died, perhaps out of memory. See {details}."
            self.ledger.finish(own, Outcome(own.steps, own.threads, cause))

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Searcher(OptunaSearch):
    """Hands out the ledger's unfinished trials, and then the points that Optuna proposes."""

    def __init__(self, ledger: Ledger, scheduler: _Scheduler, verdicts: Path, home: str | None) -> None:
        storage = optuna.storages.InMemoryStorage()
        self.study = sampling.study_of(ledger, storage)
        super().__init__(
            lambda trial: {"point": json.dumps(ledger.space.draw(trial))},
            metric="merit",
            mode="max",
            sampler=self.study.sampler,
            storage=storage,
            study_name=self.study.study_name,
        )
        self.ledger, self.scheduler, self.verdicts, self.home = ledger, scheduler, verdicts, home
        self.waiting, self.exhausted = ledger.unfinished(), False
        self.proposed: set[str] = set()

    def is_done(self) -> bool:
        return not self.waiting and (
            self.exhausted or len(self.ledger.trials) >= self.ledger.config.tune.trials
        )

    def suggest(self, trial_id: str) -> dict[str, Any] | str:
        trial = None if self.is_done() else self.waiting.pop(0) if self.waiting else self._new_trial(trial_id)
        if trial is None:
            return self.FINISHED
        if trial.evaluations:
            log.info("Continuing trial %d.", trial.number)
        job = ray_worker.Job(
            trial.number,
            self.ledger.folder(trial).absolute(),
            self.verdicts,
            ray_worker.pack(self.ledger.config_of(trial)),
            [str(Path(entry).absolute()) for entry in sys.path],
            Path.cwd(),
            self.home,
        )
        self.scheduler.assigned[trial_id] = trial, job
        return {"job": job}

    def _new_trial(self, trial_id: str) -> Trial | None:
        drawn = json.loads(super().suggest(trial_id)["point"])
        proposed = {key: config_files.as_tuples(value) for key, value in drawn.items()}
        point = sampling.untried(self.ledger, proposed)
        if point is proposed:
            self.proposed.add(trial_id)
        else:
            super().on_trial_complete(trial_id, error=True)
        self.exhausted = point is None
        return None if point is None else self.ledger.add(point)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """The sampler learns only from finished trials."""

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        trial = self.scheduler.assigned[trial_id][0]
        if trial_id in self.proposed:
            merit = sampling.merit_for_sampler(self.ledger, trial)
            super().on_trial_complete(trial_id, {"merit": merit}, error=merit is None)
        else:
            sampling.teach(self.study, self.ledger, trial)

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Stopper(tune.Stopper):
    def __init__(self, scheduler: _Scheduler) -> None:
        self.scheduler = scheduler

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return signals.stop_requested() or self.scheduler.fatal is not None
