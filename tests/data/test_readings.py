"""A remembered reading equals a fresh one, whatever has happened to the data in between."""

import json
import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.data import evidence, order, readings, stored_values
from pipeline.data.files import find_path, list_files
from pipeline.run.config.data_identity import DataIdentity
from pipeline.tasks.grounding import demo as grounding_demo
from pipeline.tasks.kie import demo as kie_demo
from pipeline.tasks.planning import demo as planning_demo
from pipeline.tasks.sgg import demo as sgg_demo
from pipeline.tasks.speech import demo as speech_demo
from tests.remembering import plain, remembering_everything
from tests.tasks.grounding import harness as grounding
from tests.tasks.grounding.writers import write_coco
from tests.tasks.kie import harness as kie
from tests.tasks.planning import harness as planning
from tests.tasks.sgg import harness as sgg
from tests.tasks.speech import harness as speech

TASKS = {
    "grounding": (grounding.build, lambda root: grounding_demo.write_scenes(root, images=12)),
    "kie": (kie.build, lambda root: kie_demo.write_receipts(root, documents=8)),
    "planning": (
        planning.build,
        lambda root: planning_demo.write_drives(planning.tiny_config(root).data, root),
    ),
    "sgg": (sgg.build, lambda root: sgg_demo.write_scenes(root, images=10)),
    "speech": (speech.build, lambda root: speech_demo.write_splits(root, clips=12)),
}


@pytest.fixture(autouse=True)
def _remembering(caplog):
    caplog.set_level(logging.INFO, readings.__name__)
    with remembering_everything():
        yield


@pytest.fixture
def root(tmp_path):
    (tmp_path / "sets" / "data").mkdir(parents=True)
    return tmp_path / "sets" / "data"


def outcome(build, root, **changes):
    """All that a run gets from its data."""
    try:
        task = build(root, **changes)
    except InputError as error:
        return str(error)
    batches = []
    for name, split in task.splits.items():
        with order.generators_seeded(name):
            collate = task.bucket_fn if name == "train" else task.collate_fn
            batch = collate([split[index] for index in range(len(split))])
        batches.append({key: value.numpy() for key, value in batch.items() if hasattr(value, "numpy")})
    return plain([DataIdentity.of(task), task.notes, task.assets, task.sizes, list(task.data_files), batches])


def recalls(caplog):
    return caplog.text.count("are not read again")


@pytest.mark.parametrize("name", TASKS)
def test_a_second_start_gives_the_same_task_without_reading(name, root, caplog):
    build, write = TASKS[name]
    write(root)
    fresh = outcome(build, root, data__cache_gb=0.0)
    assert not isinstance(fresh, str)
    assert [outcome(build, root), outcome(build, root)] == [fresh, fresh]
    assert recalls(caplog) == 1


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("grounding", {"data__val": "none"}),
        ("grounding", {"model__image_size": 96}),
        ("kie", {"model__fold_case": False}),
        ("kie", {"data__batch_size": 1}),
        ("sgg", {"model__protocol": "sgdet", "data__detections": "detections.json"}),
        ("speech", {"data__max_answer_tokens": 2}),
        ("speech", {"model__queries": 2}),
    ],
)
def test_other_settings_get_their_own_results(name, changes, root):
    build, write = TASKS[name]
    write(root)
    outcome(build, root)
    assert outcome(build, root, **changes) == outcome(build, root, data__cache_gb=0.0, **changes)


def test_another_tokenizer_measures_again(root, tmp_path):
    speech_demo.write_splits(root, clips=12)
    llm = speech.save_llm(tmp_path / "llm")
    before = outcome(speech.build, root, model__llm=llm)
    rules = json.loads(Path(llm, "tokenizer.json").read_text())
    Path(llm, "tokenizer.json").write_text(json.dumps(rules | {"pre_tokenizer": {"type": "WhitespaceSplit"}}))
    after = outcome(speech.build, root, model__llm=llm)
    assert before != after == outcome(speech.build, root, model__llm=llm, data__cache_gb=0.0)


def keeping_size_and_time(path, content):
    status = path.stat()
    assert len(content) == status.st_size
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # The tests do not wait for files to settle.
        path.write_bytes(content)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def first(root, pattern):
    return min(root.glob(pattern))


def relabel(root):
    path = first(root, "train/*.json")
    keeping_size_and_time(path, path.read_bytes().replace(b'"cat"', b'"cow"'))


def repaint(root):
    path = first(root, "train/*.png")
    keeping_size_and_time(path, path.read_bytes()[:-1] + b"\0")


CHANGES = {
    "a label": relabel,
    "a picture's bytes": repaint,
    "a picture's shape": lambda root: Image.new("RGB", (9, 99)).save(first(root, "train/*.png")),
    "a lost picture": lambda root: first(root, "train/*.png").unlink(),
    "a lost split": lambda root: shutil.rmtree(root / "val"),
    "a second annotation file": lambda root: shutil.copy(first(root, "train/*.json"), root / "train.json"),
    "a list beside the folder": lambda root: (root.parent / "data_val.txt").write_text("nothing"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_data_is_read_again(change, root, caplog):
    write_coco(root)
    outcome(grounding.build, root)
    CHANGES[change](root)
    assert outcome(grounding.build, root) == outcome(grounding.build, root, data__cache_gb=0.0)
    assert recalls(caplog) == 0


def test_what_the_reader_never_saw_may_change(root, caplog):
    write_coco(root)
    outcome(grounding.build, root)
    (root.parent / "runs").mkdir()
    (root.parent / "notes.md").touch()
    outcome(grounding.build, root, data__batch_size=3)
    assert recalls(caplog) == 1


def test_a_damaged_entry_is_replaced_and_check_reads_everything(root, caplog):
    write_coco(root)
    fresh = outcome(grounding.build, root)
    for path in Path(os.environ["PURESTEP_CACHE"], "readings").iterdir():
        content = path.read_bytes()
        path.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    assert (outcome(grounding.build, root), recalls(caplog)) == (fresh, 0)
    for _ in range(2):
        grounding.build(root, Request("check"))
    assert (outcome(grounding.build, root), recalls(caplog)) == (fresh, 1)


def test_files_that_were_just_written_are_not_remembered(root, caplog, monkeypatch):
    monkeypatch.setattr(evidence, "SETTLE_SECONDS", 3600)
    write_coco(root)
    for _ in range(2):
        grounding.build(root)
    assert recalls(caplog) == 0


@pytest.mark.parametrize(
    "look",
    [lambda root: find_path(root, "link/A.wav"), lambda root: list_files(root, {".wav"}, recursive=True)],
)
def test_a_link_that_gains_its_target_is_a_change(look, root, tmp_path):
    (root / "link").symlink_to(tmp_path / "mounted")
    with evidence.collecting() as collector:
        assert not look(root)
    seen = collector.evidence()
    assert seen.holds()
    (tmp_path / "mounted").mkdir()
    (tmp_path / "mounted" / "a.wav").touch()
    assert look(root)
    assert not seen.holds()


@dataclass
class Item:
    content: object


def test_values_come_back_with_their_types_and_no_other_type_is_built():
    contents = [np.float32(2), np.eye(3)[:, :0], np.eye(3)[::-1].T, Path("a\udc80"), {(1, "2"): [None, 1.0]}]
    value = [[Item(content) for content in contents], tuple(range(20)), {"rows": [0, 1]}, []]
    arrays = stored_values.pack(value, [Item])
    assert plain(stored_values.unpack(arrays, [Item])) == plain(value)
    assert plain(stored_values.unpack(arrays, [Item])[0][-2::-2]) == plain(value[0][-2::-2])
    with pytest.raises(KeyError, match="Item"):
        stored_values.unpack(arrays, [])[0][0]
