"""comma2k19's layout: a folder for each segment, with a video and a pose for each frame."""

import io
from collections import defaultdict
from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.data.files import children, find_path, folded, list_files, portable, read_bytes
from pipeline.data.lists import listed_items
from pipeline.data.records import Tally
from pipeline.data.video import VIDEO_SUFFIXES, VideoInfo, read_frames
from pipeline.tasks.planning import labels
from pipeline.tasks.planning.camera import Camera
from pipeline.tasks.planning.segments import Targets

FRAME_RATE = 20.0
LAYOUT = "Chunk_1/ROUTE/0/video.hevc, with global_pose/frame_positions and frame_orientations beside it"

_POSE_FOLDER = "global_pose"
_MAX_DEPTH = 6
_MAX_POSE_BYTES = 2**26
_MAX_MAGNITUDE = 1e12
_MAX_STEP_METRES = 100.0
_RATE_TOLERANCE = 0.1
_COUNT_TOLERANCE = 2  # A recorder's video and log may stop a frame or two apart.


@dataclass(frozen=True)
class Poses:
    positions: np.ndarray
    orientations: np.ndarray
    velocities: np.ndarray | None
    times: np.ndarray | None

    @property
    def rate(self) -> float | None:
        return (
            None if self.times is None or len(self.times) < 2 else 1 / np.median(np.diff(self.times)).item()
        )


@dataclass(frozen=True)
class Drive:
    """A `Segment` in a video file. Its poses are read at each visit, so that none stays in memory."""

    id: str
    video: Path
    timing: labels.Timing
    camera: Camera
    length: int = 0
    frames: int | None = None
    """How many the video must have, to stay in step with its poses. None for a video without poses."""

    @property
    def route(self) -> str:
        *parents, name = self.id.split("/")
        return parents[-1] if parents and name.isdecimal() else self.id

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.video,)

    def images(self) -> Generator[tuple[int, Image.Image], None, None]:
        if self.frames is None:
            yield from read_frames(self.video, self.timing.frame_rate)
            return
        number = -1
        for number, image in read_frames(self.video):
            yield number, image
        if number + 1 != self.frames:
            raise InputError(
                f"{self.video} is damaged: {number + 1:,} of its {self.frames:,} frames decode, so they "
                "cannot be matched with the poses. Replace it, or take the segment out."
            )

    def targets(self) -> Targets | None:
        if self.frames is None:
            return None
        poses, frames = read_poses(self.video.parent), np.arange(1, self.length + 1)
        axes = labels.rotations(poses.orientations) @ self.camera.levelling().T
        velocities = None
        if poses.velocities is not None:
            velocities = (poses.velocities[frames, None] @ axes[frames])[:, 0].astype(np.float32)
        return Targets(labels.trajectories(poses.positions, axes, frames, self.timing.offsets()), velocities)

    def annotations(self) -> bytes:
        poses = read_poses(self.video.parent)
        return poses.positions.tobytes() + poses.orientations.tobytes()

    def projection(self, size: tuple[int, int]) -> np.ndarray:
        return self.camera.projection(size)


def name_of(path: Path, root: Path) -> str:
    """The path under the root, spelled as on a disk that allows no `|`."""
    return (path.absolute().name if path == root else path.relative_to(root).as_posix()).replace("|", "_")


def find_segments(root: Path) -> dict[str, Path]:
    """Name -> folder, of all that hold a segment's poses or its video, in the order of their names."""
    found: dict[str, Path] = {}
    seen: set[Path] = set()
    level = [root] if root.is_dir() else []
    for _ in range(_MAX_DEPTH):
        below: list[Path] = []
        for folder in level:
            if folder.resolve() in seen:  # A link back up.
                continue
            seen.add(folder.resolve())
            if not (find_path(folder, _POSE_FOLDER) or _videos(folder)):
                below += [child for child in children(folder) if child.is_dir()]
            elif (twin := found.setdefault(name_of(folder, root), folder)) != folder:
                raise InputError(f"{twin} and {folder} are the same segment. Keep one.")
        level = below
    return dict(sorted(found.items()))


def read_list(path: Path, segments: Collection[str], tally: Tally) -> list[str]:
    """The names of the segments that a split list gives.

    A line may start from the data's root, or from a folder inside or above it.
    """
    exact = {folded(name): name for name in segments}
    by_ending = defaultdict(list)
    for key, name in exact.items():
        # A segment's own folder is just a number, so it takes its route too to name it.
        for ending in _endings(key)[:-1]:
            by_ending[ending].append(name)

    def find(line: str) -> list[str]:
        wanted = folded(portable(line.strip('"')).as_posix().replace("|", "_"))
        if wanted not in exact and wanted in by_ending:
            return by_ending[wanted]
        return [exact[ending] for ending in _endings(wanted) if ending in exact][:1]

    return listed_items(path, find, segments, tally, "segment")


def _endings(name: str) -> list[str]:
    """A path, and what remains of it without each of its leading folders in turn."""
    parts = name.split("/")[-2 * _MAX_DEPTH :]
    return ["/".join(parts[first:]) for first in range(len(parts))]


def video_of(folder: Path) -> Path:
    videos = _videos(folder)
    if len(videos) != 1:
        found = " and ".join(video.name for video in videos) or "none"
        raise InputError(f"{folder} should hold one video.hevc (or video.mp4, ...), but has {found}.")
    return videos[0]


def read_poses(segment: Path) -> Poses:
    positions = _read_array(segment, "frame_positions", 3, None)
    orientations = _read_array(segment, "frame_orientations", 4, positions)
    if positions is None or orientations is None:
        missing = "frame_positions" if positions is None else "frame_orientations"
        raise InputError(
            f"{segment / _POSE_FOLDER / missing} is missing. Add it; only prediction needs none."
        )
    times = _read_array(segment, "frame_times", 1, positions)
    where = f"{segment / _POSE_FOLDER}/frame_"
    lengths, steps = (np.linalg.norm(rows, axis=1) for rows in (orientations, np.diff(positions, axis=0)))
    _refuse_rows(abs(lengths - 1) > 0.01, f"{where}orientations", "is not a unit quaternion")
    _refuse_rows(
        steps > _MAX_STEP_METRES, f"{where}positions", f"is over {_MAX_STEP_METRES:g} m from the next"
    )
    if times is not None:
        times = times[:, 0]
        _refuse_rows(np.diff(times) <= 0, f"{where}times", "is not earlier than the next")
    return Poses(positions, orientations, _read_array(segment, "frame_velocities", 3, positions), times)


def labelled_length(video: Path, info: VideoInfo, poses: Poses, timing: labels.Timing, tally: Tally) -> int:
    """The frames that have a predecessor and a whole future, once the video is seen to match its poses."""
    count = len(poses.positions)
    if abs(info.frames - count) > _COUNT_TOLERANCE:
        cause = "the video is cut short" if info.frames < count else "poses are missing"
        raise InputError(f"{video} has {info.frames:,} frames for {count:,} poses: {cause}. Copy it again.")
    tally.add(
        "Segments whose frames and poses differ in number by 1 or 2", video.parent, info.frames != count
    )
    rate = poses.rate or info.rate
    if rate and abs(rate / timing.frame_rate - 1) > _RATE_TOLERANCE:
        raise InputError(
            f"{video.parent} has {rate:.3g} frames a second, but the run has {timing.frame_rate:g} "
            "(config.data.frame_rate). One run takes one rate."
        )
    if poses.times is not None:
        gaps = int((np.diff(poses.times) * timing.frame_rate > 1.5).sum())
        tally.add("Gaps in frame_times, which labels take for one frame", video.parent, gaps)
    # The reference leaves out the last frame that has a whole future, and so must scores that compare.
    return max(0, min(count - timing.horizon - 1, info.frames - 1))


def usual_rate(folders: Sequence[Path]) -> float:
    """That of the first segment with readable frame_times, to a whole number; or else comma2k19's."""
    for folder in folders:
        try:
            if rate := read_poses(folder).rate:
                return float(max(1, round(rate)))
        except InputError:
            continue  # It is reported with the other faults of the data.
    return FRAME_RATE


def _videos(folder: Path) -> list[Path]:
    return [path for path in list_files(folder, VIDEO_SUFFIXES) if folded(path.stem) == "video"]


def _read_array(segment: Path, name: str, width: int, like: np.ndarray | None) -> np.ndarray | None:
    """float64 [frames, width], with as many rows as `like`. None if there is no such file."""
    path = find_path(segment, f"{_POSE_FOLDER}/{name}", f"{_POSE_FOLDER}/{name}.npy")
    if path is None:
        return None
    content = io.BytesIO(read_bytes(path, _MAX_POSE_BYTES))
    try:
        array = np.lib.format.read_array(content, allow_pickle=False)
    except Exception:  # The header's parser raises many kinds.
        raise InputError(f"{path} is not a whole NumPy array of numbers. Copy it again.") from None
    array = array[:, None] if array.ndim == 1 else array
    if array.dtype.kind not in "fiu" or array.shape[1:] != (width,):
        raise InputError(f"{path} should hold {width} number(s) a frame, not {array.dtype} {array.shape}.")
    if like is not None and len(array) != len(like):
        raise InputError(f"{path} has {len(array):,} rows, but frame_positions has {len(like):,}.")
    sane = np.all(abs(array) < _MAX_MAGNITUDE, axis=1)
    _refuse_rows(np.logical_not(sane), path, f"is NaN or beyond {_MAX_MAGNITUDE:g}")
    if array.dtype.kind == "f" and array.dtype.itemsize < 8 and np.spacing(abs(array).max(initial=0)) > 0.01:
        raise InputError(f"{path} is {array.dtype}, too coarse for values this large. Save it as float64.")
    return array.astype(np.float64)


def _refuse_rows(bad: np.ndarray, path: object, fault: str) -> None:
    if bad.any():
        raise InputError(f"{path}, row {bad.argmax()}: it {fault} ({bad.sum():,} such rows). Mend the poses.")
