"""A tiny config, made-up documents, and the parts of the loop that the task's tests need."""

from functools import partial
from pathlib import Path

from pipeline.configs.kie import get_config
from pipeline.tasks.kie.documents import Box, Document
from tests.tasks.harness import build_with, changed, load_with

ENTITIES = ["address", "company", "date", "total"]
STILL = {"data__char_dropout": 0.0, "data__word_dropout": 0.0, "data__box_jitter": 0.0}


def tiny_config(root, preset="demo", **changes):
    config = get_config(preset)
    config.data.update(root=str(root), num_workers=0)
    config.log.update(tensorboard=False, pictures=1)
    if preset == "demo":
        config.data.batch_size = 4
        config.model.update(backbone="none", hidden_dim=8, ffn_dim=8, heads=2, graph_dim=4, lstm_dim=4)
    return changed(config, changes)


load = partial(load_with, tiny_config)
build = partial(build_with, tiny_config)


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
