"""Puts the planning task together."""

import dataclasses
from functools import partial
from typing import Any

import torch

from pipeline.core.task import Request, Task
from pipeline.tasks.planning import batches, drawing, inference, loss, metrics
from pipeline.tasks.planning.camera import Camera, View
from pipeline.tasks.planning.examples import ClipDataset, SegmentDataset
from pipeline.tasks.planning.frames import Decoder
from pipeline.tasks.planning.labels import anchor_times
from pipeline.tasks.planning.loading import load_data, typical_modes
from pipeline.tasks.planning.model import Planner
from pipeline.tasks.planning.settings import check_config
from pipeline.tasks.planning.sources import COMMA

_COMMA_RATE = 20.0


def build_task(config: Any, request: Request | None = None) -> Task:
    request = request or Request()
    check_config(config)
    if request.mode == "predict" and request.assets is None:
        request = dataclasses.replace(request, assets=_assumed_assets(config.data))
    data, weight = load_data(config, request), config.model.regression_weight
    # A checkpoint brings every weight, since the backbone trains too.
    load_weights = request.assets is None and request.mode != "check"
    model = Planner(config.model, len(data.seconds), load_weights=load_weights, seconds=data.seconds)
    if config.model.start_from_labels and data.sample is not None:
        model.start_from(torch.from_numpy(typical_modes(data.sample, config.model.modes)))

    camera = Camera(**config.data.camera) if data.format == COMMA else None
    view = View((config.model.image_width, config.model.image_height), camera)
    decoder = Decoder(view, config.data.cache_dir, config.data.cache_gb)
    splits: dict[str, Any] = {
        name: SegmentDataset(segments, decoder, mirror=config.model.mirror_average)
        for name, segments in data.splits.items()
    }
    if "train" in splits:
        splits["train"] = ClipDataset(
            data.splits["train"],
            decoder,
            config.data.clip_frames,
            config.data.window_frames,
            mirror=config.data.mirror,
            color_jitter=config.data.color_jitter,
            cutout=config.data.cutout,
        )
    if request.mode not in ("train", "check"):
        splits.pop("train", None)
    baselines = {"mean trajectory": partial(inference.mean_baseline, mean=data.mean)}
    if data.has_velocities:
        baselines["constant velocity"] = partial(inference.constant_velocity_baseline, seconds=data.seconds)
    by_id = {segment.id: segment for segment in data.splits.get("predict", ())}
    files_fn = partial(drawing.files_fn, segments=by_id, view=view, rate=data.timing.frame_rate)
    return Task(
        model=model,
        loss_fn=partial(
            loss.loss_fn, weight=weight, window_frames=min(config.data.window_frames, config.data.clip_frames)
        ),
        eval_fn=inference.eval_fn,
        recurrence=batches.recurrence(model, config.data),
        splits=splits,
        collate_fn=batches.collate,
        bucket_fn=batches.collate,  # Windows have fixed shapes already.
        cache_fn=lambda _: sum(decoder.cached_bytes(one) for split in data.splits.values() for one in split),
        score_fn=partial(metrics.score_fn, weight=weight),
        summarize_fn=metrics.summarize_fn,
        baselines=baselines,
        headline=metrics.HEADLINE,
        units="Errors are in metres (l2_dist in square metres). AP and cls_acc run from 0 to 1.",
        predict_fn=partial(inference.predict_fn, seconds=data.seconds),
        draw_fn=partial(drawing.draw_fn, view=view),
        files_fn=files_fn if config.predict.video else None,
        assets=data.assets(),
        data_id=data.digest,
        data_files=data.reading.data_files(
            lambda: [file for split in data.splits.values() for one in split for file in one.files]
        ),
        notes=data.notes,
    )


def _assumed_assets(data: Any) -> dict[str, Any]:
    """Weights that come without a run are taken to have been trained on comma2k19's layout."""
    return {
        "format": COMMA,
        "frame_rate": data.frame_rate or _COMMA_RATE,
        "anchors": list(anchor_times(data.horizon_seconds, data.anchors, data.anchor_power)),
        "mean_trajectory": [],
    }
