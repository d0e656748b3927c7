"""A shipped task as a peer's job. The peer gets the task's readers, feature cache, order and metrics."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.runs.job import Job, Settings
from benchmarks.task_module import TaskModule
from benchmarks.workloads import MODELS, Workload
from pipeline.core.batches import to_device
from pipeline.core.task import Batch, Scores
from pipeline.data.order import Order
from pipeline.run.feed.loading import Feed, asks_for
from pipeline.run.loop import scoring


def task_job(settings: Settings, compile: bool) -> Job:
    data = Path(settings.data) if settings.data else None
    config = Workload(MODELS[settings.model], data, settings.overrides).config(("compile", "off"))
    device = torch.device(settings.device)
    module = TaskModule(config, device)
    task, model = module.task, module.model
    if compile:
        module.spare_recurrent_layers()
    options = {"num_workers": config.data.num_workers, "pin_memory": device.type == "cuda"}

    def encoded(batch: Batch) -> Batch:
        with torch.no_grad():
            return task.encode_fn(model, batch) if task.encode_fn else batch

    def batches() -> Iterator[Batch]:
        train, recurrence = task.splits["train"], task.recurrence
        order = Order(len(train), config.data.batch_size, config.seed, task.sizes, task.sample_weights)
        sampler: Any = map(order.batch, itertools.count())
        cut = recurrence.window_fn if recurrence else None
        for batch in map(
            encoded, DataLoader(train, batch_sampler=sampler, collate_fn=task.collate_fn, **options)
        ):
            for index in range(recurrence.windows if recurrence else 1):
                yield to_device(cut(batch, index) if cut else batch, device)

    def score(eval_fn: Callable[..., Any] | None) -> float:
        collate = task.eval_collate_fn or task.collate_fn
        assert eval_fn and collate and task.score_fn and task.summarize_fn  # noqa: PT018
        with_examples, totals = asks_for(task.score_fn, "examples"), scoring.Totals()
        loader = DataLoader(
            task.splits["val"],
            Feed.of(config).eval_batch_size,
            collate_fn=lambda examples: (collate(examples), {"examples": examples} if with_examples else {}),
            **options,
        )
        for batch, more in loader:
            batch = to_device(encoded(batch), device)
            scoring.add(totals, scoring.on_host(task.score_fn(batch, eval_fn(model, batch), **more), False))
        summary = task.summarize_fn(totals)
        return (summary.metrics if isinstance(summary, Scores) else summary)[config.monitor.metric]

    def conclude() -> list[float]:
        return [
            score(fn) for fn in [*([task.eval_fn] if task.quick_eval_fn else []), *task.baselines.values()]
        ]

    return Job(settings, module, batches(), lambda: score(task.quick_eval_fn or task.eval_fn), conclude)
