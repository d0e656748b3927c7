"""Scores a run on its validation receipts as stored, and on full pages at the scanner's resolution.

    python -m benchmarks.kie_resolution --workdir=RUN --data=PATH_TO_SROIE

The data is raw SROIE whose pages were cropped and shrunk, with a val.txt and a geometry.csv that says how
(id, source_w, source_h, crop_x0, crop_y0, crop_x1, crop_y1, w, h). Each page is enlarged again and put back
on a white sheet of the source's size. The shrinking rounded the corners, so each is also moved at random by
up to half a stored pixel.
"""

import csv
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from absl import app, flags
from PIL import Image

from pipeline.data.images import read_image
from pipeline.data.records import Tally
from pipeline.tasks.kie.box_files import read_box_file

WORKDIR = flags.DEFINE_string("workdir", None, "A trained run.", required=True)
DATA = flags.DEFINE_string("data", None, "The data folder.", required=True)


def restore_pages(source: Path, target: Path) -> None:
    rng, names = random.Random(0), set((source / "val.txt").read_text().split())
    shutil.copytree(source / "key", target / "key")
    shutil.copy(source / "val.txt", target)
    for folder in ("box", "img"):
        (target / folder).mkdir()
    for row in csv.DictReader((source / "geometry.csv").read_text().splitlines()):
        if (name := row.pop("id")) not in names:
            continue
        size = {key: int(value) for key, value in row.items()}
        origin = size["crop_x0"], size["crop_y0"]
        crop = size["crop_x1"] - origin[0], size["crop_y1"] - origin[1]
        zoom = crop[0] / size["w"], crop[1] / size["h"]
        sheet = Image.new("RGB", (size["source_w"], size["source_h"]), "white")
        sheet.paste(read_image(source / "img" / f"{name}.jpg").resize(crop), origin)
        sheet.save(target / "img" / f"{name}.jpg")
        lines = []
        for box in read_box_file(source / "box" / f"{name}.csv", "sroie", Tally()).boxes(False, Tally()):
            shaken = {(i % 2, value): value + rng.uniform(-0.5, 0.5) for i, value in enumerate(box.corners)}
            corners = [
                origin[i % 2] + zoom[i % 2] * shaken[i % 2, value] for i, value in enumerate(box.corners)
            ]
            lines.append(",".join([*(str(round(value)) for value in corners), box.text]))
        (target / "box" / f"{name}.csv").write_text("\n".join(lines))


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        pages, output = Path(scratch) / "pages", Path(scratch) / "scores"
        restore_pages(Path(DATA.value), pages)
        for label, data in {"as stored": DATA.value, "original resolution": pages}.items():
            options = f"--workdir={WORKDIR.value}", f"--data={data}", f"--output={output}", "--split=val"
            command = [sys.executable, "-m", "pipeline", "--mode=eval", *options]
            finished = subprocess.run(command, capture_output=True, text=True)
            if finished.returncode:
                raise SystemExit(finished.stdout + finished.stderr)
            scores = json.loads((output / "results.json").read_text())["val"]
            print(f"{label:22}string_f1 {scores['string_f1']:.4f}  overall-mEF {scores['overall-mEF']:.4f}")


if __name__ == "__main__":
    app.run(main)
