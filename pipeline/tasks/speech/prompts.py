"""Prompt files and the template: the text that stands before and after the audio tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.errors import InputError, did_you_mean, listed
from pipeline.data import records
from pipeline.data.records import Tally, located
from pipeline.data.text import read_json
from pipeline.tasks.speech.annotations import DEFAULT_TASK, Utterance, clean_text

AUDIO_MARK = "<SpeechHere>"
SLOT = "{}"
_TAGGED_AUDIO = f"<Speech>{AUDIO_MARK}</Speech>"

PromptTable = Mapping[str, Sequence[str]]
"""Task -> its prompts, each with one audio mark."""

DEFAULT_PROMPTS: PromptTable = {
    DEFAULT_TASK: [
        f"{_TAGGED_AUDIO} {words}"
        for words in ("Transcribe the speech.", "Write down what is said.", "Which words are spoken?")
    ]
}


@dataclass(frozen=True, slots=True)
class Prompt:
    before: str = ""
    after: str = ""

    def __str__(self) -> str:
        return f"{self.before}{AUDIO_MARK}{self.after}"


@dataclass(frozen=True)
class Prompter:
    template: str
    table: PromptTable
    """Empty when there is no prompt file: the model then hears the audio and reads nothing."""

    def choices(self, utterance: Utterance) -> list[Prompt]:
        if not self.table:
            return [Prompt()]
        # The question goes in last, so that nothing in it is taken for a mark or a slot.
        return [
            Prompt(*(part.replace(SLOT, utterance.question) for part in whole.split(AUDIO_MARK)))
            for whole in (self.template.replace(SLOT, prompt) for prompt in self.table[utterance.task])
        ]

    def check(self, utterance: Utterance, key: str, tally: Tally) -> None:
        """`key` is the config key of the table's file."""
        task = utterance.task
        if self.table and task not in self.table:
            raise InputError(
                f"{utterance.where}: the task {task!r} has no prompt.{did_you_mean(task, self.table)} "
                f"There are prompts for {listed(self.table)}; add one to the file of config.{key}."
            )
        asks = [SLOT in prompt for prompt in self.table.get(task, [""])]
        if utterance.question and not all(asks):
            tally.add("Records whose Q is unused, since a prompt has no {} for it", utterance.id)
        if any(asks) and not utterance.question:
            tally.add("Records with no Q for the {} of their prompt", utterance.id)


def read_prompts(path: Path, tally: Tally) -> dict[str, list[str]]:
    """A file that maps each task to a prompt or to a list of them."""
    content, table = read_json(path), {}
    with located(path):
        for name, value in records.mapping(content, "a prompt file").items():
            task = clean_text(name, "a task's name")
            prompts = [
                clean_text(prompt, f"each prompt of {task!r}")
                for prompt in (value if isinstance(value, list) else [value])
            ]
            table[task] = [_with_one_mark(prompt) for prompt in prompts if AUDIO_MARK in prompt]
            if not table[task]:
                raise InputError(
                    f"no prompt of {task!r} has {AUDIO_MARK}. Write one as '{_TAGGED_AUDIO} What is said?'."
                )
            tally.add(f"Prompts dropped for lack of {AUDIO_MARK}", task, len(prompts) - len(table[task]))
        if not table:
            raise InputError("it has no prompts. Add some, or set its config key to none.")
    return table


def free_prompt(text: str) -> str:
    """A prompt typed by the user. The audio comes first unless the text places it."""
    with located("config.predict.prompt"):
        text = clean_text(text, "the prompt")
        return _with_one_mark(text if AUDIO_MARK in text else f"{_TAGGED_AUDIO} {text}")


def _with_one_mark(prompt: str) -> str:
    if prompt.count(AUDIO_MARK) > 1:
        raise InputError(f"{prompt!r} has {AUDIO_MARK} more than once. Keep one; expand_wav joins clips.")
    return prompt
