"""Puts the scene graph task together."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.task import Request, Task
from pipeline.data.cache import cache_folder
from pipeline.data.files import existing_path
from pipeline.data.padding import batch_plan, pad_alike
from pipeline.tasks.sgg import batches, drawing, inference, loss, statistics
from pipeline.tasks.sgg.backbone import Backbone
from pipeline.tasks.sgg.examples import Sampling, SceneDataset, mirror_table
from pipeline.tasks.sgg.features import FeatureStore
from pipeline.tasks.sgg.loading import Data, digest, load_data
from pipeline.tasks.sgg.metrics import RecallEvaluator
from pipeline.tasks.sgg.model import SceneGraphModel
from pipeline.tasks.sgg.scoring import Scorer
from pipeline.tasks.sgg.settings import check_config
from pipeline.tasks.sgg.word_vectors import start_from_word_vectors


def build_task(config: Any, request: Request | None = None) -> Task:
    request = request or Request()
    check_config(config)
    plan = request.plan or batch_plan(config)
    _check_protocol(config, request.assets)
    data = load_data(config, request)
    assets = request.assets or _assets(config, data)
    model, model_notes = _build_model(config, data, request)
    mirrors = config.data.mirror and (config.data.mirror_features or not data.uses_images)
    sampling = Sampling(
        config.data.pairs_per_image,
        config.data.positive_fraction,
        config.data.match_iou,
        config.data.overlap_only,
        config.data.box_jitter,
        mirror_table(data.vocabulary.predicates) if mirrors else None,
    )
    training = dataclasses.replace(sampling, overlap_only=False) if config.data.train_all_pairs else sampling
    features = None
    if data.uses_images:
        features = FeatureStore(
            cache_folder(config.data.cache_dir), config.data.cache_gb, config.model.image_size
        )
    layout = None
    if "train" in data.splits and plan.may_compile:
        layout = batches.plan_layout(data.splits["train"], training, plan.largest_share, config.data.buckets)
    recall = RecallEvaluator(
        data.vocabulary.predicates,
        _zero_shot_table(config, data, assets),
        pair_accuracy=config.model.protocol != "sgdet",
        skip_undetected=config.data.skip_undetected,
    )
    scorer = Scorer(recall, config.model.protocol, data.splits)
    scenes = [scene for split in data.splits.values() for scene in split]
    shown = [name for name in data.splits if name != "train" or request.mode in ("train", "check")]
    return Task(
        model=model,
        loss_fn=loss.loss_fn,
        count_fn=partial(
            loss.count_fn,
            predicts_labels=model.predicts_labels,
            selects_pairs=config.model.head == "squat",
            has_ensemble=model.ensemble is not None,
        ),
        eval_fn=partial(
            inference.eval_fn,
            logit_adjustment=config.model.logit_adjustment,
            rare_share=config.model.rare_share,
        ),
        freeze=["statistics", "backbone"] if features else ["statistics"],
        splits={
            name: SceneDataset(data.splits[name], name, training if name == "train" else sampling, features)
            for name in shown
        },
        collate_fn=batches.collate,
        bucket_fn=partial(batches.collate, layout=layout) if layout else None,
        prepare_fn=features.prepare if features else None,
        encode_fn=partial(batches.encode, features) if features else None,
        cache_fn=partial(features.needed_bytes, scenes=scenes) if features else None,
        align_fn=pad_alike if layout else None,
        score_fn=scorer.score,
        summarize_fn=scorer.summarize,
        baselines={"frequency": inference.frequency_baseline},
        headline=["F1", "R@50", "mR@50"],
        units="Scores run from 0 to 1.",
        predict_fn=partial(inference.predict_fn, vocabulary=data.vocabulary, top_k=config.predict.top_k),
        draw_fn=partial(drawing.draw_fn, vocabulary=data.vocabulary),
        assets=assets,
        data_id=digest(data),
        data_files=data.reading.data_files(partial(_data_files, config, data)),
        notes=[*data.notes, *model_notes],
        pretrained=["backbone.net"] if features and config.model.backbone_weights == "pretrained" else [],
        label_axes=model.label_axes(),
        statistics=["statistics", "frequency_bias"] if config.model.frequency_bias else ["statistics"],
    )


def _check_protocol(config: Any, assets: Mapping[str, Any] | None) -> None:
    """predcls and sgdet share a model, which reads labels; the model of sgcls predicts them."""
    if assets is not None and (assets["protocol"] == "sgcls") != (config.model.protocol == "sgcls"):
        raise InputError(
            f"config.model.protocol={config.model.protocol} needs another model than this run's, which "
            f"was trained for {assets['protocol']}. Only predcls and sgdet can stand in for each other."
        )


def _data_files(config: Any, data: Data) -> list[Path]:
    files = [scene.image for scenes in data.splits.values() for scene in scenes if scene.image]
    if config.data.zero_shot:
        files.append(existing_path(config.data.zero_shot, "config.data.zero_shot"))
    return files


def _assets(config: Any, data: Data) -> dict[str, Any]:
    return {
        "classes": list(data.vocabulary.classes),
        "predicates": list(data.vocabulary.predicates),
        "class_ids": [list(entry) for entry in data.class_names.items()],
        "seen_triplets": statistics.seen_triplets(data.splits["train"]),
        "uses_images": data.uses_images,
        "protocol": config.model.protocol,
    }


def _build_model(config: Any, data: Data, request: Request) -> tuple[SceneGraphModel, list[str]]:
    # A checkpoint brings every weight but those that are loaded by name.
    starts_anew = request.assets is None
    backbone = None
    if data.uses_images:
        needed = starts_anew or config.model.backbone_weights == "pretrained"
        backbone = Backbone(config.model, load_weights=needed and request.mode != "check")
    counted = statistics.Statistics(data.vocabulary, data.splits.get("train", ()), config.model.inverses)
    model = SceneGraphModel(config.model, counted, backbone)
    if not (starts_anew and config.model.word_vectors):
        return model, []
    path = existing_path(config.model.word_vectors, "config.model.word_vectors")
    return model, start_from_word_vectors(model, path, data.vocabulary.classes, config.model.embed_dim)


def _zero_shot_table(config: Any, data: Data, assets: Mapping[str, Any]) -> np.ndarray:
    if not config.data.zero_shot:
        return ~statistics.triplet_table(assets["seen_triplets"], data.vocabulary)
    path = existing_path(config.data.zero_shot, "config.data.zero_shot")
    return statistics.triplet_table(statistics.read_triplets(path, data.vocabulary), data.vocabulary)
