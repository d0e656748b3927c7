"""Video files as cameras and phones save them, turned into upright 8-bit RGB frames, and back."""

import itertools
import logging
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from PIL import Image, ImageOps

from pipeline.core.errors import InputError

log = logging.getLogger(__name__)

RAW_HEVC_SUFFIXES = frozenset({".hevc", ".h265", ".265"})
VIDEO_SUFFIXES = RAW_HEVC_SUFFIXES | {".h264", ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts"}
MAX_VIDEO_PIXELS = 8192 * 4320
MAX_VIDEO_BYTES = 32 * 2**30
MAX_VIDEO_FRAMES = 1_000_000

# Other formats, such as playlists, would make FFmpeg open further files and addresses.
_FORMATS = "hevc,h264,mov,matroska,avi,mpegts"
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)
_SAME_RATE = 1.02
_SLACK_SECONDS = 0.5  # Between the duration in a header and the last packet of a whole file.


@dataclass(frozen=True)
class VideoInfo:
    width: int
    """Of the upright frame, in square pixels, as is `height`."""
    height: int
    frames: int
    rate: float | None
    """Frames a second. None for a raw stream, which has no timestamps."""
    cut_short: bool
    """Whether the file ends before its header says. A raw stream has no header, so it never does."""


def probe_video(path: Path) -> VideoInfo:
    """Counts the frames, and decodes only the first."""
    frames, end, broken = 0, 0.0, False
    with _opened(path) as (container, stream):
        for packet in container.demux():
            if packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream and packet.size:
                broken = packet.is_corrupt
                frames += not (packet.is_corrupt or packet.is_discard)
                if frames > MAX_VIDEO_FRAMES:
                    raise InputError(
                        f"{path} has more than {MAX_VIDEO_FRAMES:,} frames, the limit. Cut it up."
                    )
        rate = _rate(container, stream)
        early = bool(rate and container.duration and end < container.duration / av.time_base - _SLACK_SECONDS)
    images = read_frames(path)
    _, first = next(images)
    images.close()
    return VideoInfo(first.width, first.height, frames, rate, broken or early)


def read_frames(path: Path, rate: float | None = None) -> Generator[tuple[int, Image.Image], None, None]:
    """(the frame's number in the file, its upright RGB image), in order and at the first frame's size.

    With `rate`, a faster video is thinned to the frames nearest to each tick. A file that is cut short is
    read as far as it goes; `probe_video` tells which are.
    """
    with _opened(path) as (container, stream):
        own_rate, size, due, start = _rate(container, stream), None, 0, None
        for number, frame in enumerate(_decoded(container, stream, path)):
            if rate and own_rate and own_rate > rate * _SAME_RATE:
                time = number / own_rate if frame.time is None else frame.time
                start = time if start is None else start
                tick = math.floor((time - start + 0.499 / own_rate) * rate)
                if tick < due:
                    continue
                due = tick + 1
            size = size or (round(frame.width * (stream.sample_aspect_ratio or 1)), frame.height)
            _check_size(path, *size)
            pixels = frame.to_ndarray(width=size[0], height=size[1], format="rgb24", threads=1)
            image, turn = Image.fromarray(pixels), round(frame.rotation / 90) % 4 * 90
            yield number, image.rotate(turn, expand=True) if turn else image
        if size is None:
            raise InputError(f"{path} holds no frame that can be decoded. Replace or remove it.")


def write_video(path: Path, images: Iterable[Image.Image], rate: float, *, crf: int = 23) -> None:
    """Raw H.265 for a name that ends in .hevc, or else H.264 in MP4. A failure leaves no file.

    Odd sides get a black edge, as these codecs need even ones. A lower `crf` keeps more detail.
    """
    images = iter(images)
    if (first := next(images, None)) is None:
        raise ValueError(f"There is no frame to write to {path}.")
    raw = path.suffix.lower() in RAW_HEVC_SUFFIXES
    # One thread makes the encoder's output the same on every machine.
    speed = {"preset": "ultrafast", "x265-params": "log-level=none:pools=none:frame-threads=1"}
    options = {"crf": str(crf), **(speed if raw else {"preset": "veryfast"})}
    border = 0, 0, first.width % 2, first.height % 2
    try:
        with path.open("wb") as file, av.open(file, "w", format="hevc" if raw else "mp4") as container:
            exact_rate = Fraction(rate).limit_denominator(1001)
            stream: Any = container.add_stream("libx265" if raw else "libx264", exact_rate, options)
            stream.width, stream.height = first.width + border[2], first.height + border[3]
            stream.pix_fmt = "yuv420p"
            for image in itertools.chain([first], images):
                frame = av.VideoFrame.from_image(ImageOps.expand(image, border) if any(border) else image)
                container.mux(stream.encode(frame.reformat(format=stream.pix_fmt, threads=1)))
            container.mux(stream.encode())
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _decoded(container: Any, stream: Any, path: Path) -> Iterator[Any]:
    """Only the last packet may be unreadable: that is where a file was cut."""
    count, damaged, failed = 0, 0, False
    for packet in container.demux(stream):
        if failed and packet.size:
            raise InputError(f"{path} is damaged near frame {count}. Replace or remove it.")
        try:
            failed = packet.is_corrupt
            frames = [] if failed else packet.decode()
        except av.InvalidDataError:
            failed, frames = True, []
        for frame in frames:
            count, damaged = count + 1, damaged + frame.is_corrupt
            yield frame
    if damaged:
        log.warning("%s has %d damaged frame(s), which the decoder has patched.", path, damaged)


def _rate(container: Any, stream: Any) -> float | None:
    if container.format.flags & av.format.Flags.no_timestamps.value:
        return None
    rate = stream.average_rate or stream.guessed_rate
    return float(rate) if rate else None


def _check_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_VIDEO_PIXELS:
        raise InputError(
            f"{path} has more than {MAX_VIDEO_PIXELS:,} pixels a frame, the limit. Scale it down."
        )


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    try:
        if not path.is_file() or not (size := path.stat().st_size):
            raise InputError(f"{path} is missing, empty or not a file. It should be a video.")
        if size > MAX_VIDEO_BYTES:
            raise InputError(f"{path} has {size:,} bytes; the limit is {MAX_VIDEO_BYTES:,}. Cut it up.")
        # An absolute path, since FFmpeg would take what stands before a colon for a protocol.
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "file"}
        with av.open(str(path.absolute()), container_options=options, **_LENIENT_TAGS) as container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise InputError(f"{path} holds no video stream. Replace or remove it.")
            _check_size(path, stream.width, stream.height)
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise InputError(
            f"{path} cannot be read as a video ({error.strerror}): it is cut short, damaged, or not MP4, "
            "MOV, MKV, WebM, AVI, MPEG-TS or raw H.265 or H.264. Replace or convert it."
        ) from None
