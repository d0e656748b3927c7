"""Puts the grounding task together."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

from pipeline.core.task import Request, Task
from pipeline.data.padding import batch_plan, round_up
from pipeline.data.readings import tokenizer_identity
from pipeline.data.selection import whole_split
from pipeline.tasks.grounding import batches, drawing, inference, loss, metrics, report
from pipeline.tasks.grounding.examples import EvaluationSet, TrainingSet
from pipeline.tasks.grounding.loading import Data, digest, load_data
from pipeline.tasks.grounding.model import GroundingModel
from pipeline.tasks.grounding.prompts import Prompter
from pipeline.tasks.grounding.settings import check_config
from pipeline.tasks.grounding.text_encoders import SCRATCH, TextMemo, load_tokenizer
from pipeline.tasks.grounding.views import Sizing
from pipeline.tasks.grounding.wording import SEPARATOR, Wording, wordings


def build_task(config: Any, request: Request | None = None) -> Task:
    request, settings = request or Request(), config.model
    check_config(config)
    plan = request.plan or batch_plan(config)
    if request.assets is None and whole_split(request) and settings.text_encoder != SCRATCH:
        # No weight belongs to a class, so weights that come without a run need no training data.
        untrained = {"classes": [], "class_prompts": "", "overrides": {}, "words": []}
        request = dataclasses.replace(request, assets=untrained)
    data = load_data(config, request)
    classes = wordings(data.categories, data.overrides)
    assets = request.assets or data.reading.derive(
        partial(_assets, config, data, classes), "assets", settings.text_encoder
    )
    tokenizer = load_tokenizer(config, assets["words"])
    prompter = Prompter(tokenizer, classes, config.data.max_tokens, config.data.shuffle_classes)
    pretrained_backbone = settings.backbone_weights == "pretrained"
    model = GroundingModel(
        settings, len(tokenizer), pretrained_backbone=pretrained_backbone and request.mode != "check"
    )
    sizing = Sizing(settings.image_size, settings.max_image_size, settings.glip_arithmetic)
    collate = partial(batches.collate, sizing=sizing, grid=model.grid)

    tokens = tokenizer_identity(tokenizer)
    notes, longest = data.reading.derive(
        partial(report.text_notes, data.splits, prompter), "text notes", tokens
    )
    splits: dict[str, Any] = {
        name: EvaluationSet(samples, prompter, sizing)
        for name, samples in data.splits.items()
        if name != "train"
    }
    bucket_fn = sizes = None
    if request.mode in ("train", "check"):
        samples = data.splits["train"]
        train = TrainingSet(samples, prompter, sizing, config, data.reading)
        splits = {"train": train, **splits}
        collate = partial(collate, offered=train.canvases)
        sizes = train.places if len(train.canvases) > 1 else None
        phrases = data.reading.derive(
            lambda: max(len(set(sample.labels.tolist())) for sample in samples), "phrases"
        )
        bucket_fn = partial(collate, text_shape=(phrases, round_up(longest, 4))) if plan.may_compile else None
        notes.append(
            f"Training canvases: {', '.join(f'{width} x {height}' for width, height in train.canvases)}"
        )
        survey = partial(report.anchor_notes, samples, sizing, model.grid, thorough=request.mode == "check")
        notes += data.reading.derive(survey, "anchor notes", sizing, model.grid)
    if settings.text_encoder == SCRATCH:
        notes += data.reading.derive(partial(report.word_notes, data.splits, prompter), "word notes", tokens)

    memo = TextMemo() if settings.freeze_text else None
    frozen = model.backbone.frozen_modules(settings.frozen_stride, settings.freeze_batchnorm)
    return Task(
        model=model,
        loss_fn=partial(loss.loss_fn, mlm_weight=settings.mlm_weight),
        count_fn=loss.count_fn,
        eval_fn=partial(inference.eval_fn, config=settings, memo=memo),
        empty_fn=loss.empty_fn,
        freeze=[f"backbone.{name}" for name in frozen] + ["text_encoder"] * settings.freeze_text,
        splits=splits,
        collate_fn=collate,
        bucket_fn=bucket_fn,
        sizes=sizes,
        prepare_fn=memo.forget if memo else None,
        encode_fn=memo.encode_batch if memo else None,
        score_fn=metrics.score_fn,
        summarize_fn=partial(metrics.summarize_fn, categories=data.categories),
        headline=["AP", "AP50", "AR@100", "recall@1"],
        units="Scores run from 0 to 1.",
        predict_fn=partial(inference.predict_fn, categories=data.categories, folder=data.image_folder),
        entries_fn=inference.entries_fn,
        draw_fn=partial(drawing.draw_fn, categories=data.categories, min_score=config.predict.picture_score),
        preview_fn=partial(
            drawing.preview_fn, sizing=sizing, count=config.data.preview_rows, tokenizer=tokenizer
        ),
        assets=assets,
        data_id=data.reading.derive(partial(digest, data), "digest"),
        data_files=data.reading.data_files(
            lambda: [one.image for samples in data.splits.values() for one in samples if one.image]
        ),
        notes=[*data.notes, *notes],
        pretrained=["backbone.net"] * pretrained_backbone
        + ["text_encoder"] * (settings.text_encoder != SCRATCH and settings.text_weights == "pretrained"),
        label_axes=_label_axes(settings),
    )


def _assets(config: Any, data: Data, classes: Sequence[Wording]) -> dict[str, Any]:
    words = []
    if config.model.text_encoder == SCRATCH:
        captions = [sample.caption for sample in data.splits.get("train", ()) if sample.caption]
        ends = ["".join(wording) + SEPARATOR for wording in classes]
        ids = load_tokenizer(config, [*captions, *map("".join, classes), *ends]).get_vocab()
        words = sorted(ids, key=ids.get)
    return {
        "classes": [list(category) for category in data.categories],
        "class_prompts": config.data.class_prompts,
        "overrides": {name: list(wording) for name, wording in data.overrides.items()},
        "words": words,
    }


def _label_axes(settings: Any) -> dict[str, dict[int, str]]:
    """No weight belongs to a class, but those of an encoder from scratch belong to its words."""
    if settings.text_encoder != SCRATCH:
        return {}
    names = [
        "text_encoder.embedding.weight",
        *(["mlm_head.3.weight", "mlm_head.3.bias"] if settings.mlm_weight else []),
    ]
    return {name: {0: "words"} for name in names}
