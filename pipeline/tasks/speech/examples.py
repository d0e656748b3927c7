"""Utterances as examples: sound padded to whole windows, and the tokens of a prompt and an answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pipeline.data.padding import pad_to
from pipeline.tasks.speech.annotations import Utterance, read_samples
from pipeline.tasks.speech.framing import FRAME_SAMPLES, Framing
from pipeline.tasks.speech.prompts import Prompt, Prompter

_REMEMBERED_PROMPTS = 10_000
_MEASURED_TOGETHER = 1000


@dataclass(frozen=True, eq=False)
class Example:
    utterance: Utterance
    prompt: Prompt
    wave: Tensor
    """float32 [frames * 320] at 16 kHz."""
    before: list[int]
    """The start token, and the prompt up to the audio."""
    audio_tokens: int
    after: list[int]
    answer: list[int]
    """With the end token; empty in prediction."""
    training: bool

    @property
    def frames(self) -> int:
        return len(self.wave) // FRAME_SAMPLES

    @property
    def prompt_length(self) -> int:
        return len(self.before) + self.audio_tokens + len(self.after)


class Speller:
    """Text to tokens and back. Each piece is tokenised apart, so that no token spans the audio."""

    def __init__(self, tokenizer: Any, max_answer_tokens: int) -> None:
        self.tokenizer, self.max_answer_tokens = tokenizer, max_answer_tokens
        self.end = tokenizer.eos_token_id
        self._start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        self._prompts: dict[Prompt, tuple[list[int], list[int]]] = {}

    def prompt(self, prompt: Prompt) -> tuple[list[int], list[int]]:
        """A template may spell special tokens, as chat formats do."""
        if prompt not in self._prompts:
            if len(self._prompts) >= _REMEMBERED_PROMPTS:
                self._prompts.clear()
            self._prompts[prompt] = self._start + self._encode(prompt.before), self._encode(prompt.after)
        return self._prompts[prompt]

    def answer(self, text: str | None) -> tuple[list[int], bool]:
        """The tokens, with the end token even after a cut, and whether there was a cut."""
        return self.answers([text])[0]

    def answers(self, texts: Sequence[str | None]) -> list[tuple[list[int], bool]]:
        encoded, most = (
            self._encode([text or "" for text in texts], split_special_tokens=True),
            self.max_answer_tokens,
        )
        return [
            ([], False) if text is None else ([*tokens[: most - 1], self.end], len(tokens) >= most)
            for text, tokens in zip(texts, encoded, strict=True)
        ]

    def draft(self, text: str) -> list[int]:
        """On a line of its own, so that its tokens are those of the same text as an answer."""
        line_end = self._encode("\n")
        return [*line_end, *self.answer(text)[0][:-1], *line_end]

    def text(self, tokens: list[int]) -> tuple[str, bool]:
        """What stands before the end token, and whether there is one."""
        ended = self.end in tokens
        said = tokens[: tokens.index(self.end)] if ended else tokens
        return self.tokenizer.decode(said, skip_special_tokens=True).strip(), ended

    def _encode(self, text: str | list[str], **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]


class SpeechDataset(Dataset[Example]):
    def __init__(
        self,
        utterances: Sequence[Utterance],
        prompter: Prompter,
        speller: Speller,
        framing: Framing,
        *,
        training: bool,
    ) -> None:
        self.utterances, self._prompter, self._speller = utterances, prompter, speller
        self._framing, self._training = framing, training

    def __len__(self) -> int:
        return len(self.utterances)

    def __getitem__(self, index: int) -> Example:
        utterance, framing = self.utterances[index], self._framing
        choices = self._prompter.choices(utterance)
        prompt = choices[int(torch.randint(len(choices), ())) if self._training else 0]
        samples = torch.from_numpy(read_samples(utterance, framing.max_samples))
        frames = framing.frames(len(samples))
        before, after = self._speller.prompt(prompt)
        answer, _ = self._speller.answer(utterance.text)
        wave = pad_to(samples, [frames * FRAME_SAMPLES])
        return Example(utterance, prompt, wave, before, framing.tokens(frames), after, answer, self._training)

    def measure(self) -> tuple[np.ndarray, np.ndarray]:
        """int [examples, 3]: frames, answer tokens, and the longest prompt's tokens with the audio's.

        Also bool [examples]: whose answers are cut. No sound is read.
        """
        rows, words = [], {}
        for start in range(0, len(self), _MEASURED_TOGETHER):
            utterances = self.utterances[start : start + _MEASURED_TOGETHER]
            answers = self._speller.answers([one.text for one in utterances])
            for one, (answer, is_cut) in zip(utterances, answers, strict=True):
                if (asked := (one.task, one.question)) not in words:
                    prompts = map(self._speller.prompt, self._prompter.choices(one))
                    words[asked] = max(len(before) + len(after) for before, after in prompts)
                frames = self._framing.frames(one.samples)
                rows.append((frames, len(answer), words[asked] + self._framing.tokens(frames), is_cut))
        table = np.array(rows, np.int64).reshape(-1, 4)
        return table[:, :3], table[:, 3] > 0
