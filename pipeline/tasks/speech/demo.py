"""Generated sounds, and three things to ask about them, in SALMONN's format."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from pipeline.tasks.speech.framing import RATE

VERSION = 1  # Raise it when the data changes: generated folders are kept in the cache.
SOUNDS = ("hum", "beep", "whistle", "hiss", "chirp")
PITCHES = {"hum": 180, "beep": 900, "whistle": 3200}
SECONDS = 0.34
_AUDIO = "<Speech><SpeechHere></Speech>"
PROMPTS = {
    "asr": [f"{_AUDIO} Name the sounds in order.", f"{_AUDIO} Write down what you hear."],
    "count": [f"{_AUDIO} How many sounds are there?", f"{_AUDIO} Count the sounds."],
    "QA": [f"{_AUDIO} {{}}"],
}
_NUMBERS = ("one", "two", "three")
_SEEDS = {"train": 0, "valid": 1, "test": 2}


def write_splits(folder: Path, clips: int) -> None:
    """`clips` training records, an eighth as many for validation and for test, and the prompt files."""
    for split in _SEEDS:
        _write_split(folder, split, clips)
    (folder / "train_prompt.json").write_text(json.dumps(PROMPTS, indent=1))
    (folder / "test_prompt.json").write_text(
        json.dumps({task: PROMPTS[task][0] for task in PROMPTS}, indent=1)
    )


def write_demo(config: Any, folder: Path) -> Path:
    """Writes the demo's test split, and returns its annotation file."""
    return _write_split(folder, "test", config.data.demo_size)


def _write_split(folder: Path, split: str, clips: int) -> Path:
    generator = np.random.RandomState(_SEEDS[split])
    (folder / split).mkdir(parents=True, exist_ok=True)
    annotations = []
    for index in range(clips if split == "train" else max(4, clips // 8)):
        names = [SOUNDS[choice] for choice in generator.randint(len(SOUNDS), size=generator.randint(1, 4))]
        path = f"{split}/{index:04d}.wav"
        soundfile.write(folder / path, np.concatenate([_sound(name, generator) for name in names]), RATE)
        questions = [
            {"task": "asr", "text": " ".join(names)},
            {"task": "count", "text": _NUMBERS[len(names) - 1]},
            {"task": "asr", "text": " ".join(names)},
            {"task": "QA", "Q": "Which sound comes first?", "text": names[0]},
        ]
        annotations.append({"path": path, **questions[index % len(questions)]})
    (folder / f"{split}.json").write_text(json.dumps({"annotation": annotations}, indent=1))
    return folder / f"{split}.json"


def _sound(name: str, generator: np.random.RandomState) -> np.ndarray:
    """One sound at a random pitch, loudness and onset, over faint noise."""
    time = np.arange(round(SECONDS * RATE)) / RATE
    shift = generator.uniform(0.9, 1.1)
    if name == "hiss":
        wave = generator.normal(0, 0.4, len(time))
    elif name == "chirp":
        wave = np.sin(2 * np.pi * shift * (1200 * time + 7000 * time**2))
    else:
        wave = np.sin(2 * np.pi * shift * PITCHES[name] * time)
    start = generator.uniform(0.01, 0.06)
    envelope = np.clip(np.minimum(time - start, start + 0.26 - time) / 0.02, 0, 1)
    return generator.uniform(0.2, 0.5) * envelope * wave + generator.normal(0, 0.002, len(time))
