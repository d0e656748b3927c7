"""Seconds from the command to step 1 on large generated data sets, the first time and the second.

    python -m benchmarks.large_data [--tasks=speech,grounding] [--shares=0.1,1] [--preset=demo] [--folder=DIR]

The data is a manifest of 280,000 distinct clips, and a COCO file of 118,000 images and 860,000 boxes. A
smaller share of it shows how the start, the steps and the memory grow. The step is not compiled.
"""

import io
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path
from typing import NamedTuple

import psutil
from absl import app, flags
from PIL import Image

TASKS = flags.DEFINE_list("tasks", "speech,grounding", "Whose data to generate and read.")
SHARES = flags.DEFINE_list("shares", "1", "Of the full number of files.")
PRESET = flags.DEFINE_string("preset", "demo", "The model. Any other than the demo's is downloaded.")
FOLDER = flags.DEFINE_string("folder", None, "Keeps the generated data there, for the next call.")
CHECKOUT = flags.DEFINE_string("checkout", str(Path(__file__).parents[1]), "The version of purestep to run.")

CLIPS, IMAGES, BOXES, CLASSES = 280_000, 118_000, 860_000, 80
STEPS = 6
_VAL_SHARE = 0.01
_SETTLE_SECONDS = 3  # Files that were written a moment ago are not remembered.


def write_manifests(root: Path, share: float) -> None:
    """NeMo's manifests, with LibriSpeech's length of text and number of files a folder. Clips are short."""
    draw = random.Random(0)
    words = ["".join(draw.choices("aeioubdgklmnprst", k=draw.randint(2, 7))) for _ in range(2000)]
    for split, count in (("train", CLIPS * share), ("val", CLIPS * share * _VAL_SHARE)):
        lines = []
        for number in range(round(count)):
            name, samples = f"{split}/{number // 50}/{number}.wav", draw.randint(1000, 2000)
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            with wave.open(str(root / name), "wb") as sound:
                sound.setparams((1, 2, 16_000, samples, "NONE", ""))
                sound.writeframes(draw.randbytes(2 * samples))
            text = " ".join(draw.choices(words, k=draw.randint(10, 55)))
            lines.append(json.dumps({"audio_filepath": name, "duration": samples / 16_000, "text": text}))
        (root / f"{split}_manifest.json").write_text("\n".join(lines))


def write_coco(root: Path, share: float) -> None:
    """COCO's layout and fields. The pictures are blank, and differ in their last bytes and their middle."""
    draw, sizes, blank = random.Random(0), [(640, 480), (640, 427), (480, 640), (500, 375)], {}
    for size in sizes:
        Image.new("L", size, 128).save(content := io.BytesIO(), "JPEG", optimize=True)
        blank[size] = content.getvalue()
    (root / "annotations").mkdir(parents=True)
    for split, part in (("train2017", share), ("val2017", share * _VAL_SHARE)):
        (root / split).mkdir()
        images, annotations = [], []
        for number in range(round(IMAGES * part)):
            name, size = f"{split[0]}{number:011}.jpg", draw.choice(sizes)
            (root / split / name).write_bytes(blank[size] + draw.randbytes(draw.randint(1500, 2000)))
            images.append({"id": number, "file_name": name, "width": size[0], "height": size[1]})
        for number in range(round(BOXES * part)):
            x, y, w, h = (round(draw.uniform(8, 180), 2) for _ in range(4))
            annotations.append(
                {"id": number, "image_id": draw.randrange(len(images)), "bbox": [x, y, w, h], "iscrowd": 0}
                | {"category_id": 1 + draw.randrange(CLASSES), "area": round(w * h, 2)}
                | {"segmentation": [[x, y, round(x + w), y, x, round(y + h)]]}
            )
        categories = [{"id": number, "name": f"thing{number}"} for number in range(1, CLASSES + 1)]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))


class Start(NamedTuple):
    seconds: float
    processor_seconds: float
    megabytes: float
    step_seconds: float


def start(task: str, root: Path, cache: Path) -> Start:
    """Starts a new run, and ends it after a few steps."""
    settings = {"data.root": root, "data.cache_dir": cache, "compile": "off", "train.log_every": 1}
    command = [sys.executable, "main.py", f"--config=configs/{task}.py:{PRESET.value}"]
    command += [f"--config.{key}={value}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as workdir:
        began, lines, first = time.perf_counter(), [], None
        with subprocess.Popen(
            [*command, f"--workdir={workdir}"],
            cwd=CHECKOUT.value,
            env={**os.environ, "PYTHONPATH": CHECKOUT.value, "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as run:
            process = psutil.Process(run.pid)
            for line in run.stdout or ():
                lines.append(line)
                seconds = time.perf_counter() - began
                if re.search(r"step 1/", line):
                    first = seconds, sum(process.cpu_times()[:4]), process.memory_info().rss / 1e6
                elif first and re.search(rf"step {STEPS}/", line):
                    run.kill()
                    return Start(*first, (seconds - first[0]) / (STEPS - 1))
    raise SystemExit("".join(lines))


def main(_: list[str]) -> None:
    writers = {"speech": write_manifests, "grounding": write_coco}
    print("| Task | Share | Start | To step 1 | Processor time | Memory | A step |\n" + "|-" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for task in TASKS.value:
            for share in SHARES.value:
                root = Path(FOLDER.value or scratch).absolute() / f"{task}-{share}"
                if not root.exists():
                    writers[task](partial := root.with_name(f"{root.name}.partial"), float(share))
                    partial.rename(root)
                    time.sleep(_SETTLE_SECONDS)
                for turn in ("first", "second"):
                    one = start(task, root, Path(scratch, "cache"))
                    print(
                        f"| {task} | {share} | {turn} | {one.seconds:.1f} s | {one.processor_seconds:.1f} s "
                        f"| {one.megabytes:,.0f} MB | {1000 * one.step_seconds:.0f} ms |",
                        flush=True,
                    )


if __name__ == "__main__":
    app.run(main)
