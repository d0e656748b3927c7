"""Sound files at any rate and in any sample format, turned into mono float32 at the rate asked for."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr

from pipeline.core.errors import InputError
from pipeline.data import evidence

AUDIO_SUFFIXES = frozenset({".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"})
MIN_RATE, MAX_RATE = 1_000, 768_000
MAX_PEAK = 16.0  # Float files may overshoot 1 a little; far above it, they hold unscaled integers.

_BLOCK_VALUES = 2**20
_FILTER_SECONDS = 0.25  # Read past a cut, so that the resampler's last outputs see what really follows.
_STREAMED_SIZE = 0x7FFF0000  # A writer that cannot seek claims about 2 or 4 GB of data.
_UNKNOWN_FRAMES = 2**63 - 1
_SCANNED_SECONDS = 120
_MP3_HEADER_BYTES = 2**20  # Cover art may stand before the length tag.
_MP3_TAIL_BYTES = 2**11  # Room for a last frame and for closing tags.


@dataclass(frozen=True)
class AudioInfo:
    frames: int
    rate: int
    channels: int

    def samples_at(self, rate: int) -> int:
        """The length once resampled."""
        return max(1, (2 * self.frames * rate + self.rate) // (2 * self.rate))


def audio_info(path: Path) -> AudioInfo:
    """What the file's header says. An MP3 without a length tag gives an estimate.

    A file that is cut short is refused here already, unless finding that out would mean a long scan.
    """
    with _opened(path) as file:
        is_short_mp3 = file.format == "MP3" and file.frames <= _SCANNED_SECONDS * file.samplerate
        if is_short_mp3 and not _states_its_length(file, path):
            _require_fair_estimate(path)
        elif (is_short_mp3 or file.format == "FLAC") and not _reaches_end(file):
            raise _cut_short(path)
        return AudioInfo(file.frames, file.samplerate, file.channels)


def read_audio(
    path: Path, rate: int, max_samples: int | None = None, *, start: float = 0.0, channel: int = 0
) -> np.ndarray:
    """One channel from `start` seconds on, as float32 [samples] with full scale at 1.

    Given `max_samples`, no more of the file is decoded than they need.
    """
    with _opened(path) as file:
        stored_rate = file.samplerate
        skipped = file.seek(min(round(start * stored_rate), file.frames - 1)) if start else 0
        wanted = file.frames - skipped
        if max_samples is not None:
            wanted = min(wanted, math.ceil((max_samples / rate + _FILTER_SECONDS) * stored_rate))
        samples = _one_channel(file, wanted, channel)
        if not len(samples) or (len(samples) < wanted and _states_its_length(file, path)):
            raise _cut_short(path)
        if skipped + len(samples) == file.frames and not _states_its_length(file, path):
            _require_fair_estimate(path)
    peak = np.abs(samples).max()
    if not peak <= MAX_PEAK:
        found = f"reach {peak:g}" if np.isfinite(peak) else "include NaN or infinity"
        raise InputError(f"{path}: its samples {found}, and should lie between -1 and 1. Export it again.")
    if stored_rate != rate:
        samples = soxr.resample(samples, stored_rate, rate)
    return samples[:max_samples] if len(samples) else np.zeros(1, np.float32)


def _one_channel(file: soundfile.SoundFile, frames: int, channel: int) -> np.ndarray:
    """In blocks, so that neither many channels nor a header's false claim costs memory."""
    blocks = [np.zeros(0, np.float32)]
    while frames > 0 and len(
        block := file.read(min(frames, _BLOCK_VALUES // file.channels), "float32", always_2d=True)
    ):
        blocks.append(block[:, channel].copy())
        frames -= len(block)
    return np.concatenate(blocks)


def _states_its_length(file: soundfile.SoundFile, path: Path) -> bool:
    if file.format != "MP3":
        return True
    with path.open("rb") as stream:
        return re.search(rb"\0(Xing|Info)\0", stream.read(_MP3_HEADER_BYTES)) is not None


def _reaches_end(file: soundfile.SoundFile) -> bool:
    try:
        return file.seek(file.frames - 1) == file.frames - 1 and len(file.read(1)) == 1
    except soundfile.SoundFileError:
        return False


def _require_fair_estimate(path: Path) -> None:
    """libsndfile guesses an untagged MP3's length from its first frame, and silently stops there."""
    with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
        if _reaches_end(file) and path.stat().st_size - stream.tell() > _MP3_TAIL_BYTES:
            raise InputError(
                f"{path} is an MP3 of variable bit rate without a length tag, and only its start can be "
                "read. Convert it to WAV or FLAC."
            )


def _lacks_its_end(file: soundfile.SoundFile) -> bool:
    """libsndfile reads a truncated WAV or AIFF as a shorter one, and says so only in its log."""
    sizes = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info)
    return sizes is not None and int(sizes[2]) < int(sizes[1]) < _STREAMED_SIZE


def _cut_short(path: Path) -> InputError:
    return InputError(f"{path} is cut short: it holds less sound than its header says. Replace or remove it.")


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    evidence.note_file(path)
    try:
        if not path.is_file():
            raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
        if not path.stat().st_size:
            raise InputError(f"{path} is empty (0 bytes). Replace or remove it.")
        if not os.access(path, os.R_OK):
            raise InputError(f"{path} cannot be read: permission denied.")
        # As bytes, a name need not be valid UTF-8. Windows takes only text.
        with soundfile.SoundFile(path if os.name == "nt" else os.fsencode(path)) as file:
            if _lacks_its_end(file):
                raise _cut_short(path)
            if not file.frames:
                raise InputError(f"{path} is empty: it has a header and no sound. Replace or remove it.")
            if file.frames == _UNKNOWN_FRAMES:
                raise InputError(
                    f"{path} does not state its length. Encode it again, to a file and not a pipe."
                )
            if not MIN_RATE <= file.samplerate <= MAX_RATE:
                raise InputError(
                    f"{path} has a rate of {file.samplerate:,} Hz; the limits are {MIN_RATE:,} and "
                    f"{MAX_RATE:,}. Resample it."
                )
            yield file
    except (soundfile.SoundFileError, OSError, TypeError) as error:  # TypeError: headerless .raw files.
        # libsndfile's own reasons mislead: it calls a damaged MP3 "not a regular file".
        reason = getattr(error, "strerror", None) or "it is damaged, or in another format"
        raise InputError(
            f"{path} cannot be read as sound: {reason}. Replace it with WAV, FLAC or MP3, or remove it."
        ) from None
