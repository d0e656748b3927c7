"""The reference's nuScenes extract: a JSON list of scenes, each a list of samples at 2 Hz."""

from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.data import evidence
from pipeline.data.files import PathFinder, portable
from pipeline.data.images import read_image
from pipeline.data.records import Tally, field, located, numbers, sequence, text
from pipeline.data.text import read_json
from pipeline.tasks.planning.camera import FLIP_SIDEWAYS, Camera
from pipeline.tasks.planning.segments import Targets

FRAME_RATE = 2.0
LAYOUT = "p3_train.json and p3_val.json, with the images under nuscenes/"

_MAX_METRES = 10_000
_LOWEST_CAMERA_METRES = 0.3


@dataclass(frozen=True, eq=False)
class Scene:
    """A `Segment` in image files."""

    id: str
    files: tuple[Path, ...]
    labels: np.ndarray | None
    camera: Camera
    own_projection: np.ndarray | None

    @property
    def route(self) -> str:
        return self.files[0].name

    @property
    def length(self) -> int:
        return len(self.files) - 1

    def images(self) -> Generator[tuple[int, Image.Image], None, None]:
        yield from enumerate(map(read_image, self.files))

    def targets(self) -> Targets | None:
        return None if self.labels is None else Targets(self.labels)

    def annotations(self) -> bytes:
        return b"" if self.labels is None else self.labels.tobytes()

    def projection(self, size: tuple[int, int]) -> np.ndarray:
        return self.camera.projection(size) if self.own_projection is None else self.own_projection


def read_scenes(path: Path, root: Path, camera: Camera, tally: Tally, *, labelled: bool) -> list[Scene]:
    """A flat list of samples is read too. A scene ends wherever a sample does not follow the one before."""
    content = sequence(read_json(path), str(path))
    flat = bool(content) and isinstance(content[0], dict)
    finder = PathFinder()
    folder = finder.find(root, "nuscenes") or root
    runs: list[tuple[list[Path], list[np.ndarray], np.ndarray | None]] = []
    points = None
    for number, samples in enumerate([content] if flat else content):
        with located(f"{path}, scene {number}"):
            tally.add("Empty scenes", f"{path.name}, scene {number}", not sequence(samples, "it"))
        for place, sample in enumerate(samples):
            where = f"sample {place}" if flat else f"scene {number}, sample {place}"
            with located(f"{path}, {where}"):
                previous, current = (
                    _image(folder, name, finder) for name in sequence(field(sample, "imgs"), "imgs", 2)
                )
                if not place or runs[-1][0][-1] != previous:
                    tally.add(
                        "Scenes split where a sample does not follow the last", where, place > 0 and not flat
                    )
                    runs.append(([previous], [], _projection(sample, camera)))
                runs[-1][0].append(current)
                if labelled:
                    runs[-1][1].append(_label(sample, points))
                    points = len(runs[-1][1][-1])
    if not runs:
        raise InputError(f"{path} holds no samples.")
    return [
        Scene(f"{path.stem}/{number}", tuple(files), np.stack(labels) if labels else None, camera, projection)
        for number, (files, labels, projection) in enumerate(runs)
    ]


def _image(folder: Path, name: Any, finder: PathFinder) -> Path:
    relative = portable(text(name, "each value of imgs"))
    if relative.is_absolute() or ".." in relative.parts:
        raise InputError(f"the image {name!r} should be a path under {folder}.")
    path = finder.find(folder, str(relative))
    if path is None:
        raise InputError(f"the image {name!r} is not in {folder}. Add it, or take the sample out.")
    evidence.note_file(path)  # A run's digest of its files is remembered too.
    return path


def _label(sample: Any, points: int | None) -> np.ndarray:
    label = _matrix(sample, "future_poses", points, 3)
    if not len(label) or abs(label).max() > _MAX_METRES:
        raise InputError(f"future_poses should hold points within {_MAX_METRES:,} m of the car.")
    return (label * FLIP_SIDEWAYS).astype(np.float32)


def _projection(sample: Any, camera: Camera) -> np.ndarray | None:
    if not (sample.get("camera_intrinsic") and sample.get("camera_extrinsic")):
        return None
    intrinsics, extrinsic = (
        _matrix(sample, "camera_intrinsic", 3, 3),
        _matrix(sample, "camera_extrinsic", 4, 4),
    )
    # nuScenes measures from the ground. Data that measures from the camera has the road further down.
    if -(extrinsic[:3, 2] @ extrinsic[:3, 3]) < _LOWEST_CAMERA_METRES:
        extrinsic[:, 3] -= extrinsic[:, 2] * camera.height
    return intrinsics @ extrinsic[:3]


def _matrix(sample: Any, key: str, rows: int | None, columns: int) -> np.ndarray:
    return np.array(
        [numbers(row, f"a row of {key}", columns) for row in sequence(field(sample, key), key, rows)]
    )
