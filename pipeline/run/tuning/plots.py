"""history.png and importance.png."""

import itertools
from collections import Counter

import optuna
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pipeline.run.tuning import sampling
from pipeline.run.tuning.ledger import COMPLETE, FAILED, PRUNED, Ledger

_COLOURS = {COMPLETE: "tab:blue", PRUNED: "darkgray", FAILED: "tab:red"}
_BEST, _GIVEN = "tab:green", "tab:orange"
_TOP_SHARE = 0.25


def plot_history(ledger: Ledger) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    scores, curves = figure.subplots(1, 2, sharey=True)
    _draw_scores(scores, ledger)
    _draw_curves(curves, ledger)
    values = [value for trial in ledger.trials for _, value in trial.evaluations if value is not None]
    if ledger.sign < 0 < min(values) and max(values) > 20 * min(values):  # One huge loss would hide the rest.
        scores.set_yscale("log")
    for axes in (scores, curves):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        axes.legend(fontsize="small")
    figure.savefig(ledger.workdir / "history.png", dpi=110)


def _draw_scores(axes: Axes, ledger: Ledger) -> None:
    scored = [(trial, value) for trial in ledger.trials if (value := ledger.value(trial)) is not None]
    leading = itertools.accumulate((value for _, value in scored), max if ledger.sign > 0 else min)
    axes.step([trial.number for trial, _ in scored], list(leading), _BEST, where="post", label="best so far")
    for state in (COMPLETE, PRUNED):
        if points := [(trial.number, value) for trial, value in scored if trial.state == state]:
            axes.plot(*zip(*points, strict=True), "o", color=_COLOURS[state], label=state)
    if failed := [trial.number for trial in ledger.trials if trial.state == FAILED]:
        foot = axes.get_xaxis_transform()
        axes.plot(failed, [0.02] * len(failed), "x", color=_COLOURS[FAILED], transform=foot, label=FAILED)
    axes.set(title="Score of each trial", xlabel="trial")
    axes.set_ylabel(f"validation {ledger.config.monitor.metric}", parse_math=False)


def _draw_curves(axes: Axes, ledger: Ledger) -> None:
    winner = ledger.ranking()[0]
    for trial in ledger.trials:
        style = {"color": _COLOURS.get(trial.state), "linewidth": 1, "alpha": 0.7}
        if trial is winner or trial.number == 0:
            roles = ["best"] * (trial is winner) + ["as given"] * (trial.number == 0)
            label = f"trial {trial.number} ({', '.join(roles)})"
            style = {
                "color": _BEST if trial is winner else _GIVEN,
                "linewidth": 2,
                "zorder": 3,
                "label": label,
            }
        values = [float("nan") if value is None else value for _, value in trial.evaluations]
        axes.plot(range(1, len(values) + 1), values, marker=".", **style)  # type: ignore[arg-type]
    axes.set(title="Learning curves", xlabel=f"epoch of {ledger.config.tune.epoch_examples:,} examples")


def importances(ledger: Ledger) -> dict[str, float]:
    """Each varied entry's share, by PED-ANOVA: how unlike its other values those of the best trials are."""
    study = sampling.study_of(ledger)
    seen = Counter(name for name, _ in {item for trial in study.trials for item in trial.params.items()})
    varied = [name for name, count in seen.items() if count > 1]
    if len(study.trials) < 3 or not varied or len({trial.value for trial in study.trials}) < 2:
        return {}
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_TOP_SHARE)
    return optuna.importance.get_param_importances(study, evaluator=evaluator, params=sorted(varied))


def plot_importance(ledger: Ledger) -> None:
    shares = importances(ledger)
    figure = Figure(figsize=(8, 1.4 + 0.4 * max(len(shares), 1)), layout="constrained")
    axes = figure.subplots()
    axes.set(title=f"Importance of each key, from {len(ledger.trials)} trials")
    if shares:
        bars = axes.barh(range(len(shares)), list(shares.values()), color=_COLOURS[COMPLETE])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set_yticks(range(len(shares)), list(shares), parse_math=False)
        axes.invert_yaxis()
        axes.set(xlabel="share (PED-ANOVA)", xlim=(0, 1.12 * max(shares.values())))
    else:
        axes.text(0.5, 0.5, "Too few trials differ in their values and scores.", ha="center", va="center")
        axes.set_axis_off()
    figure.savefig(ledger.workdir / "importance.png", dpi=110)
