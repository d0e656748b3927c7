"""A data folder in either format: which segments it has, and whether each can be used."""

import functools
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.data.division import with_remainder
from pipeline.data.files import find_path, list_files
from pipeline.data.lists import find_lists
from pipeline.data.records import Tally
from pipeline.data.splits import keys_for, kind_of, split_files
from pipeline.data.tables import TABLE_SUFFIXES
from pipeline.data.video import VIDEO_SUFFIXES, VideoInfo
from pipeline.tasks.planning import comma, nuscenes
from pipeline.tasks.planning.camera import COMMA_SIZE, Camera, View
from pipeline.tasks.planning.frames import Prober, check_length
from pipeline.tasks.planning.labels import Timing, anchor_times
from pipeline.tasks.planning.segments import Segment

COMMA, NUSCENES = FORMATS = "comma2k19", "nuscenes"
Splits = dict[str, list[Segment]]

_SHOWN_FAULTS = 5
_SLOW_VIDEO = 0.9


class Source:
    timing: Timing
    """The run's. With nuScenes as training data, it is known once a file has been read."""

    def __init__(self, root: Path, data: Any, request: Request, tally: Tally, probe: Prober) -> None:
        """`data` is `config.data`."""
        self.root, self.tally, self._data, self._request = root, tally, data, request
        self._camera, self._probe = Camera(**data.camera), probe
        assets = request.assets
        self._tables = (
            [root] if root.is_file() and root.suffix.lower() == ".json" else list_files(root, {".json"})
        )
        self._folders = {} if self._tables and find_path(root, "nuscenes") else comma.find_segments(root)
        self.format = data.format
        if data.format == "auto" or request.data:
            self.format = NUSCENES if self._tables and not self._folders else COMMA
        self._warps = (assets["format"] if assets else self.format) == COMMA
        if assets:
            self.timing = Timing(data.frame_rate or assets["frame_rate"], tuple(assets["anchors"]))
        elif self.format == COMMA:
            rate = data.frame_rate or comma.usual_rate(list(self._folders.values()))
            self.timing = Timing(rate, anchor_times(data.horizon_seconds, data.anchors, data.anchor_power))
        if request.mode != "predict":
            self._check_format(assets["format"] if assets else self.format)

    def split_files(self) -> dict[str, list[Path]]:
        if self.root.is_file():
            raise InputError(f"{self.root} is one file. Name its folder, or score it with --split=all.")
        candidates = self._tables if self.format == NUSCENES else self._lists
        return split_files(self.root, keys_for(self.root, self._data, self._request), candidates)

    def read_splits(self, files: Mapping[str, list[Path]], kinds: Collection[str]) -> Splits:
        """The splits of these kinds. With no training list, all the other segments are for training."""
        if self.format == NUSCENES:
            for path in self._tables:
                unused = not any(path in paths for paths in files.values())
                self.tally.add("Annotation files that no split uses", path.name, unused)
            return {name: self._scenes(paths) for name, paths in files.items() if kind_of(name) in kinds}
        listed = {
            split: [name for path in paths for name in self._members(path)] for split, paths in files.items()
        }
        members, rest = with_remainder(listed, self._folders, self._lists, self._members)
        for name in rest:
            self.tally.add("Segments that no split lists", name)
        return self._drives({split: names for split, names in members.items() if kind_of(split) in kinds})

    @functools.cached_property
    def _lists(self) -> list[Path]:
        texts = find_lists(self.root, [self.root], [".txt"])
        # A table such as val_metrics.csv is no list.
        return texts or find_lists(self.root, [self.root], TABLE_SUFFIXES, plain_names=True)

    def everything(self) -> list[Segment]:
        if self.format == NUSCENES:
            return self._scenes(self._tables)
        return self._drives({"all": list(self._folders)})["all"]

    def unlabelled(self) -> list[Segment]:
        """A video, every video under a folder, or the scenes of nuScenes files."""
        videos = [self.root] if self.root.is_file() else list_files(self.root, VIDEO_SUFFIXES, recursive=True)
        if self._tables and videos in ([], self._tables):
            self._check_format(COMMA if self._warps else NUSCENES)
            return self._scenes(self._tables, labelled=False)
        if not videos:
            raise InputError(f"--data: {self.root} holds no video ({', '.join(sorted(VIDEO_SUFFIXES))}).")
        return [self._video(path) for path in videos]

    def _check_format(self, trained_on: str) -> None:
        if not (self._tables if self.format == NUSCENES else self._folders):
            raise InputError(
                f"{self.root} holds no labelled drives (config.data.format={self._data.format}). Name a "
                f"folder with:\n  {COMMA}: {comma.LAYOUT}\n  {NUSCENES}: {nuscenes.LAYOUT}"
            )
        if self.format != trained_on:
            raise InputError(
                f"{self.root} is {self.format} data, but the model was trained on {trained_on}, with another "
                "view and other times. Give it data of that format."
            )
        if self.format == COMMA and self.timing.horizon < 2:
            raise InputError("config.data.horizon_seconds should span two frames or more.")

    def _members(self, path: Path) -> list[str]:
        if not path.is_dir():
            return comma.read_list(path, self._folders, self.tally)
        return [name for name, folder in self._folders.items() if folder.is_relative_to(path)]

    def _scenes(self, paths: Iterable[Path], labelled: bool = True) -> list[Segment]:
        root, scenes = self.root if self.root.is_dir() else self.root.parent, []
        for path in paths:
            scenes += nuscenes.read_scenes(path, root, self._camera, self.tally, labelled=labelled)
            if (labels := scenes[-1].labels) is None:
                continue
            rate, points = self._data.frame_rate or nuscenes.FRAME_RATE, labels.shape[1]
            if not hasattr(self, "timing"):
                self.timing = Timing(rate, tuple(point / rate for point in range(1, points + 1)))
            if points != len(self.timing.anchors):
                raise InputError(
                    f"{path} has {points} future_poses a sample, not {len(self.timing.anchors)}."
                )
        return list(scenes)

    def _drives(self, members: Mapping[str, list[str]]) -> Splits:
        """All are checked before any is refused, so that one run shows every fault."""
        drives, faults = {}, {}
        for name in dict.fromkeys(name for names in members.values() for name in names):
            try:
                drives[name] = self._drive(name)
            except InputError as error:
                faults[name] = str(error)
        if faults and not (self._data.skip_bad_segments and drives):
            lines = [f"{len(faults)} segment(s) cannot be used:", *list(faults.values())[:_SHOWN_FAULTS]]
            remedy = "\nTo go on without them, set --config.data.skip_bad_segments=True." if drives else ""
            raise InputError("\n  ".join(lines) + remedy)
        for fault in faults.values():
            self.tally.add("Segments that cannot be used, left out", fault)
        for name, drive in drives.items():
            self.tally.add("Segments shorter than the horizon, left out", name, not drive.length)
        usable = {name: drive for name, drive in drives.items() if drive.length}
        splits: Splits = {
            split: [usable[n] for n in names if n in usable] for split, names in members.items()
        }
        if empty := [split for split in splits if not splits[split]]:
            raise InputError(
                f"{self.root}: the split {empty[0]} has no usable segment of {self.timing.horizon + 2} "
                "frames or more, which config.data.horizon_seconds asks for."
            )
        return splits

    def _drive(self, name: str) -> comma.Drive:
        video, poses = comma.video_of(self._folders[name]), comma.read_poses(self._folders[name])
        info = self._probe(video)
        check_length(video, max(info.frames, 2))
        length = comma.labelled_length(video, info, poses, self.timing, self.tally)
        self._check_camera(video, name, info)
        return comma.Drive(name, video, self.timing, self._camera, length, info.frames)

    def _video(self, path: Path) -> comma.Drive:
        info, rate, name = self._probe(path), self.timing.frame_rate, comma.name_of(path, self.root)
        own_rate = info.rate or rate
        check_length(path, 1 + (info.frames - 1) * min(1, rate / own_rate))
        for what, applies in {
            "Videos that are cut short, used as far as they go": info.cut_short,
            f"Raw streams, which have no clock, taken for {rate:g} frames a second": not info.rate,
            f"Faster videos, thinned to {rate:g} frames a second": own_rate * _SLOW_VIDEO > rate,
            f"Videos of under {rate:g} frames a second, so speeds are overrated": own_rate
            < rate * _SLOW_VIDEO,
        }.items():
            self.tally.add(what, name, applies)
        if self._warps:
            self._check_camera(path, name, info)
        return comma.Drive(name, path, self.timing, self._camera)

    def _check_camera(self, path: Path, name: str, info: VideoInfo) -> None:
        size = info.width, info.height
        guessed = size != COMMA_SIZE and not self._camera.focal_length
        self.tally.add("Videos given comma2k19's field of view (config.data.camera)", name, guessed)
        corners = View(size, self._camera).corners(size)
        if not ((corners.mean(0) > 0) & (corners.mean(0) < size)).all():
            raise InputError(
                f"{path} is {size[0]} x {size[1]}, and config.data.camera puts the road outside it. Give the "
                "focal length and the centre in this video's pixels."
            )
        outside = bool(((corners < -1) | (corners - 1 > size)).any())
        self.tally.add("Videos that lack a part of the network's view, which is black", name, outside)
