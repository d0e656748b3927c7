"""Oversized and deeply nested files are refused before they can fill the memory."""

import re
import resource
import struct
import zlib
from functools import partial
from pathlib import Path

import pytest

from pipeline.core.errors import InputError
from pipeline.data.audio import audio_info
from pipeline.data.images import read_image
from pipeline.data.text import read_json, read_lines
from pipeline.data.video import probe_video
from pipeline.data.xml import read_xml
from tests.runs import Job

SPARE_BYTES = 300 * 2**20
CPU_SECONDS = 20


def sparse(path, size=8 * 2**30):
    with path.open("wb") as file:
        file.truncate(size)


def huge_png(path):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(bytes(2**20)))
    )


CASES = {
    "large json": (read_json, sparse, "the limit is"),
    "large list": (read_lines, sparse, "the limit is"),
    "nested lists": (read_json, lambda path: path.write_bytes(b"[" * 20_000_000), "nested too deeply"),
    "nested objects": (read_json, lambda path: path.write_bytes(b'{"a":' * 4_000_000), "nested too deeply"),
    "long number": (read_json, lambda path: path.write_bytes(b"9" * 5_000_000), "digits"),
    "large xml": (read_xml, sparse, "the limit is"),
    "nested xml": (read_xml, lambda path: path.write_bytes(b"<a>" * 10_000_000), "tags, the limit"),
    "large sound": (audio_info, sparse, "cannot be read"),
    "large video": (probe_video, partial(sparse, size=40 * 2**30), "the limit is"),
    "many pixels": (read_image, huge_png, "pixels, the limit"),
    "large image": (read_image, sparse, "cannot be read as an image"),
}


def capped(read, path):
    in_use = int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    try:
        read(path)
    except InputError as error:
        print(error, flush=True)
        return 2
    return 0


@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_under_a_memory_cap(tmp_path, name):
    read, write, message = CASES[name]
    write(tmp_path / "input")
    job = Job(tmp_path / "output.txt", capped, read, tmp_path / "input")
    assert job.status() == 2, job.output
    assert message in job.output
    assert str(tmp_path / "input") in job.output
