"""From the config and the request to the segments that the task works on."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError, listed
from pipeline.core.task import Request
from pipeline.data.overlaps import Listing, report_overlaps
from pipeline.data.readings import Reading, read_or_recall
from pipeline.data.records import Tally
from pipeline.data.roots import data_root
from pipeline.data.selection import kinds_to_read, requested_splits, whole_split
from pipeline.data.splits import lacks_validation, with_validation
from pipeline.tasks.planning import demo
from pipeline.tasks.planning.camera import Camera
from pipeline.tasks.planning.comma import Drive
from pipeline.tasks.planning.frames import Prober
from pipeline.tasks.planning.labels import Timing
from pipeline.tasks.planning.nuscenes import Scene
from pipeline.tasks.planning.segments import Segment
from pipeline.tasks.planning.sources import COMMA, Source, Splits

_SAMPLED_LABELS = 20_000


@dataclass(frozen=True)
class Data:
    format: str
    """That of the training data, which decides the network's view."""
    timing: Timing
    mean: np.ndarray
    """The mean training label, [points, 3]."""
    splits: Mapping[str, Sequence[Segment]]
    notes: list[str]
    sample: np.ndarray | None = None
    """Labels from all over the training data, if it was read."""
    has_velocities: bool = False
    digest: str = ""
    reading: Reading = field(default_factory=Reading)

    @property
    def seconds(self) -> np.ndarray:
        """How far ahead each point really is."""
        timing = self.timing
        return timing.offsets() / timing.frame_rate if self.format == COMMA else np.array(timing.anchors)

    def assets(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "frame_rate": self.timing.frame_rate,
            "anchors": list(self.timing.anchors),
            "mean_trajectory": self.mean.tolist(),
        }


def load_data(config: Any, request: Request) -> Data:
    if (assets := request.assets) and request.mode == "export":
        timing = Timing(assets["frame_rate"], tuple(assets["anchors"]))
        return Data(assets["format"], timing, np.array(assets["mean_trajectory"]), {}, [])
    write_demo = partial(demo.write_drives, config.data) if config.data.demo_size else None
    root = data_root(config, request, demo.folder_name(config.data), write_demo)
    read = partial(_read, probe=Prober(config.data.cache_dir, config.data.cache_gb))
    if config.data.skip_bad_segments:  # A fault may pass, as a disk's does, while the file stays the same.
        return read(root, config, request)
    types = (Camera, Data, Drive, Scene, Timing)
    return read_or_recall(read, root, config, request, types=types, libraries=("av",))


def _read(root: Path, config: Any, request: Request, *, probe: Prober) -> Data:
    assets, tally = request.assets, Tally()
    source = Source(root, config.data, request, tally, probe)
    splits = _chosen_splits(source, config.data, request)
    if "train" in splits and request.mode != "eval":
        splits["train"] = _long_enough(splits["train"], config.data, root, tally)
    report_overlaps(splits, _listing, tally, "Segments", "route or video")
    digest, mean, sample, has_velocities = _survey(splits)
    mean = np.array(assets["mean_trajectory"]) if assets else mean
    notes = _contents(source, splits, labelled=request.mode != "predict") + tally.lines()
    layout = assets["format"] if assets else source.format
    return Data(layout, source.timing, mean, splits, notes, sample, has_velocities, digest)


def typical_modes(labels: np.ndarray, modes: int) -> np.ndarray:
    """[modes, points, 3]: the means of equal groups of labels, from the leftmost to the rightmost."""
    ordered = labels[np.argsort(np.arctan2(labels[:, -1, 1], labels[:, -1, 0]), kind="stable")]
    groups = np.array_split(ordered.repeat(-(-modes // len(ordered)), axis=0), modes)
    return np.stack([group.mean(0) for group in groups])


def _chosen_splits(source: Source, data: Any, request: Request) -> Splits:
    if whole_split(request) == "all" and not request.assets:  # The baseline needs a mean trajectory.
        return dict.fromkeys(("train", "all"), source.everything())
    read_whole = source.unlabelled if request.mode == "predict" else source.everything
    return requested_splits(
        request, source.root, read_whole, partial(_read_splits, source, data, request), source.tally
    )


def _read_splits(source: Source, data: Any, request: Request) -> Splits:
    files = source.split_files()
    carves = lacks_validation(["train", *files], data)
    splits = source.read_splits(files, kinds_to_read(request, carves))
    if carves and "train" in splits:
        splits = with_validation(splits, data, lambda segment: segment.route, source.tally, "Segments")
    return splits


def _listing(segment: Segment) -> Listing:
    return Listing(segment.id, segment.files, segment.route, labels=hash(segment.annotations()))


def _long_enough(segments: Sequence[Segment], data: Any, root: Path, tally: Tally) -> list[Segment]:
    window = min(data.window_frames, data.clip_frames)
    for segment in segments:
        if segment.length < window:
            tally.add("Training segments shorter than a window, left out", segment.id)
        elif segment.length < data.clip_frames:
            tally.add("Training segments shorter than a clip, which start anew to fill it", segment.id)
    longest = max(segment.length for segment in segments)
    if longest < window:
        raise InputError(
            f"{root}: the longest training segment has {longest} labelled frames, less than one window. "
            f"Lower config.data.window_frames={data.window_frames}."
        )
    return [segment for segment in segments if segment.length >= window]


def _survey(splits: Mapping[str, Sequence[Segment]]) -> tuple[str, np.ndarray, np.ndarray | None, bool]:
    """One pass over the labels: their digest, train's mean and sample, and whether all scored have speeds."""
    hashed, has_velocities = hashlib.sha256(), True
    frames = sum(segment.length for segment in splits.get("train", ()))
    mean, sample = np.zeros(()), []
    for name, segments in splits.items():
        for segment in segments:
            if (targets := segment.targets()) is None:
                continue
            hashed.update(f"{name} {targets.labels.shape}".encode() + segment.annotations())
            if name == "train":
                mean = mean + targets.labels.sum(0, dtype=np.float64) / frames
                sample.append(targets.labels[:: 1 + frames // _SAMPLED_LABELS].copy())
            else:
                has_velocities &= targets.velocities is not None
    return hashed.hexdigest()[:32], mean, np.concatenate(sample) if sample else None, has_velocities


def _contents(source: Source, splits: Splits, labelled: bool) -> list[str]:
    timing = source.timing
    lines = [
        f"Read {source.root}{f' as {source.format}' if labelled else ''}, at {timing.frame_rate:g} frames a "
        f"second; a trajectory has {len(timing.anchors)} points up to {timing.anchors[-1]:g} s."
    ]
    for name, segments in splits.items():
        routes, frames = {segment.route for segment in segments}, sum(segment.length for segment in segments)
        details = f" of {len(routes):,} routes, {frames:,} labelled frames"
        details = details if labelled else f" ({listed((segment.id for segment in segments), 3)})"
        lines.append(f"{name}: {len(segments):,} segments{details}")
    return lines
