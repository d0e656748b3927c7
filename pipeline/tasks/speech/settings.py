"""Checks of the speech keys of a config, made before any data is read."""

import math
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data.settings import Range, at_least, below_one, check_keys, check_multiple
from pipeline.tasks.speech.metrics import DECODED
from pipeline.tasks.speech.prompts import AUDIO_MARK, SLOT

_CHOICES = {"data.format": ("auto", "salmonn"), "model.llm_dtype": ("float32", "bfloat16", "float16")}
_RANGES: list[Range] = [
    at_least(
        1,
        "data.batch_size data.buckets model.queries model.qformer_dim model.qformer_layers "
        "model.qformer_heads model.qformer_ffn_dim predict.max_new_tokens predict.beams",
    ),
    at_least(2, "data.max_answer_tokens"),
    at_least(0, "data.demo_size model.lora_rank predict.min_new_tokens"),
    (
        "above 0",
        lambda value: 0 < value < math.inf,
        "model.lora_alpha predict.temperature predict.repetition_penalty",
    ),
    ("a finite number", math.isfinite, "predict.length_penalty"),
    ("above 0 and at most 1", lambda value: 0 < value <= 1, "predict.top_p"),
    below_one("model.dropout"),
    (
        "from 0.02 (one frame) to 30 (all that Whisper hears)",
        lambda value: 0.02 <= value <= 30,
        "data.min_seconds data.max_seconds model.window_seconds model.stride_seconds",
    ),
    ("a hub name or a folder", bool, "model.whisper model.llm"),
]


def check_config(config: Any) -> None:
    check_keys(config, _CHOICES, _RANGES)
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
