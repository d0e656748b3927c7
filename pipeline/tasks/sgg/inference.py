"""From logits to each image's predicted graph, and from that to ranked triplets."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.files import portable
from pipeline.nn.packing import take_rows
from pipeline.tasks.sgg.batches import Batch
from pipeline.tasks.sgg.context import Logits
from pipeline.tasks.sgg.examples import Example
from pipeline.tasks.sgg.model import SceneGraphModel, look_up
from pipeline.tasks.sgg.scenes import Vocabulary


class Prediction(NamedTuple):
    """One image's graph, before ranking."""

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    pairs: np.ndarray
    """[pairs, 2]: indices into the boxes."""
    probabilities: np.ndarray
    """[pairs, predicates], the background included."""


class Ranking(NamedTuple):
    """Triplets by image, and then by falling score. Ties go to the lowest pair, then the lowest predicate."""

    pairs: np.ndarray
    """[triplets, 2]: indices into the boxes."""
    predicates: np.ndarray
    scores: np.ndarray
    places: np.ndarray
    """Each triplet's place in its image, from 0."""


def eval_fn(
    model: SceneGraphModel, batch: Batch, logit_adjustment: float = 0.0, rare_share: float = 0.0
) -> dict[str, Tensor]:
    logits, statistics = model(batch), model.statistics
    scores = logits.predicates.float()
    if logits.ensemble is not None:
        # The head counts as one more member. The softmax below turns this sum into their mean.
        scores = torch.cat([scores[None], logits.ensemble.float()]).log_softmax(2).logsumexp(0)
    probabilities = scores.softmax(1)
    if logit_adjustment or rare_share:
        # Rare predicates gain among the predicates; how likely the pair is to be related at all stays.
        log_prior = statistics.log_prior[1:]
        adjusted = scores[:, 1:] - logit_adjustment * log_prior + (rare_share / log_prior.exp()).log1p()
        related = probabilities[:, 1:].sum(1, keepdim=True)
        probabilities = torch.cat([probabilities[:, :1], related * adjusted.softmax(1)], 1)
    if statistics.inverses is not None:
        probabilities = with_inverses(probabilities, statistics.inverses, batch)
    return _outputs(logits, probabilities, batch)


def with_inverses(probabilities: Tensor, inverses: Tensor, batch: Batch) -> Tensor:
    """Makes "B under A" about as likely as "A on B", if it is less. A row may then sum to more than 1.

    Two predicates are inverses if each is the other's reverse more often than not. A symmetric predicate is
    its own inverse.
    """
    mutual = inverses * ((inverses > 0.5) & (inverses.T > 0.5))
    subjects, objects = batch["ends"].unbind(1)
    slot, slots = batch["objects"].slot, batch["objects"].filled.shape[1]
    # For each subject and object, the pair's row counted from 1, or 0 if the batch lacks that pair.
    numbers = torch.arange(1, len(subjects) + 1, device=subjects.device)
    rows = numbers.new_zeros(len(slot) * slots).scatter(0, subjects * slots + slot[objects], numbers)
    shares, sources = mutual.max(0)
    implied = F.pad(probabilities.index_select(1, sources) * shares, (0, 0, 1, 0))
    return probabilities.maximum(take_rows(implied, rows[objects * slots + slot[subjects]]))


def frequency_baseline(model: SceneGraphModel, batch: Batch) -> dict[str, Tensor]:
    """Predicates from the training counts of each pair of labels. In sgcls, the labels are the model's."""
    logits = model(batch) if model.predicts_labels else Logits(torch.empty(0), batch["labels"])
    return _outputs(
        logits, look_up(model.statistics.frequency, logits.labels, batch["ends"]).softmax(1), batch
    )


def _outputs(logits: Logits, probabilities: Tensor, batch: Batch) -> dict[str, Tensor]:
    scores = batch["scores"]
    if logits.objects is not None:
        scores = scores * logits.objects.float().softmax(1)[:, 1:].amax(1)
    return {"labels": logits.labels, "scores": scores, "probabilities": probabilities}


def predictions(examples: Sequence[Example], outputs: Mapping[str, Tensor]) -> Iterator[Prediction]:
    """Cuts a batch's packed outputs into images."""
    labels, scores, probabilities = (
        outputs[key].cpu().numpy() for key in ("labels", "scores", "probabilities")
    )
    objects = pairs = slice(0, 0)
    for example in examples:
        objects = slice(objects.stop, objects.stop + len(example.objects.boxes))
        pairs = slice(pairs.stop, pairs.stop + len(example.pairs))
        yield Prediction(
            example.objects.boxes, labels[objects], scores[objects], example.pairs, probabilities[pairs]
        )


def joined(graphs: Sequence[Prediction]) -> tuple[Prediction, np.ndarray]:
    """Several images' graphs as one, and the image of each of its pairs."""
    whole = Prediction(*map(np.concatenate, zip(*graphs, strict=True)))
    images = np.repeat(np.arange(len(graphs)), [len(graph.pairs) for graph in graphs])
    first_boxes = np.cumsum([0, *(len(graph.boxes) for graph in graphs)])
    return whole._replace(pairs=whole.pairs + first_boxes[images, None]), images


def rank(
    prediction: Prediction, limit: int, *, constrained: bool = True, images: np.ndarray | None = None
) -> Ranking:
    """The best triplets: of each pair's best predicate, or without the constraint of all its predicates.

    With the `images` of a `joined` graph, each image has its own `limit` best.
    """
    probabilities, pairs = prediction.probabilities[:, 1:], prediction.pairs
    confidence = prediction.scores[pairs[:, 0]] * prediction.scores[pairs[:, 1]]
    counts = np.array([len(pairs)]) if images is None else np.bincount(images)
    if constrained:
        predicates = probabilities.argmax(1)
        scores = confidence * probabilities[np.arange(len(pairs)), predicates]
        best, places = _largest(scores, counts, limit)
        rows, predicates = best, predicates[best]
    else:
        scores = (confidence[:, None] * probabilities).ravel()
        best, places = _largest(scores, counts * probabilities.shape[1], limit)
        rows, predicates = np.divmod(best, probabilities.shape[1])
    return Ranking(pairs[rows], predicates + 1, scores[best], places)


def _largest(scores: np.ndarray, counts: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """For runs of `counts` scores, the first `limit` indices of each one's stable, falling sort, and their
    places in it. The rest is not sorted.
    """
    stops, cuts = counts.cumsum(), np.full(len(counts), -np.inf, scores.dtype)
    for run in np.flatnonzero(counts > limit):
        cuts[run] = np.partition(scores[stops[run] - counts[run] : stops[run]], -limit)[-limit]
    candidates = np.flatnonzero(scores >= cuts.repeat(counts))
    runs = stops.searchsorted(candidates, "right")
    places = np.arange(len(runs)) - runs.searchsorted(runs)
    return candidates[np.lexsort((-scores[candidates], runs))][places < limit], places[places < limit]


def predict_fn(
    examples: list[Example], outputs: Mapping[str, Tensor], *, vocabulary: Vocabulary, top_k: int
) -> list[dict[str, Any]]:
    return [
        _record(example, prediction, vocabulary, top_k)
        for example, prediction in zip(examples, predictions(examples, outputs), strict=True)
    ]


def _record(example: Example, prediction: Prediction, vocabulary: Vocabulary, top_k: int) -> dict[str, Any]:
    scene = example.scene
    objects = [
        {
            "index": index,
            "name": vocabulary.classes[label],
            "box": [round(x, 2) for x in box],
            "score": round(score, 6),
        }
        for index, (box, label, score) in enumerate(
            zip(*(array.tolist() for array in prediction[:3]), strict=True)
        )
    ]
    triplets = [
        {
            "subject": objects[subject],
            "predicate": vocabulary.predicates[predicate],
            "object": objects[target],
            "score": float(f"{score:.6g}"),
        }
        for (subject, target), predicate, score in zip(
            *(a.tolist() for a in rank(prediction, top_k)[:3]), strict=True
        )
    ]
    name = portable(scene.name)
    return {
        "id": str(PurePosixPath(name.parent, name.stem)),
        "file_name": scene.name,
        "width": scene.width,
        "height": scene.height,
        "objects": objects,
        "triplets": triplets,
    }
