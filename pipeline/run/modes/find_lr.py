"""`--mode=find_lr`: raises the learning rate step by step, and plots the loss against it."""

import contextlib
import copy
import logging
import math
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from pipeline import atomic
from pipeline.core.errors import InputError, RunError
from pipeline.core.task import Request
from pipeline.data import order
from pipeline.run.config import unused_keys
from pipeline.run.config.paths import PathLike
from pipeline.run.feed import loading
from pipeline.run.feed.training import TrainingBatches
from pipeline.run.loop import compiling, solver
from pipeline.run.loop.durations import Calendar
from pipeline.run.modes import opening
from pipeline.run.modes.context import Context, run_context
from pipeline.run.processes import exchange
from pipeline.run.store import warm_start

log = logging.getLogger(__name__)

_SMOOTHING = 0.85
_FEWEST_POINTS = 10
_RISE_TO_STOP = 3.0  # Times the first loss's size.
_OWN_OPTIMIZER_SPAN = 1e-4, 1e3


def find_lr(config: ConfigDict, output: PathLike = "find_lr.png") -> float:
    """Suggests `optim.lr`: a tenth of the rate at which the smoothed loss was lowest. Only the plot is kept.

    For a task with an `optimizer_fn`, it sweeps and returns a factor on that optimizer's rates.

    Args:
        config: As for `train`. `config.find_lr` sets the range and the number of steps.
        output: The plot, a .png, .svg or .pdf file.
    """
    path = opening.output_path(output, ".png", ".svg", ".pdf")
    with run_context(config) as context:
        unused_keys.check(context.config, refuse=True)
        rates, losses, is_factor = _sweep(context)
        smooth = _smoothed(losses)
        lowest = int(smooth.argmin()) if len(smooth) else 0
        if len(smooth) < _FEWEST_POINTS or lowest < _FEWEST_POINTS // 2:
            raise RunError(
                "The loss did not fall at any rate of the sweep. Try a lower config.find_lr.start, or a "
                "larger config.data.batch_size for a steadier loss."
            )
        suggestion = float(f"{rates[lowest] / 10:.1e}")
        label = "factor on the optimizer's rates" if is_factor else "optim.lr"
        exchange.on_main(context.group, lambda: _plot(path, rates, losses, smooth, suggestion, label))
        if lowest == context.config.find_lr.steps - 1:
            log.warning("The loss was still falling at the end of the sweep, so a higher rate may be better.")
        use = (
            f"Multiply your optimizer's rates by {suggestion:g}."
            if is_factor
            else f"--config.optim.lr={suggestion:g}"
        )
        log.info(
            "The loss was lowest at %.2g; the plot is in %s. To use a tenth of that:\n  %s",
            rates[lowest],
            path,
            use,
        )
    return suggestion


def _sweep(context: Context) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each applied step's rate and loss until the loss diverges, and whether the rate is a factor."""
    task, config = context.build_task(Request("train")), copy.deepcopy(context.config)
    settings, is_factor = config.find_lr, task.optimizer_fn is not None
    if settings.start >= settings.stop:
        raise InputError("config.find_lr.start must be below config.find_lr.stop.")
    solver.check_batch_size(context.feed.plan, task)
    warm_start.warm_start(config, task)
    calendar = Calendar.of(config, task)
    horizon = config.optim.horizon or calendar.total_steps(config)
    if not is_factor:
        config.optim.update(lr=1.0, schedule="constant", warmup_steps=0, decay_drop=0.0)
    optimizer = solver.optimizer_for(task, config, horizon, calendar)
    state = solver.first_state(config, task, optimizer, context.device, context.group)
    loading.prepare(state)

    step_fn, rates, losses = compiling.donating_step(False, task.step_fn), [], []
    low, high = _OWN_OPTIMIZER_SPAN if is_factor else (settings.start, settings.stop)
    batches = TrainingBatches(state, context.feed, range(settings.steps))
    with contextlib.closing(batches), order.generators_kept():
        for step, rate in enumerate(np.geomspace(low, high, settings.steps).tolist()):
            batch = batches.next(state)
            order.seed_generators("step", config.seed, step, context.group.rank)
            state, metrics = step_fn(state.with_hyperparams(lr_scale=rate), batch)
            if not math.isfinite(loss := float(metrics["loss"])):
                break
            if not metrics["skipped"]:
                rates.append(rate)
                losses.append(loss)
                if _smoothed(np.array(losses))[-1] > losses[0] + _RISE_TO_STOP * abs(losses[0]):
                    break
    return np.array(rates), np.array(losses), is_factor


def _smoothed(losses: np.ndarray) -> np.ndarray:
    """An exponential moving average, without its bias toward 0 at the start."""
    weights = _SMOOTHING ** np.arange(len(losses))
    return np.convolve(losses, weights)[: len(losses)] / weights.cumsum() if len(losses) else losses


def _plot(
    path: Path, rates: np.ndarray, losses: np.ndarray, smooth: np.ndarray, suggestion: float, label: str
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(rates, losses, color="0.75", linewidth=1, label="each step")
    axes.plot(rates, smooth, color="C0", linewidth=2, label="smoothed")
    axes.axvline(suggestion, color="C3", linestyle="--", label=f"suggested: {suggestion:g}")
    # The divergence at the end would flatten the part that matters.
    low, high = losses.min(), losses[: smooth.argmin() + 1].max()
    axes.set(
        xscale="log",
        xlabel=label,
        ylabel="training loss",
        ylim=(low - (high - low) / 20, high + (high - low) / 4),
    )
    axes.legend(loc="lower left")
    opening.say_if_replacing(path)
    with atomic.replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=120)
