import tracemalloc

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.data.audio import AudioInfo, audio_info, read_audio


def tone(rate, seconds=0.5, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(rate * seconds)) / rate)


def loud_then_silent():
    return np.r_[np.random.RandomState(0).normal(0, 0.2, 16000), np.zeros(48000), tone(16000, 1)]


def without_length_tag(mp3):
    return mp3[mp3.index(mp3[:2], 4) :]


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "tolerance"),
    [
        ("a.wav", "PCM_16", 16000, 1e-4),
        ("a.wav", "PCM_U8", 8000, 2e-2),
        ("a.wav", "ULAW", 8000, 3e-2),
        ("a.WAV", "PCM_24", 44100, 1e-3),
        ("a.wav", "PCM_32", 96000, 1e-3),
        ("a.wav", "FLOAT", 48000, 1e-3),
        ("a.wav", "DOUBLE", 11025, 1e-3),
        ("é [1].flac", "PCM_24", 22050, 1e-3),
        ("a.aiff", "PCM_16", 32000, 1e-3),
        ("a.mp3", "MPEG_LAYER_III", 44100, 5e-2),
        ("a.ogg", "VORBIS", 48000, 5e-2),
    ],
)
def test_every_format_gives_the_first_channel_at_the_wanted_rate(tmp_path, name, subtype, rate, tolerance):
    path = tmp_path / name
    soundfile.write(path, np.column_stack([tone(rate), tone(rate, pitch=1000)]), rate, subtype)
    samples = read_audio(path, 16000)
    assert audio_info(path) == AudioInfo(round(rate / 2), rate, 2)
    assert (samples.dtype, len(samples)) == (np.float32, audio_info(path).samples_at(16000))
    np.testing.assert_allclose(samples[500:7500], tone(16000)[500:7500], atol=tolerance)


def test_what_the_new_rate_cannot_hold_is_filtered_out(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(48000, pitch=12000), 48000)
    assert np.abs(read_audio(tmp_path / "a.wav", 16000)[500:-500]).max() < 1e-3


@settings(derandomize=True, max_examples=40, deadline=None)
@given(rate=st.integers(1000, 100_000), frames=st.integers(1, 60_000), limit=st.integers(1, 20_000))
def test_a_partial_read_is_the_start_of_the_whole(tmp_path_factory, rate, frames, limit):
    path = tmp_path_factory.getbasetemp() / "noise.wav"
    soundfile.write(path, np.random.RandomState(0).uniform(-0.5, 0.5, frames), rate)
    whole = read_audio(path, 16000)
    assert abs(len(whole) - audio_info(path).samples_at(16000)) <= 1
    np.testing.assert_allclose(read_audio(path, 16000, limit), whole[:limit], atol=1e-5)


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_a_forty_minute_file_is_not_read_whole(tmp_path, suffix):
    path = tmp_path / f"long.{suffix}"
    with soundfile.SoundFile(path, "w", 8000, 1) as file:
        for _ in range(40):
            file.write(np.zeros(60 * 8000, np.int16))
    tracemalloc.start()
    seconds, samples = audio_info(path).frames / 8000, read_audio(path, 16000, 30 * 16000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (seconds, len(samples)) == (2400, 30 * 16000)
    assert peak < 8e6  # The whole is 77 MB as float32.


@pytest.mark.parametrize("read", [audio_info, lambda path: read_audio(path, 16000)], ids=["info", "read"])
@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("wav", lambda content: b"", "empty"),
        ("wav", lambda content: content[:40] + bytes(4), "no sound"),
        ("wav", lambda content: b"<html>Not found</html>", "damaged"),
        ("mp3", lambda content: b"hello" * 100, "damaged"),
        ("wav", lambda content: content[:24] + bytes([7, 0, 0, 0]) + content[28:], "rate of 7 Hz"),
        ("wav", lambda content: content[:5000], "cut short"),
        ("aiff", lambda content: content[:5000], "cut short"),
        ("flac", lambda content: content[:20000], "cut short|damaged"),
        ("mp3", lambda content: content[:5000], "cut short"),
        ("flac", lambda content: content[:22] + bytes(4) + content[26:], "does not state its length"),
        ("mp3", without_length_tag, "only its start can be read"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, read, suffix, change, message):
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, loud_then_silent(), 16000)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=rf"a\.{suffix} .*({message})"):
        read(path)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_audio(tmp_path / "a.wav", 16000)
    with pytest.raises(InputError, match="is not a file"):
        audio_info(tmp_path)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "NaN"), (32767, "reach 32767")])
def test_floats_outside_full_scale_are_refused(tmp_path, value, message):
    soundfile.write(tmp_path / "a.wav", np.array([0, value, 0.0]), 16000, "FLOAT")
    with pytest.raises(InputError, match=message):
        read_audio(tmp_path / "a.wav", 16000)


def test_a_wav_written_to_a_pipe_is_read_whole(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, tone(16000), 16000)
    content = path.read_bytes()
    path.write_bytes(content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:])
    np.testing.assert_allclose(read_audio(path, 16000), tone(16000), atol=1e-4)


@pytest.mark.parametrize("mode", ["CONSTANT", "VARIABLE"])
def test_an_untagged_mp3_is_read_whole_unless_its_length_is_underestimated(tmp_path, mode):
    path, sound = tmp_path / "a.mp3", loud_then_silent()[16000:]
    soundfile.write(path, sound, 16000, bitrate_mode=mode, compression_level=0.5)
    path.write_bytes(without_length_tag(path.read_bytes()))
    assert audio_info(path).frames >= len(sound)
    assert len(sound) <= len(read_audio(path, 16000)) < len(sound) + 2000


def test_the_content_decides_the_format(tmp_path):
    soundfile.write(tmp_path / "a.mp3", tone(16000), 16000, format="FLAC")
    np.testing.assert_allclose(read_audio(tmp_path / "a.mp3", 16000), tone(16000), atol=1e-4)
