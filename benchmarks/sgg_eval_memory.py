"""Peak memory of scene graph evaluation, after 1,000 and after 10,000 images of 80 boxes.

    python benchmarks/sgg_eval_memory.py

Generated scenes stream through the task's own collation, a narrow model and its scoring, with all 6,320
pairs of each image and VG150's numbers of classes and predicates.
"""

import resource
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from absl import app, flags

from pipeline.configs.sgg import get_config
from pipeline.core.task import Request
from pipeline.tasks.sgg import build_task
from pipeline.tasks.sgg.examples import Example, Sampling, SceneDataset
from pipeline.tasks.sgg.scenes import Source, Vocabulary, make_scene

IMAGES = flags.DEFINE_integer(
    "images", 10_000, "Images to evaluate; memory is also read after a tenth of them."
)
_BOXES, _RELATIONS, _CLASSES, _PREDICATES, _BATCH = 80, 20, 150, 50, 2


def random_example(source: Source, rng: np.random.Generator) -> Example:
    corners = rng.uniform(0, 400, (_BOXES, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 200, (_BOXES, 2))])
    relations = rng.integers((0, 0, 1), (_BOXES, _BOXES, _PREDICATES + 1), (_RELATIONS, 3))
    scene = make_scene(source, 0, "", (640, 640), boxes, rng.integers(1, _CLASSES + 1, _BOXES), relations)
    return SceneDataset([scene], "test", Sampling())[0]


def peak_megabytes() -> float:
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    )


@torch.no_grad()
def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    vocabulary = Vocabulary(*([str(label) for label in range(n + 1)] for n in (_CLASSES, _PREDICATES)))
    assets = {"class_ids": [], "seen_triplets": [], "uses_images": False, "protocol": "predcls"}
    config = get_config("small")
    config.model.update(mlp_dim=16, geometry_dim=16, hidden_dim=16)
    task: Any = build_task(config, Request("export", assets | vocabulary._asdict()))
    task.model.eval()
    source, rng = Source(Path(), vocabulary, {}), np.random.default_rng(0)

    totals: dict[str, Any] = {}
    done, start, peaks = 0, time.perf_counter(), []
    for goal in (IMAGES.value // 10, IMAGES.value):
        while done < goal:
            examples = [random_example(source, rng) for _ in range(_BATCH)]
            batch = task.collate_fn(examples)
            for name, value in task.score_fn(
                batch, task.eval_fn(task.model, batch), examples=examples
            ).items():
                totals[name] = totals.get(name, 0) + value
            done += _BATCH
        recall = task.summarize_fn(totals).metrics["ng-R@100"]
        peaks.append(peak_megabytes())
        print(
            f"{done:7,} images: peak {peaks[-1]:.0f} MB, {time.perf_counter() - start:.0f} s, ng-R@100 "
            f"{recall:.5f}"
        )
    print(f"ratio of the peaks: {peaks[1] / peaks[0]:.3f}")


if __name__ == "__main__":
    app.run(main)
