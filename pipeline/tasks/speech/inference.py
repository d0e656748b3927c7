"""Decoding, and the record that each example gets."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from pipeline.data.padding import pad_to
from pipeline.tasks.speech.annotations import Utterance
from pipeline.tasks.speech.batches import Batch
from pipeline.tasks.speech.examples import Example, Speller
from pipeline.tasks.speech.framing import RATE
from pipeline.tasks.speech.loss import teacher_forced
from pipeline.tasks.speech.model import Salmonn

Outputs = dict[str, Tensor]
_KEPT_QUESTIONS = 1000


def generation_config(predict: Any, end: int) -> GenerationConfig:
    sampling = {"temperature": predict.temperature, "top_p": predict.top_p, "top_k": 0}
    return GenerationConfig(
        max_new_tokens=predict.max_new_tokens,
        min_new_tokens=predict.min_new_tokens or None,
        num_beams=predict.beams,
        do_sample=predict.sample,
        repetition_penalty=predict.repetition_penalty,
        eos_token_id=end,
        pad_token_id=end,
        **(sampling if predict.sample else {}),
        **({"length_penalty": predict.length_penalty} if predict.beams > 1 else {}),
    )


def eval_fn(model: Salmonn, batch: Batch, *, labelled: bool, generation: GenerationConfig | None) -> Outputs:
    """With labels, each row's `loss` and `hits`. With `generation`, `generated` [rows, tokens]."""
    outputs = teacher_forced(model, batch) if labelled else {}
    return {**outputs, "generated": model.generate(batch, generation)} if generation else outputs


def describe(rows: Sequence[Example], outputs: Outputs, speller: Speller) -> list[dict[str, Any]]:
    """What was asked of each row and, if it was decoded, what it answered."""
    records = []
    for index, row in enumerate(rows):
        utterance = row.utterance
        record: dict[str, Any] = {"id": utterance.id, "task": utterance.task, "prompt": str(row.prompt)}
        if utterance.part:
            record["offset"] = utterance.part.start
        if utterance.names[1:]:
            record["expand_wav"] = list(utterance.names[1:])
        if "generated" in outputs:
            output, ended = speller.text(outputs["generated"][index].tolist())
            record.update(output=output, empty=not output, unfinished=not ended)
        records.append(record)
    return records


def predict_fn(
    examples: list[Example], outputs: Outputs, *, speller: Speller, max_samples: int
) -> list[dict[str, Any]]:
    lengths = [example.utterance.samples for example in examples]
    return [
        {**record, "seconds": round(samples / RATE, 3), "cut": samples > max_samples}
        for record, samples in zip(describe(examples, outputs, speller), lengths, strict=True)
    ]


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
    """Answers without listening. It has no probabilities, and so no loss."""
    texts = [answers.get((task, question), answers.get((task, ""), "")) for task, question in batch["asked"]]
    rows = [torch.tensor(speller.answer(text)[0]) for text in texts]
    answer, mask = batch["answer"].cpu(), batch["answer_mask"].cpu()
    length = max(answer.shape[1], *map(len, rows))
    generated = torch.stack([pad_to(row, [length], -1) for row in rows])
    hits = ((generated[:, : answer.shape[1]] == answer) & mask).sum(1)
    return {"loss": torch.full([len(rows)], torch.nan), "hits": hits, "generated": generated}
