"""Scene graph recall on groups of images that training has not seen, with the pictures and without them.

python -m benchmarks.sgg_groups --data=ROBOT [--group=REGEX] [--checkout=PATH] [-- more flags for main.py]

The groups, in the order of their names, are cut into folds. Each fold is the validation split of one run,
which trains on all the others.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from absl import app, flags

from benchmarks import timing
from pipeline.configs.sgg import get_config
from pipeline.data.records import Tally
from pipeline.tasks.sgg.splits import read_corpus

METRICS = ("R@50", "mR@50")
ROOT = Path(__file__).resolve().parents[1]

DATA = flags.DEFINE_string("data", None, "A scene graph data folder.", required=True)
GROUP = flags.DEFINE_string("group", r"\d+(?=\d\d\.)", "Matches the part of a file's name that is its group.")
FOLDS = flags.DEFINE_integer("folds", 3, "How many parts the groups are cut into.", lower_bound=2)
IMAGES = flags.DEFINE_list("images", ["auto", "none"], "The values of data.images to compare.")
SEEDS = flags.DEFINE_list("seeds", ["0"], "Each fold is trained once with each.")
CHECKOUT = flags.DEFINE_string("checkout", str(ROOT), "The folder of the version to measure.")


def folds_of(root: Path) -> list[list[str]]:
    """The image names of each fold. A test split is left out."""
    groups = defaultdict(list)
    for split, scenes in read_corpus(root, get_config("small").data, Tally()).splits.items():
        for scene in scenes if split != "test" else ():
            if not (found := re.search(GROUP.value, scene.name)):
                raise app.UsageError(f"--group={GROUP.value} matches no part of {scene.name}.")
            groups[found[0]].append(scene.name)
    if len(groups) < FOLDS.value:
        raise app.UsageError(f"{len(groups)} groups are too few for --folds={FOLDS.value}.")
    parts = np.array_split(sorted(groups), FOLDS.value)
    return [[name for group in part for name in groups[group]] for part in parts]


def validate(root: Path, folds: list[list[str]], held_out: int, more: list[str]) -> list[float]:
    train = [name for place, fold in enumerate(folds) if place != held_out for name in fold]
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        command = [sys.executable, "main.py", "--config=configs/sgg.py:small", f"--workdir={run}"]
        command += [f"--config.data.root={root}", "--config.data.test=none", "--config.log.verbosity=warning"]
        for split, names in (("train", train), ("val", folds[held_out])):
            listing = Path(scratch, f"{split}.txt")
            listing.write_text("\n".join(names), encoding="utf-8")
            command.append(f"--config.data.{split}={listing}")
        subprocess.run([*command, *more], cwd=CHECKOUT.value, stdout=subprocess.DEVNULL, check=True)
        scores = json.loads((run / "results.json").read_text())["val"]
    return [scores[metric] for metric in METRICS]


def main(argv: list[str]) -> None:
    root = Path(DATA.value).absolute()
    folds = folds_of(root)
    print(timing.table([["Images", "Seed", *(f"Fold {place + 1}" for place in range(len(folds))), "Mean"]]))
    for seed in SEEDS.value:
        for images in IMAGES.value:
            more = [f"--config.data.images={images}", f"--config.seed={seed}", *argv[1:]]
            scores = [validate(root, folds, place, more) for place in range(len(folds))]
            scores.append([statistics.mean(values) for values in zip(*scores, strict=True)])
            cells = [" / ".join(f"{value:.3f}" for value in values) for values in scores]
            print(timing.table_row([images, seed, *cells]), flush=True)
    print(f"Each cell is {' / '.join(METRICS)}.")


if __name__ == "__main__":
    app.run(main)
