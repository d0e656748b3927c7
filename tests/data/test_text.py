import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.text import read_json, read_lines, read_text

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
documents = st.recursive(
    st.integers() | st.text() | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(documents, st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n"]))
def test_json_survives_every_way_of_saving_it(tmp_path_factory, document, encoding, line_end):
    path = tmp_path_factory.getbasetemp() / "saved.json"
    text = "\n" + json.dumps({"a": document}, indent=1, ensure_ascii=False) + "  \n\n"
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    assert read_json(path) == {"a": document}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lines_keep_their_numbers_and_lose_their_blanks(tmp_path, encoding):
    (tmp_path / "list.txt").write_bytes("one \r\n\r\n\tcafé\u2028x\rthree".encode(encoding))
    assert read_lines(tmp_path / "list.txt") == [(1, "one"), (3, "café\u2028x"), (4, "three")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{\n"a": 1,\n}', r"line \d, column"),
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
        (b'{"a":\n"caf\xe9"}', "line 2: not UTF-8"),
        (b"[" * 1_000_000, "nested too deeply"),
        (rb'["\ud83d\ude00", "cut \ud83d"]', "half of a character's escape"),
    ],
    ids=["empty", "comma", "repeat", "latin-1", "deep", "surrogate"],
)
def test_bad_json_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.json.*{message}"):
        read_json(tmp_path / "bad.json")


def test_missing_and_oversized_files_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"gone\.txt cannot be read"):
        read_text(tmp_path / "gone.txt")
    (tmp_path / "big.txt").write_text("x" * 11)
    with pytest.raises(InputError, match="the limit is 10"):
        read_text(tmp_path / "big.txt", max_bytes=10)


@pytest.mark.parametrize("written", [7, 7.0, "7", " 7 ", "7.0", "007"])
def test_numbers_may_be_strings(written):
    assert records.integer(written, "n") == records.identifier(written, "id") == 7


@pytest.mark.parametrize("written", [None, True, "", "seven", "nan", float("inf"), 7.5, [7], 10**400])
def test_what_is_not_a_whole_number_is_refused_with_its_place(written):
    with pytest.raises(InputError, match=r"^f\.json: record 3: n should be"):  # noqa: SIM117
        with records.located("f.json"), records.located("record 3"):
            records.integer(written, "n")


def test_tally_reports_counts_with_a_few_examples():
    tally = records.Tally()
    for name in "abacd":
        tally.add("Dropped", name, count=300)
    tally.add("Never happened", "x", count=0)
    assert tally.lines() == ["Dropped: 1,500 (e.g. a, b, c)"]


def test_a_packed_file_is_read_within_the_limit(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"x" * 1000))
    assert read_text(tmp_path / "a.jsonl.gz", max_bytes=1000) == "x" * 1000
    with pytest.raises(InputError, match="unpacks to over 999 bytes"):
        read_text(tmp_path / "a.jsonl.gz", max_bytes=999)
