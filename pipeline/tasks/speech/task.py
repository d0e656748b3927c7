"""Puts the speech task together."""

import dataclasses
import functools
from functools import partial
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.task import Request, Task
from pipeline.data.cache import cache_folder
from pipeline.data.padding import batch_plan, pad_alike
from pipeline.data.readings import tokenizer_identity
from pipeline.data.records import Tally
from pipeline.data.selection import whole_split
from pipeline.data.tokenizers import SPECIAL_TOKENS, vocabulary
from pipeline.tasks.speech import baselines, batches, drafts, drawing, inference, loss, metrics, parts, pieces
from pipeline.tasks.speech.examples import SpeechDataset, Speller
from pipeline.tasks.speech.features import FeatureStore
from pipeline.tasks.speech.framing import Framing
from pipeline.tasks.speech.heads import Heads
from pipeline.tasks.speech.loading import Data, load_data
from pipeline.tasks.speech.model import Salmonn
from pipeline.tasks.speech.settings import check_config
from pipeline.tasks.speech.whisper import Whisper

_DRAFT_MARKS = 4  # The most tokens that the two line ends around a draft take.


def build_task(config: Any, request: Request | None = None) -> Task:
    request = request or Request()
    check_config(config)
    plan = request.plan or batch_plan(config)
    settings, stored, trains = config.model, request.assets, request.mode in ("train", "check")
    if stored is None and whole_split(request) and settings.llm != parts.RANDOM:
        # Weights that come without a run need no training data: the prompts are the config's, or the data's.
        request = dataclasses.replace(
            request, assets={"prompts": {"train": {}, "test": {}, "test_file": None}}
        )
    data, framing, tally = load_data(config, request), Framing.of(config), Tally()
    is_random = settings.llm == parts.RANDOM
    words = (
        stored["tokens"]
        if stored
        else data.reading.derive(partial(_words, data), "words")
        if is_random
        else []
    )
    tokenizer = parts.load_tokenizer(settings.llm, words)
    speller = Speller(tokenizer, config.data.max_answer_tokens)
    model, base_models = _build_model(settings, framing, tokenizer, weights=request.mode != "check")
    folder = cache_folder(config.data.cache_dir)
    whisper = functools.cache(
        lambda: Whisper(settings.whisper, settings.language, request.device, folder, config.data.cache_gb)
    )
    sources, left_out = drafts.usable_sources(settings, whisper)
    draft_plan = drafts.choose_plan(sources, data.splits.get("train", []), stored)
    if draft_plan and request.mode != "check":  # Drafts also depend on Whisper's decoder.
        base_models["whisper"] = parts.identify(settings.whisper, whisper().model)
    if stored:
        parts.require_same(stored["base_models"], base_models)

    splits = {
        name: SpeechDataset(utterances, data.prompter(name), speller, framing, training=name == "train")
        for name, utterances in data.splits.items()
        if name != "train" or trains
    }
    measured = data.reading.derive(
        lambda: {name: split.measure() for name, split in splits.items()},
        *("sizes", tokenizer_identity(tokenizer), framing),
    )
    for name, split in splits.items():
        _check_lengths(name, split, *measured[name], model, config, tally, drafted=bool(draft_plan))
    sizes = {name: table for name, (table, _) in measured.items()}
    if draft_plan and trains:
        sizes["train"] = batches.sizes_with_drafts(sizes["train"], len(speller.draft("")))
    buckets = None
    if trains and plan.may_compile:
        buckets = batches.plan_buckets(sizes["train"], plan.batch_size, config.data.buckets)
    frozen_encoders = [name for name in model.encoders if settings[f"freeze_{name}"]]
    features = FeatureStore(folder, config.data.cache_gb, frozen_encoders)
    freeze = _frozen_parts(model, settings, frozen_encoders)
    generation = inference.generation_config(config.predict, speller.end)
    count_answers = partial(baselines.usual_answers, data.splits.get("train", []))
    usual = stored["usual_answers"] if stored else data.reading.derive(count_answers, "usual answers")
    answers = {(task, question): text for task, question, text in usual}
    usual_answer = partial(baselines.usual_answer_baseline, answers=answers, speller=speller)
    task = Task(
        model=model,
        loss_fn=loss.loss_fn,
        count_fn=loss.count_fn,
        eval_fn=partial(inference.eval_fn, labelled=request.mode != "predict", generation=generation),
        quick_eval_fn=None
        if config.monitor.decode
        else partial(inference.eval_fn, labelled=True, generation=None),
        empty_fn=loss.empty_fn,
        freeze=freeze,
        splits=splits,
        collate_fn=batches.collate,
        bucket_fn=partial(batches.collate, buckets=buckets) if buckets else None,
        sizes=batches.lengths_of(sizes["train"]).tolist() if trains else None,
        prepare_fn=features.prepare,
        encode_fn=features.encode,
        cache_fn=lambda model: features.needed_bytes(
            model, {one.files: one.samples for one in data.utterances()}.values()
        ),
        align_fn=pad_alike if buckets else None,
        score_fn=partial(metrics.score_fn, speller=speller),
        summarize_fn=metrics.summarize_fn,
        baselines={"usual answer": usual_answer} if answers else {},
        headline=["loss", "token_accuracy", "wer", "exact"],
        units="Scores run from 0 to 1. The loss and wer can be higher.",
        predict_fn=partial(inference.predict_fn, speller=speller, max_samples=framing.max_samples),
        entries_fn=pieces.Joiner(),
        draw_fn=drawing.draw_fn,
        show_fn=drawing.show_fn,
        assets={
            "base_models": base_models,
            "prompts": {
                "train": data.train_prompter.table,
                "test": data.test_prompter.table,
                "test_file": config.data.test_prompts,
            },
            "usual_answers": usual,
            "tokens": tokenizer.convert_ids_to_tokens(range(len(tokenizer))) if is_random else [],
        },
        data_id=data.reading.derive(data.digest, "digest"),
        data_files=data.reading.data_files(lambda: [file for one in data.utterances() for file in one.files]),
        notes=[*data.notes(), *tally.lines(), *left_out],
        pretrained=_pretrained(model, settings),
        label_axes={
            f"llm.{name}.weight": {0: "tokens"} for name in ("model.embed_tokens", "lm_head") if is_random
        },
    )
    if config.monitor.whisper_alone and settings.whisper != parts.RANDOM and request.mode != "predict":
        task = baselines.with_whisper_alone(task, data.asked(), whisper)
    if not draft_plan:
        return task
    model.heads = heads = Heads(draft_plan, whisper())
    hears, aliases = request.mode != "check", drafts.aliases(draft_plan, config.predict.prompt, stored)
    drafter = drafts.Drafter(draft_plan, whisper() if hears else None, heads, features, speller, aliases)
    task = drafts.with_drafts(task, drafter, data.asked(), whisper(), buckets)
    if hears and not stored:
        train = data.splits.get("train", [])
        heads.fit(train, whisper(), framing.max_samples, settings.ctc_steps, config.seed)
    return task


def _build_model(
    settings: Any, framing: Framing, tokenizer: Any, weights: bool
) -> tuple[Salmonn, dict[str, Any]]:
    """The model, and the identity of each base model."""
    encoders = {
        part: parts.load_encoder(settings[part], part, weights=weights)
        for part in parts.ENCODERS
        if settings[part]
    }
    llm = parts.load_llm(settings.llm, settings.llm_dtype, tokenizer, weights=weights)
    identities = {
        part: parts.identify(settings[part], module) for part, module in {**encoders, "llm": llm}.items()
    }
    return Salmonn(settings, framing, encoders, llm), identities


def _words(data: Data) -> list[str]:
    """Those that the language model reads or says in training."""
    train = data.splits.get("train", ())
    asked = {(one.task, one.question): one for one in train}.values()
    prompts = [prompt for one in asked for prompt in data.train_prompter.choices(one)]
    texts = [*(one.text or "" for one in train), *(text for p in prompts for text in (p.before, p.after))]
    return vocabulary(text for text in texts if text not in SPECIAL_TOKENS.values())


def _check_lengths(
    name: str,
    split: SpeechDataset,
    sizes: np.ndarray,
    cut: np.ndarray,
    model: Salmonn,
    config: Any,
    tally: Tally,
    *,
    drafted: bool,
) -> None:
    """Counts cut answers, and refuses a row that the language model has no room for."""
    for index in np.flatnonzero(cut).tolist():
        limit = f"config.data.max_answer_tokens={config.data.max_answer_tokens}"
        tally.add(f"Answers of {name} cut to {limit}", split.utterances[index].id)
    needed = sizes[:, 2] + np.maximum(sizes[:, 1], 0 if name == "train" else config.predict.max_new_tokens)
    needed += config.data.max_answer_tokens + _DRAFT_MARKS if drafted else 0
    room = getattr(model.llm.config, "max_position_embeddings", None)
    if room and needed.max() > room:
        raise InputError(
            f"{split.utterances[int(needed.argmax())].where}: the prompt, audio and answer may take "
            f"{needed.max():,} tokens, and {config.model.llm} has room for {room:,}. Shorten the prompt, or "
            "lower config.data.max_seconds, config.data.max_answer_tokens or config.predict.max_new_tokens."
        )


def _frozen_parts(model: Salmonn, settings: Any, frozen_encoders: list[str]) -> list[str]:
    """The language model is frozen through `requires_grad`, since its LoRA weights train."""
    frozen = [f"encoders.{name}" for name in frozen_encoders]
    frozen += ["qformer"] if settings.freeze_qformer else []
    return frozen + (["projection"] if settings.freeze_projection else [])


def _pretrained(model: Salmonn, settings: Any) -> list[str]:
    """Patterns of the weights that were loaded by name. LoRA's were not, and fit none."""
    named = [f"encoders.{name}" for name in model.encoders if settings[name] != parts.RANDOM]
    own = [name for name, _ in model.llm.named_parameters() if "lora_" not in name]
    endings = {".".join(name.split(".")[-2:]) for name in own if settings.llm != parts.RANDOM}
    return named + [f"llm.*{ending}" for ending in sorted(endings)]
