"""The task's `score_fn` and `summarize_fn`: relation recall, and the protocol's object metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pipeline.core.task import Scores
from pipeline.tasks.sgg.batches import Batch
from pipeline.tasks.sgg.box_ap import box_ap
from pipeline.tasks.sgg.examples import Example
from pipeline.tasks.sgg.inference import predictions
from pipeline.tasks.sgg.metrics import RecallEvaluator
from pipeline.tasks.sgg.scenes import Scene

_SPLIT = "split:"


class Scorer:
    def __init__(self, recall: RecallEvaluator, protocol: str, splits: Mapping[str, Sequence[Scene]]) -> None:
        self._recall, self._protocol, self._splits = recall, protocol, splits
        self._box_ap: dict[str, dict[str, float]] = {}

    def score(
        self, batch: Batch, outputs: Mapping[str, Tensor], *, examples: list[Example]
    ) -> dict[str, Any]:
        recall, graphs = self._recall.empty(), list(predictions(examples, outputs))
        self._recall.add_all(recall, zip((example.scene for example in examples), graphs, strict=True))
        labels = np.concatenate([graph.labels for graph in graphs])
        true_labels = np.concatenate([example.objects.labels for example in examples])
        return {
            **recall,
            "objects": len(labels),
            "right_labels": int((labels == true_labels).sum()),
            _SPLIT + examples[0].split: len(examples),
        }

    def summarize(self, totals: Mapping[str, Any]) -> Scores:
        scores = self._recall.summarize(totals)
        metrics = dict(scores.metrics)
        if self._protocol == "sgcls":
            metrics["object_accuracy"] = float(totals["right_labels"] / max(1, totals["objects"]))
        if self._protocol == "sgdet":
            # Training does not change the detections, so each split's are scored once, outside the stream.
            [split] = (key.removeprefix(_SPLIT) for key in totals if key.startswith(_SPLIT))
            if split not in self._box_ap:
                self._box_ap[split] = box_ap(self._splits[split])
            metrics |= self._box_ap[split]
        return Scores(metrics, scores.tables)
