"""Checks of the speech keys of a config, made before any data is read."""

import math
from typing import Any

from pipeline.core.errors import InputError
from pipeline.keys import (
    BELOW_ONE,
    POSITIVE,
    SHARE,
    Check,
    Effect,
    Keys,
    Table,
    at_least,
    check_keys,
    check_multiple,
    one_of,
)
from pipeline.tasks.speech.draft_plan import SOURCES
from pipeline.tasks.speech.metrics import DECODED
from pipeline.tasks.speech.prompts import AUDIO_MARK, SLOT

KEYS: Table = (
    Keys("data.format", one_of(("auto", "salmonn", "manifest", "lhotse", "table", "librispeech"))),
    Keys("data.text_field", before=""),
    Keys("model.llm_dtype", one_of(("float32", "bfloat16", "float16"))),
    Keys(
        """data.buckets model.queries model.qformer_dim model.qformer_layers model.qformer_heads
        model.qformer_ffn_dim predict.max_new_tokens predict.beams""",
        at_least(1),
    ),
    Keys("data.max_answer_tokens", at_least(2)),
    Keys("data.demo_size model.lora_rank predict.min_new_tokens", at_least(0)),
    Keys("model.lora_alpha predict.temperature predict.repetition_penalty", POSITIVE),
    Keys("predict.length_penalty", Check("a finite number", math.isfinite)),
    Keys("predict.top_p", SHARE),
    Keys(
        "data.min_seconds data.max_seconds model.window_seconds model.stride_seconds",
        Check("from 0.02 (one frame) to 30 (all that Whisper hears)", lambda value: 0.02 <= value <= 30),
    ),
    Keys("model.whisper model.llm", Check("a hub name or a folder", bool)),
    Keys("data.train_prompts data.test_prompts", effect=Effect.PLACE),
    Keys("model.dropout", BELOW_ONE),
    Keys(
        "model.drafts",
        Check(f"a list of any of {', '.join(SOURCES)}", lambda names: set(names) <= set(SOURCES)),
        before=(),
    ),
    Keys("model.ctc_steps", at_least(1), before=1000),
    Keys("model.language", before=""),
    Keys("monitor.whisper_alone", effect=Effect.NONE, before=False),
    Keys(
        "predict.piece_seconds",
        Check("0 (no pieces), or from 1 to 30", lambda value: value == 0 or 1 <= value <= 30),
        before=0.0,
    ),
)


def check_config(config: Any) -> None:
    check_keys(config, KEYS)
    check_multiple(config, "model.qformer_dim", "model.qformer_heads")
    data, model, predict = config.data, config.model, config.predict
    conflicts = {
        f"config.data.template={data.template!r} needs one {SLOT} for the prompt, and no {AUDIO_MARK}.": (
            data.template.count(SLOT) != 1 or AUDIO_MARK in data.template
        ),
        "config.data.min_seconds should not exceed config.data.max_seconds.": data.min_seconds
        > data.max_seconds,
        "config.model.stride_seconds above config.model.window_seconds would skip some of the sound.": (
            model.stride_seconds > model.window_seconds
        ),
        "config.model.freeze_llm=False needs config.model.llm_dtype=float32, at any config.precision.": (
            not model.freeze_llm and model.llm_dtype != "float32"
        ),
        "config.model.freeze_audio_encoder=False needs config.compile=off: each clip has its own shape.": (
            model.audio_encoder and not model.freeze_audio_encoder and config.compile != "off"
        ),
        f"config.monitor.metric={config.monitor.metric} needs config.monitor.decode=True.": (
            config.monitor.metric.rpartition("-")[2] in DECODED and not config.monitor.decode
        ),
        "config.predict.min_new_tokens should not exceed config.predict.max_new_tokens.": (
            predict.min_new_tokens > predict.max_new_tokens
        ),
        "config.predict.temperature and config.predict.top_p need config.predict.sample=True.": (
            not predict.sample and (predict.temperature, predict.top_p) != (1, 1)
        ),
        "config.predict.length_penalty needs config.predict.beams above 1.": (
            predict.beams == 1 and predict.length_penalty != 1
        ),
        "Set config.predict.task or config.predict.prompt, not both.": predict.task and predict.prompt,
    }
    for message, holds in conflicts.items():
        if holds:
            raise InputError(message)
