"""A clip's spectrogram with its prompt and answers, and its sound and text for TensorBoard."""

import functools
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from transformers import WhisperFeatureExtractor

from pipeline.core.task import Audio
from pipeline.data.drawing import draw_tag, font
from pipeline.tasks.speech.encoders import log_mel
from pipeline.tasks.speech.examples import Example
from pipeline.tasks.speech.framing import RATE
from pipeline.tasks.speech.metrics import normalize

_WIDTH, _HEIGHT, _MARGIN, _LINE, _LABEL_WIDTH = 720, 160, 8, 18, 76
_LINE_CHARACTERS, _MAX_LINES = 80, 6
_RIGHT, _WRONG = (0, 120, 40), (190, 30, 30)


def draw_fn(example: Example, record: Mapping[str, Any] | None) -> Image.Image:
    texts, lines = _texts(example, record), []
    for label, text in texts.items():
        ink: Any = "black"
        if label == "output" and record and "reference" in texts:
            ink = _RIGHT if normalize(record["output"]) == normalize(texts["reference"]) else _WRONG
        wrapped = textwrap.wrap(text, _LINE_CHARACTERS, max_lines=_MAX_LINES) or [""]
        lines += [("" if number else label, line, ink) for number, line in enumerate(wrapped)]
    picture = Image.new("RGB", (_WIDTH, _HEIGHT + 2 * _MARGIN + _LINE * len(lines)), "white")
    picture.paste(_spectrogram(example))
    draw = ImageDraw.Draw(picture)
    draw_tag(draw, (0, 0), f"{example.utterance.id}  ({example.utterance.task})", "black")
    length = f"{len(example.wave) / RATE:.2f} s, {example.audio_tokens} audio tokens"
    draw_tag(draw, (_WIDTH, 0), length, "black", anchor="ra")
    for number, (label, line, ink) in enumerate(lines):
        top = _HEIGHT + _MARGIN + _LINE * number
        draw.text((_MARGIN, top), label, "grey", font())
        draw.text((_MARGIN + _LABEL_WIDTH, top), line, ink, font())
    return picture


def show_fn(example: Example, record: Mapping[str, Any] | None) -> dict[str, str | Audio]:
    # Indented, so that TensorBoard's Markdown leaves the prompt's tags alone.
    text = "\n".join(f"{label}: {text}" for label, text in _texts(example, record).items())
    return {"audio": Audio(example.wave.clamp(-1, 1), RATE), "text": textwrap.indent(text, "    ")}


def _texts(example: Example, record: Mapping[str, Any] | None) -> dict[str, str]:
    texts = {"prompt": str(example.prompt)}
    if example.utterance.text is not None:
        texts["reference"] = example.utterance.text
    if record and record.get("draft") is not None:
        texts["draft"] = record["draft"] or "(empty)"
    if record:
        texts["output"] = record["output"] or "(empty)"
    return texts


def _spectrogram(example: Example) -> Image.Image:
    import matplotlib

    mel = log_mel(_extractor(), example.wave).numpy()[::-1]
    colours = matplotlib.colormaps["magma"]((mel - mel.min()) / max(np.ptp(mel), 1e-6), bytes=True)
    return Image.fromarray(colours[..., :3]).resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR)


@functools.cache
def _extractor() -> Any:
    return WhisperFeatureExtractor()
