"""Runs the trials one after another in this process, with Optuna's samplers and its ASHA pruner."""

import logging
from collections.abc import Iterator

import optuna

from pipeline.run.processes import signals
from pipeline.run.tuning import running, sampling
from pipeline.run.tuning.ledger import Ledger, Outcome, Pruner, Trial

log = logging.getLogger(__name__)

_MAX_CRASHES = 3


def run(ledger: Ledger) -> None:
    settings = ledger.config.tune
    # Apart from the sampler's study, since a trial outside the space still competes.
    rungs = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.RandomSampler(0),
        pruner=optuna.pruners.SuccessiveHalvingPruner(settings.grace_epochs, settings.reduction_factor),
    )
    pruners = {trial.number: _pruner(rungs) for trial in ledger.trials}
    for trial in ledger.trials:
        ledger.replay(trial, pruners[trial.number])
    for trial in _trials_to_run(ledger):
        _run_one(ledger, trial, pruners.get(trial.number) or _pruner(rungs))
        if signals.stop_requested():
            raise signals.Interrupted


def _pruner(rungs: optuna.Study) -> Pruner:
    entrant = rungs.ask()

    def prunes(epoch: int, merit: float) -> bool:
        entrant.report(merit, epoch)
        return entrant.should_prune()

    return prunes


def _trials_to_run(ledger: Ledger) -> Iterator[Trial]:
    yield from ledger.unfinished()
    while len(ledger.trials) < ledger.config.tune.trials:
        point = sampling.untried(ledger, ledger.space.draw(sampling.study_of(ledger).ask()))
        if point is None:
            return
        yield ledger.add(point)


def _run_one(ledger: Ledger, trial: Trial, prunes: Pruner) -> None:
    # The kernel ends a process that runs out of memory, and a restart must get past that trial.
    if trial.crashes >= _MAX_CRASHES:
        cause = f"The process died {trial.crashes} times in one epoch of this trial, probably out of memory."
        ledger.finish(trial, Outcome(trial.steps, trial.threads, cause))
        return
    if trial.evaluations:
        log.info("Continuing trial %d.", trial.number)
    trial.crashes += 1
    ledger.save(trial)
    try:
        outcome = running.run_trial(
            ledger.config_of(trial),
            ledger.folder(trial),
            lambda step, value: ledger.evaluated(trial, step, value, prunes),
            as_given=trial.number == 0,
        )
    finally:
        trial.crashes = 0
        ledger.save(trial)
    ledger.finish(trial, outcome)
