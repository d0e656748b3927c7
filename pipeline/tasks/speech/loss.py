"""Next-token cross-entropy over answer tokens, as sums: the step divides once, by the update's tokens."""

import torch.nn.functional as F
from torch import Tensor

from pipeline.core.task import Loss
from pipeline.tasks.speech.batches import Batch
from pipeline.tasks.speech.model import Salmonn


def teacher_forced(model: Salmonn, batch: Batch) -> dict[str, Tensor]:
    """For each row [rows]: its summed `loss`, and the `hits` of the most probable token."""
    logits, answer, mask = model(batch), batch["answer"], batch["answer_mask"]
    losses = F.cross_entropy(logits.flatten(0, 1), answer.flatten(), reduction="none").view_as(answer)
    return {"loss": losses.where(mask, 0).sum(1), "hits": ((logits.argmax(-1) == answer) & mask).sum(1)}


def loss_fn(model: Salmonn, batch: Batch) -> Loss:
    rows = teacher_forced(model, batch)
    return Loss(rows["loss"].sum(), metrics={"token_accuracy": rows["hits"].sum()})


def count_fn(batch: Batch) -> dict[str, Tensor]:
    tokens = batch["answer_mask"].sum()
    return {"loss": tokens, "token_accuracy": tokens, "examples": (batch["prompt_length"] > 0).sum()}


def empty_fn(batch: Batch) -> Tensor:
    """bool [rows]: True where the answer is the end token alone."""
    return batch["answer_mask"].sum(1) == 1
