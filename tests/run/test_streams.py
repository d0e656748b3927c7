"""Iterable data sets: each example once a pass, on any workers and processes, and resumed exactly."""

import itertools
import json
import random
from typing import ClassVar

import datasets
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import pipeline
from pipeline.run.feed.streams import Position, Stream
from tests.helpers import assert_same
from tests.runs import configured, last_tensors, run_ranks

COUNT = 23


class Plain(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(COUNT), COUNT))


class Divided(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(COUNT)[info.id :: info.num_workers] if info else range(COUNT))


class Stateful(IterableDataset):
    place = 0
    drawn: ClassVar = []

    def __iter__(self):
        while self.place < COUNT:
            self.drawn.append(self.place)
            self.place += 1
            yield self.place - 1 + random.random() / 2
        self.place = 0

    def state_dict(self):
        return {"place": self.place, "bits": torch.ones(2), 7: (1, b"2")}

    def load_state_dict(self, state):
        assert state[7] == (1, b"2")
        self.place = state["place"]


class Unstorable(Stateful):
    def state_dict(self):
        return {**super().state_dict(), "code": random.Random()}


def files(folder, shuffled=False):
    paths = [folder / f"part{part}.jsonl" for part in range(4)]
    for part, path in enumerate(paths):
        if not path.exists():
            path.write_text("".join(json.dumps({"n": n}) + "\n" for n in range(part, COUNT, 4)))
    cache = str(folder / "cache")
    stream = datasets.load_dataset(
        "json", data_files=list(map(str, paths)), split="train", streaming=True, cache_dir=cache
    )
    return stream.shuffle(seed=0, buffer_size=4) if shuffled else stream


KINDS = {
    "plain": lambda folder: Plain(),
    "divided": lambda folder: Divided(),
    "stateful": lambda folder: Stateful(),
    "unstorable": lambda folder: Unstorable(),
    "files": files,
    "shuffled files": lambda folder: files(folder, shuffled=True),
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # Or it reports each load to the hub.


def number(example):
    return example["n"] if isinstance(example, dict) else example


def read(source, count, workers, start=None):
    stream = Stream(source, seed=0, chunk_size=4, workers=workers, start=start)
    try:
        examples = list(map(number, stream.take(count)))
        return examples, Position.from_json(json.loads(json.dumps(stream.position().to_json())))
    finally:
        stream.close()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_each_example_comes_once_a_pass_and_a_position_goes_on_exactly(tmp_path, caplog, kind, workers):
    whole, _ = read(KINDS[kind](tmp_path), 3 * COUNT, workers)
    for start in range(0, len(whole), COUNT):
        assert sorted(map(int, whole[start : start + COUNT])) == list(range(COUNT))
    pieces, position = [], None
    for turn, count in enumerate((3, 14, 6, 14, 32)):
        examples, position = read(KINDS[kind](tmp_path), count, workers if turn % 2 == 0 else 1, position)
        pieces += examples
    assert pieces == whole
    assert "inexact" not in caplog.text


def test_a_state_dict_saves_reading_the_pass_again():
    _, position = read(Stateful(), 18, 0)
    Stateful.drawn.clear()
    read(Stateful(), 1, 0, position)
    assert Stateful.drawn == [16, 17, 18, 19]


def test_a_stream_that_does_not_repeat_itself_is_reported(caplog):
    class Unseeded(IterableDataset):
        def __iter__(self):
            return iter(random.SystemRandom().random, None)

    read(Unseeded(), 1, 0, read(Unseeded(), 6, 0)[1])
    assert "resuming is inexact" in caplog.text


def train_on(kind, folder, workdir, steps, record=None):
    datasets.config.HF_HUB_OFFLINE = True

    def build(config, request):
        def collate(examples):
            if record:
                with (folder / f"{record}{request.plan.group.rank}").open("a") as file:
                    file.writelines(f"{number(example)}\n" for example in examples)
            return torch.tensor([[number(example) / COUNT] for example in examples], dtype=torch.float64)

        splits = {"train": KINDS[kind](folder)}
        return pipeline.Task(
            torch.nn.Linear(1, 1).double(),
            lambda model, x: (model(x) - x**2).square().mean(),
            splits=splits,
            collate_fn=collate,
        )

    settings = {"task": build, "train.steps": steps, "data.batch_size": 4, "train.accum_steps": 2}
    pipeline.train(configured(settings), folder / workdir)


@pytest.mark.parametrize("kind", ["stateful", "shuffled files"])
def test_a_run_resumes_to_the_bit(tmp_path, kind):
    for workdir, steps in (("whole", 9), ("parts", 4), ("parts", 9)):
        train_on(kind, tmp_path, workdir, steps)
    assert_same(last_tensors(tmp_path / "parts"), last_tensors(tmp_path / "whole"))


def train_together(folder):
    for kind in ("plain", "files"):
        train_on(kind, folder, f"{kind}-whole", 9)
        train_on(kind, folder, f"{kind}-parts", 4, record=kind)
    train_on("files", folder, "files-parts", 5, record="files")


def test_processes_share_a_stream_and_the_run_goes_on_with_another_number(tmp_path):
    files(tmp_path)
    run_ranks(tmp_path, 2, train_together, tmp_path)
    for kind, count in {"plain": 16, "files": 20}.items():
        seen = [list(map(int, (tmp_path / f"{kind}{rank}").read_text().split())) for rank in range(2)]
        assert len(set(itertools.chain(*seen))) == count
        train_on(kind, tmp_path, f"{kind}-parts", 9)
        torch.testing.assert_close(
            *(last_tensors(tmp_path / f"{kind}-{name}") for name in ("parts", "whole")), atol=1e-12, rtol=0
        )
    first, second = ({n % 4 for n in numbers} for numbers in seen)
    assert len(first) == len(second) == 2  # Each has read its own two files.
    assert not first & second


def test_a_stream_with_a_position_of_its_own_is_scored_whole_every_time(tmp_path):
    def build(config):
        return pipeline.Task(
            torch.nn.Linear(1, 1).double(),
            lambda model, x: model(x[:, None]).mean(),
            splits={"train": Plain(), "val": Stateful()},
            collate_fn=lambda examples: torch.tensor(examples, dtype=torch.float64),
            score_fn=lambda x, outputs: {"mean": x.floor()},
        )

    assert pipeline.train(configured({"task": build}), tmp_path)["val"]["mean"] == (COUNT - 1) / 2
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert {row["mean"] for row in rows if row["split"] == "val"} == {(COUNT - 1) / 2}
