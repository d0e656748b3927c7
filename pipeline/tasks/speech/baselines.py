"""Answers that are scored beside the model's. They have no probabilities, and so no loss."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from pipeline.core.task import Task
from pipeline.data.padding import pad_to
from pipeline.tasks.speech.annotations import Utterance, is_recognition, read_samples
from pipeline.tasks.speech.batches import Batch
from pipeline.tasks.speech.examples import Speller
from pipeline.tasks.speech.inference import Outputs
from pipeline.tasks.speech.model import Salmonn
from pipeline.tasks.speech.whisper import Whisper

_KEPT_QUESTIONS = 1000


def usual_answers(utterances: Sequence[Utterance]) -> list[list[str]]:
    """[task, question, its most frequent answer] for the most frequent questions; "" stands for any."""
    answers: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for one in utterances:
        for question in dict.fromkeys(("", one.question)):
            answers[one.task, question][one.text or ""] += 1
    frequent = sorted(answers, key=lambda key: -answers[key].total())[:_KEPT_QUESTIONS]
    return [[*key, answers[key].most_common(1)[0][0]] for key in frequent]


def usual_answer_baseline(
    model: Salmonn, batch: Batch, *, answers: Mapping[tuple[str, str], str], speller: Speller
) -> Outputs:
    """Answers without listening."""
    texts = [answers.get((one.task, one.question), answers.get((one.task, ""), "")) for one in batch["asked"]]
    rows = [torch.tensor(speller.answer(text)[0]) for text in texts]
    answer, mask = batch["answer"].cpu(), batch["answer_mask"].cpu()
    length = max(answer.shape[1], *map(len, rows))
    generated = torch.stack([pad_to(row, [length], -1) for row in rows])
    hits = ((generated[:, : answer.shape[1]] == answer) & mask).sum(1)
    return {"loss": torch.full([len(rows)], torch.nan), "hits": hits, "generated": generated}


def with_whisper_alone(task: Task, asked: Iterable[tuple[str, str]], whisper: Callable[[], Whisper]) -> Task:
    """Adds that baseline if any of the (task, question) pairs is recognition."""
    if not any(is_recognition(name) for name, _ in asked):
        return task
    if lack := whisper().lack():
        return replace(task, notes=[*task.notes, f"Whisper alone is not scored, since {lack}."])
    baseline = partial(whisper_baseline, whisper=whisper())
    return replace(task, baselines={**task.baselines, "Whisper alone": baseline})


def whisper_baseline(model: Salmonn, batch: Batch, *, whisper: Whisper) -> Outputs:
    """Whisper's own transcript. It has no answer to a task other than recognition."""
    limit = model.framing.max_samples
    return _as_outputs(
        [
            whisper.transcribe(torch.from_numpy(read_samples(one, limit)))
            if is_recognition(one.task)
            else None
            for one in batch["asked"]
        ]
    )


def draft_baseline(model: Salmonn, batch: Batch) -> Outputs:
    """What the language model was offered, which shows what it adds or loses."""
    return _as_outputs(batch["drafts"])


def _as_outputs(texts: Sequence[str | None]) -> Outputs:
    unknown = torch.full([len(texts)], torch.nan)
    return {"loss": unknown, "hits": unknown, "texts": texts}
