"""A tiny config, and ways to change the generated drives."""

import json
from functools import partial

import numpy as np

import pipeline
from pipeline.compiler import tracing
from pipeline.configs.planning import get_config
from pipeline.data.video import read_frames
from tests.tasks.harness import build_with, changed, load_with

FRAMES, LABELLED = 25, 19
FIRST = "Chunk_1/demo_002/0"
"""The first training segment."""


def tiny_config(root, preset="demo", **changes):
    config = get_config(preset)
    config.data.update(root=str(root), num_workers=0)
    config.log.update(tensorboard=False, pictures=1)
    if preset == "demo":
        config.data.update(demo_size=4, demo_seconds=5.0, horizon_seconds=1.0, anchors=4)
        config.data.update(batch_size=2, clip_frames=8, window_frames=3)
        config.model.update(backbone_stages=2, image_width=32, image_height=16, hidden_dim=6, head_dim=8)
        config.model.update(neck_channels=2, modes=3)
    return changed(config, changes)


load = partial(load_with, tiny_config)
build = partial(build_with, tiny_config)


def train_traced(config, workdir):
    """For a process of its own. The step is one graph, but no code is generated."""
    tracing.inductor = tracing.BACKENDS["fx"]
    config.compile = "on"
    pipeline.train(config, workdir)


def ids(data):
    return {name: [segment.id for segment in segments] for name, segments in data.splits.items()}


def noted(data, text):
    return any(text in note for note in data.notes)


def edit_poses(segment, name, change):
    path = segment / "global_pose" / f"frame_{name}"
    array = change(np.load(path))
    with path.open("wb") as file:
        np.save(file, array)


def as_nuscenes(root, target, change=lambda scenes: scenes):
    """The training drives as JSON scenes and PNG files, with the last three points of each label."""
    scenes = []
    (target / "nuscenes").mkdir(parents=True)
    for number, segment in enumerate(load(root).splits["train"]):
        names = [f"{number}_{frame}.png" for frame in range(FRAMES)]
        for frame, image in read_frames(segment.video):
            image.resize((40, 30)).save(target / "nuscenes" / names[frame])
        labels = segment.targets().labels[:, 1:] * (1, -1, -1)
        scenes.append([{"imgs": names[i : i + 2], "future_poses": x.tolist()} for i, x in enumerate(labels)])
    (target / "p3_train.json").write_text(json.dumps(change(scenes[:3])))
    (target / "p3_val.json").write_text(json.dumps(scenes[3:]))
    return target
