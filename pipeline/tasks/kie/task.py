"""Puts the information extraction task together."""

from functools import partial
from typing import Any

from pipeline.core.errors import InputError
from pipeline.core.task import Request, Task
from pipeline.data.cache import cache_folder
from pipeline.data.padding import Buckets, batch_plan
from pipeline.tasks.kie import batches, drawing, inference, loss, metrics, text_output
from pipeline.tasks.kie.examples import DocumentDataset
from pipeline.tasks.kie.loading import digest, load_data
from pipeline.tasks.kie.model import PickModel
from pipeline.tasks.kie.settings import check_config
from pipeline.tasks.kie.tagging import BOX, DOCUMENT, ENTITY
from pipeline.tasks.kie.tags import tag_names
from pipeline.tasks.kie.text_encoder import TextStore, needed_bytes


def build_task(config: Any, request: Request | None = None) -> Task:
    request = request or Request()
    check_config(config)
    plan = request.plan or batch_plan(config)
    data = load_data(config, request)
    entities, vocabulary, tags = data.entities, data.vocabulary, tag_names(data.entities)
    trains = request.mode in ("train", "check")
    # A checkpoint brings the backbone's weights, since it trains too.
    load_weights = request.assets is None and request.mode != "check"
    linked = data.tagging == ENTITY and config.model.link_dim > 0
    model = PickModel(config.model, vocabulary, len(tags), load_weights=load_weights, linked=linked)
    tokenizer = model.text_encoder.tokenizer if model.text_encoder else None
    store = (
        TextStore(cache_folder(config.data.cache_dir), config.data.cache_gb) if model.text_encoder else None
    )
    layout = None
    if trains and plan.may_compile:
        plan_fn = partial(batches.plan_layout, data.splits["train"], plan.largest_share, config.data.buckets)
        layout = data.reading.derive(plan_fn, "layout", plan.largest_share, types=(batches.Layout, Buckets))
    reader = inference.Reader(
        entities,
        data.tagging != DOCUMENT,
        config.predict.min_confidence,
        whole_boxes=data.tagging == BOX,
        lists_entities=data.tagging == ENTITY,
    )
    has_keys = data.reading.derive(lambda: all(one.keys is not None for one in data.documents()), "has keys")
    if request.mode == "train" and "string_" in config.monitor.metric and not has_keys:
        raise InputError(
            f"config.monitor.metric={config.monitor.metric} needs a key file for each document. "
            "Without them, set --config.monitor.metric=entity_f1 or overall-mEF."
        )
    images = data.reading.data_files(lambda: [one.image for one in data.documents() if one.image])
    return Task(
        model=model,
        loss_fn=partial(loss.loss_fn, graph_weight=config.model.graph_loss_weight),
        eval_fn=partial(inference.eval_fn, constrained=config.predict.constrained),
        empty_fn=partial(loss.empty_fn, outside=tags.index("O")),
        freeze=["text_encoder"] if store else (),
        splits={
            name: DocumentDataset(
                documents, vocabulary, entities, config, name == "train", linked=linked, tokenizer=tokenizer
            )
            for name, documents in data.splits.items()
            if name != "train" or trains
        },
        collate_fn=partial(batches.collate, layout=None),
        bucket_fn=partial(batches.collate, layout=layout) if layout else None,
        sizes=data.reading.derive(partial(batches.sizes_of, data.splits["train"]), "sizes")
        if trains
        else None,
        prepare_fn=store.prepare if store else None,
        encode_fn=store.encode if store else None,
        cache_fn=(lambda model: needed_bytes(model, data.documents())) if store else None,
        align_fn=batches.align if layout else None,
        score_fn=partial(metrics.score_fn, reader=reader),
        summarize_fn=partial(metrics.summarize_fn, entities=entities),
        baselines={"gold tags": inference.gold_baseline},
        headline=["string_f1", "overall-mEF"] if has_keys else ["entity_f1", "overall-mEF"],
        units="Scores run from 0 to 1.",
        predict_fn=partial(inference.predict_fn, reader=reader),
        draw_fn=partial(drawing.draw_fn, entities=entities),
        files_fn=text_output.files_fn if config.predict.pick_text else None,
        assets={
            "entities": entities,
            "tags": tags,
            "characters": vocabulary.characters,
            "words": vocabulary.words,
            "tagging": data.tagging,
        },
        data_id=data.reading.derive(partial(digest, data), "digest"),
        data_files=images if config.model.backbone != "none" else (),
        notes=data.notes,
        pretrained=["text_encoder"] if store else (),
        label_axes=model.label_axes(),
    )
