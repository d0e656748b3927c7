import logging

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.data import video
from pipeline.data.video import VideoInfo, probe_video, read_frames, write_video

COUNT = 24


def picture(number, size=(64, 48)):
    """Brighter with each frame, with noise to take up bytes and a white corner at the top left."""
    pixels = np.random.RandomState(number).randint(-6, 7, (size[1], size[0], 1)) + np.full(3, 20 + 7 * number)
    pixels[:12, :12] = 255
    return Image.fromarray(pixels.astype(np.uint8))


def numbers_in(path, rate=None):
    return [round((np.median(image) - 20) / 7) for _, image in read_frames(path, rate)]


def encode(path, codec="libx264", pixels="yuv420p", rate=20, turn=0, aspect=None, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate, {"x265-params": "log-level=none"})
        stream.width, stream.height, stream.pix_fmt, stream.bit_rate = 64, 48, pixels, 10**6
        if turn:
            stream.set_display_rotation(turn)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for number in range(COUNT):
            container.mux(stream.encode(av.VideoFrame.from_image(picture(number))))
        container.mux(stream.encode())
    return path


def cut(path, share=0.6):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * share)])
    return path


@pytest.mark.parametrize(("name", "rate"), [("a.hevc", None), ("caméra [1]: 50%d.MP4", 12.5)])
def test_what_is_written_is_read_back(tmp_path, monkeypatch, name, rate):
    monkeypatch.chdir(tmp_path)
    path = (tmp_path / name).relative_to(tmp_path)
    write_video(path, map(picture, range(COUNT)), 12.5)
    assert probe_video(path) == VideoInfo(64, 48, COUNT, rate, cut_short=False)
    assert numbers_in(path) == list(range(COUNT))


def test_colours_and_odd_sizes_survive(tmp_path):
    write_video(tmp_path / "a.mp4", [Image.new("RGB", (33, 17), (200, 60, 20))] * 2, 5)
    _, image = next(read_frames(tmp_path / "a.mp4"))
    assert image.size == (34, 18)
    assert image.getpixel((8, 8)) == pytest.approx((200, 60, 20), abs=4)


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("grey.mkv", "ffv1", "gray"),
        ("deep-grey.mkv", "ffv1", "gray16le"),
        ("ten-bit.mov", "libx265", "yuv420p10le"),
        ("full-range.avi", "mjpeg", "yuvj420p"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
        ("a.ts", "libx264", "yuv420p"),
        ("a.h264", "libx264", "yuv420p"),
    ],
)
def test_any_container_and_depth_gives_the_same_frames(tmp_path, name, codec, pixels):
    path = encode(tmp_path / name, codec, pixels)
    info = probe_video(path)
    assert (info.frames, info.cut_short) == (COUNT, False)
    assert numbers_in(path) == list(range(COUNT))


@pytest.mark.parametrize("turn", [90, 180, -90])
def test_a_turned_video_is_upright(tmp_path, turn):
    path = encode(tmp_path / "a.mp4", turn=turn)
    expected = picture(0).rotate(turn, expand=True)
    assert (probe_video(path).width, probe_video(path).height) == expected.size
    assert abs(np.asarray(next(read_frames(path))[1], float) - expected).mean() < 6


def test_wide_pixels_become_square(tmp_path):
    assert probe_video(encode(tmp_path / "a.mp4", aspect=video.Fraction(3, 2))).width == 96


@pytest.mark.parametrize(
    ("own", "wanted", "expected"),
    [(30, 10, range(0, COUNT, 3)), (25, 10, [0, 3, 5, 8, 10, 13, 15, 18, 20, 23]), (10, 20, range(COUNT))],
)
def test_a_faster_video_is_thinned(tmp_path, own, wanted, expected):
    path = encode(tmp_path / "a.mp4", rate=own)
    assert numbers_in(path, wanted) == [number for number, _ in read_frames(path, wanted)] == list(expected)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_cut_file_says_so_and_is_read_as_far_as_it_goes(tmp_path, name):
    path = cut(encode(tmp_path / name, rate=5, **({"movflags": "faststart"} if "mp4" in name else {})))
    info, numbers = probe_video(path), numbers_in(path)
    assert info.cut_short
    assert 5 < info.frames == len(numbers) < COUNT
    assert numbers[:5] == list(range(5))


def test_a_patched_frame_is_reported(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        numbers_in(cut(encode(tmp_path / "a.ts")))
    assert "1 damaged frame" in caplog.text


def test_damage_before_the_end_is_an_error(tmp_path):
    path = encode(tmp_path / "a.mp4")
    with av.open(str(path)) as container:
        place = [packet.pos for packet in container.demux()][10]
    content = path.read_bytes()
    path.write_bytes(content[:place] + b"\x7f" * 8 + content[place + 8 :])
    with pytest.raises(InputError, match=r"a\.mp4 is damaged near frame"):
        numbers_in(path)


def test_what_is_not_a_video_is_refused_by_name(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("not a video")
    (tmp_path / "text.hevc").write_text("not a video")
    (tmp_path / "list.mp4").write_text(f"ffconcat version 1.0\nfile {encode(tmp_path / 'whole.mp4').name}\n")
    cut(encode(tmp_path / "no-index.mp4"))
    for name in ("empty.mp4", "text.mp4", "text.hevc", "list.mp4", "no-index.mp4", "missing.mp4"):
        with pytest.raises(InputError, match=name):
            probe_video(tmp_path / name)


@pytest.mark.parametrize("limit", ["MAX_VIDEO_PIXELS", "MAX_VIDEO_BYTES", "MAX_VIDEO_FRAMES"])
def test_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(video, limit, 10)
    with pytest.raises(InputError, match="limit"):
        probe_video(encode(tmp_path / "a.mp4"))


def test_a_failed_write_leaves_no_file(tmp_path):
    def failing():
        yield picture(0)
        raise InputError("the source is damaged")

    with pytest.raises(InputError):
        write_video(tmp_path / "a.mp4", failing(), 5)
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    return [encode(folder / "a.hevc", "libx265"), encode(folder / "a.mp4"), encode(folder / "a.mkv")]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2), st.floats(0, 1), st.binary(max_size=40), st.booleans())
def test_any_damage_gives_frames_or_a_clear_error(samples, which, share, junk, truncates):
    content, path = samples[which].read_bytes(), samples[which].with_stem("damaged")
    place = int(share * len(content))
    path.write_bytes(content[:place] + junk + (b"" if truncates else content[place + len(junk) :]))
    try:
        info = probe_video(path)
        sizes = {image.size for _, image in read_frames(path)}
    except InputError as error:
        sizes = str(error)
        info = None
    assert sizes == {(info.width, info.height)} if info else path.name in sizes


def test_tags_need_not_be_utf8(tmp_path):
    path = tmp_path / "a.mp4"
    write_video(path, map(picture, range(COUNT)), 10)
    head, tag, tail = path.read_bytes().rpartition(b"Lavf")
    assert tag
    path.write_bytes(head + b"L\xe9\xfff" + tail)
    assert probe_video(path).frames == COUNT
