"""A tiny config, made-up documents, and the parts of the loop that the task's tests need."""

from pathlib import Path

import torch

from pipeline.configs.kie import get_config
from pipeline.core.task import Request
from pipeline.tasks.kie import build_task
from pipeline.tasks.kie.documents import Box, Document
from pipeline.tasks.kie.loading import load_data

ENTITIES = ["address", "company", "date", "total"]
STILL = {"data__char_dropout": 0.0, "data__word_dropout": 0.0, "data__box_jitter": 0.0}


def tiny_config(root, preset="demo", **changes):
    """Keys are written with two underscores for the dot."""
    config = get_config(preset)
    config.data.update(root=str(root), num_workers=0)
    config.log.update(tensorboard=False, pictures=1)
    if preset == "demo":
        config.data.batch_size = 4
        config.model.update(backbone="none", hidden_dim=8, ffn_dim=8, heads=2, graph_dim=4, lstm_dim=4)
    config.update_from_flattened_dict({key.replace("__", "."): value for key, value in changes.items()})
    return config


def load(root, request=None, **changes):
    return load_data(tiny_config(root, **changes), request or Request())


def build(root, request=None, **changes):
    torch.manual_seed(0)
    return build_task(tiny_config(root, **changes), request)


def batch_of(task, split, indices):
    return (task.bucket_fn or task.collate_fn)([task.splits[split][index] for index in indices])


def upright(left, top, right, bottom):
    return left, top, right, top, right, bottom, left, bottom


def document_of(texts, keys=None, types=None, spans=()):
    """One box a line."""
    boxes = [
        Box(row, upright(0, 20 * row, 10 * len(text), 20 * row + 15), text, types[row] if types else None)
        for row, text in enumerate(texts)
    ]
    return Document("page", Path("page.tsv"), boxes, None, keys, spans)


def edit(path, change):
    path.write_text(change(path.read_text()))


def without_types(text):
    return "".join(line.rpartition(",")[0] + "\n" for line in text.splitlines())


def as_sroie(root, target, suffixes=(".csv", ".json")):
    """Copies a folder in PICK's layout to raw SROIE's."""
    for name in ("box", "key"):
        (target / name).mkdir(parents=True)
    (target / "img").symlink_to(root / "images")
    for path in (root / "boxes_and_transcripts").iterdir():
        lines = [line.partition(",")[2] for line in without_types(path.read_text()).splitlines()]
        (target / "box" / (path.stem + suffixes[0])).write_text("\n".join(lines))
        keys = (root / "entities" / f"{path.stem}.txt").read_text()
        (target / "key" / (path.stem + suffixes[1])).write_text(keys)
    for path in root.glob("*.csv"):
        names = [line.split(",")[2] for line in path.read_text().split()]
        (target / f"{path.stem.split('_')[0]}.txt").write_text("\n".join(names))
    return target
