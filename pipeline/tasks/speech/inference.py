"""Decoding, and the record that each example gets."""

from collections.abc import Sequence
from typing import Any

from transformers import GenerationConfig

from pipeline.tasks.speech.batches import Batch
from pipeline.tasks.speech.examples import Example, Speller
from pipeline.tasks.speech.framing import RATE
from pipeline.tasks.speech.loss import teacher_forced
from pipeline.tasks.speech.model import Salmonn

Outputs = dict[str, Any]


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
    outputs: Outputs = teacher_forced(model, batch) if labelled else {}
    outputs = {**outputs, "drafts": batch["drafts"]} if "drafts" in batch else outputs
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
        if utterance.piece:
            record["piece"] = {"start": round(utterance.piece.start, 3), "is_last": utterance.piece.is_last}
        if "drafts" in outputs:
            record["draft"] = outputs["drafts"][index]
        if "texts" in outputs and (text := outputs["texts"][index]) is not None:
            record.update(output=text, empty=not text, unfinished=False)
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
