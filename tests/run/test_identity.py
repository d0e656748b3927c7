"""The same command finds the same run, in every release; other settings or data never do."""

import json
import shutil

import pytest
import torch
from PIL import Image

import pipeline
from pipeline import cli
from pipeline.run.config import building, config_files, identity
from pipeline.run.config.data_identity import DataIdentity
from pipeline.tasks.sgg.demo import write_scenes
from tests import toy
from tests.runs import ROOT, TOY, column, configured, train
from tests.tasks.sgg.harness import tiny_config

# `demo` and `small` have those of the first release. Only a deliberate change of a preset may change one.
RELEASED_HASHES = {
    "grounding:demo": "f0e4e7b0",
    "grounding:small": "0f0819fd",
    "grounding:full": "f940adde",
    "kie:demo": "d8db876f",
    "kie:small": "a737081c",
    "kie:full": "54a59082",
    "planning:demo": "de10cb6a",
    "planning:small": "4517779f",
    "planning:full": "adc78903",
    "sgg:demo": "f3b710e4",
    "sgg:small": "6ed1a559",
    "sgg:full": "81d36b02",
    "speech:demo": "c3d3622b",
    "speech:small": "6cd8457e",
    "speech:full": "095ff29a",
}
RELEASED = ROOT / "tests" / "fixtures" / "format_1"


def name_of(config):
    return identity.run_hash(building.resolve(config), "data")


@pytest.mark.parametrize("preset", RELEASED_HASHES)
def test_default_directories_keep_their_names(preset):
    assert name_of(config_files.load_config(preset)) == RELEASED_HASHES[preset]


def test_so_does_that_of_a_users_own_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.run(["--mode=new", "--output=mine.py"]) == 0
    config = config_files.load_config("mine.py")
    assert name_of(config) == "82ff3237"
    counting = pipeline.Task(
        None, None, splits={"train": [(torch.arange(3) + n, "text", n) for n in range(40)]}
    )
    assert DataIdentity.of(counting).id[:12] == "4edbeb411c79"


def test_a_later_key_counts_once_it_changes_the_behaviour(tmp_path):
    assert name_of(configured({"tf32": "on"})) != name_of(toy.get_config())
    train(tmp_path)
    record = json.loads((tmp_path / "config.json").read_text())
    del record["config"]["tf32"], record["data_digest"]
    (tmp_path / "config.json").write_text(json.dumps(record))
    assert pipeline.stored_config(tmp_path, configured({"tf32": "on"})).tf32 == "auto"
    with pytest.raises(pipeline.InputError, match=r"tf32 \('auto' -> 'on'\)"):
        train(tmp_path, {"tf32": "on"})
    assert train(tmp_path, {"train.steps": 14})["step"] == 14


@pytest.fixture
def scenes(tmp_path):
    """A run of the first release, and the flags that go on with it."""
    folder = shutil.copytree(RELEASED / "sgg", tmp_path / "sgg")
    return folder, [f"--workdir={folder / 'run'}", f"--config.data.root={folder / 'data'}"]


def test_a_workdir_alone_resumes_with_its_stored_config(scenes, capsys):
    folder, arguments = scenes
    assert cli.run(["--config=sgg", *arguments]) == 2
    assert "without --config resumes it" in capsys.readouterr().err
    assert cli.run([*arguments, "--config.train.steps=8"]) == 0
    assert column(folder / "run", "train", "step") == [2, 4, 6, 8]


@pytest.fixture
def with_images(tmp_path):
    write_scenes(tmp_path / "data", images=10)
    (tmp_path / "data" / "images").mkdir()
    for path in list(tmp_path.glob("data/*/*.png")):
        path.rename(tmp_path / "data" / "images" / path.name)
    config = tiny_config(tmp_path / "data", train__steps=1, log__tensorboard=False, log__pictures=0)
    return config, tmp_path / "data" / "images"


def test_images_may_move_but_not_change(tmp_path, with_images, capsys):
    config, images = with_images
    pipeline.train(config, tmp_path / "run")
    moved = images.rename(tmp_path / "elsewhere")
    arguments = [f"--workdir={tmp_path / 'run'}", f"--config.data.images={moved}"]
    assert cli.run([*arguments, "--config.train.steps=2"]) == 0

    path = min(file for file in moved.rglob("*") if file.is_file())
    Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    assert cli.run([*arguments, "--config.train.steps=3"]) == 2
    assert "the content of the data" in capsys.readouterr().err
    assert cli.run([*arguments, "--config.train.steps=3", "--config.checkpoint.accept_changed_data"]) == 0
    assert not pipeline.stored_config(tmp_path / "run").checkpoint.accept_changed_data


def test_the_default_directory_is_found_after_its_images_have_moved(tmp_path, with_images, monkeypatch):
    config, images = with_images
    monkeypatch.chdir(tmp_path)
    pipeline.train(config, val_only=True)
    config.data.images = str(images.rename(tmp_path / "elsewhere"))
    pipeline.train(config, val_only=True)
    assert len(list((tmp_path / "runs").iterdir())) == 1


class Lines(torch.utils.data.Dataset):
    def __init__(self, lines):
        self.lines = lines

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        return {"text": self.lines[index]}


class StreamedLines(torch.utils.data.IterableDataset):
    def __init__(self, lines):
        self.lines = lines

    def __iter__(self):
        return iter(self.lines)


def corpus(split):
    def build(config):
        return pipeline.Task(
            torch.nn.Linear(1, 1),
            lambda model, lengths: model(lengths).square().mean(),
            splits={"train": split},
            collate_fn=lambda lines: torch.tensor([[float(len(str(line)))] for line in lines]),
        )

    return configured({"task": build, "train.steps": 2, "data.val": "none"})


@pytest.mark.parametrize("kind", [list, Lines, StreamedLines])
def test_another_text_of_as_many_lines_is_other_data(tmp_path, monkeypatch, capsys, kind):
    monkeypatch.chdir(tmp_path)
    first = [f"line {number}" for number in range(300)]
    second = [line.replace("line 7", "verse 7") for line in first]
    for lines, runs in [(first, 1), (first, 1), (second, 2), (second, 2), (first, 2)]:
        pipeline.train(corpus(kind(lines)))
        assert len(list((tmp_path / "runs").iterdir())) == runs
    assert capsys.readouterr().out.count("already finished") == 3
    pipeline.train(corpus(kind(first)), "named")
    with pytest.raises(pipeline.InputError, match="content of the data"):
        pipeline.train(corpus(kind(second)), "named")


def test_examples_that_are_paths_are_known_by_their_files(tmp_path):
    def digest(folder, content):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.bin").write_bytes(content)
        return DataIdentity.of(
            pipeline.Task(None, None, splits={"train": [str(tmp_path / folder / "a.bin")]})
        )

    assert digest("here", b"1") == digest("there", b"1") != digest("changed", b"2")


OWN_CONFIG = """
import torch
import pipeline
from pipeline.configs.base import get_config as base_config

def build(config):
    def loss_fn(model, x):
        return config.optim.beta * model(x).square().mean()

    return pipeline.Task(torch.nn.Linear(2, 1), loss_fn, splits={{"train": torch.ones(40, 2)}})

def get_config():
    config = base_config()
    config.task = build
    config.log.tensorboard = False
    config.optim.beta = 0.5
    {line}
    return config
"""


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("config.optim.learning_rate = 0.5", 2, "config.optim.learning_rate. Did you mean optim.lr?"),
        ("config.train.epoch = 5", 2, "Did you mean train.epochs?"),
        ("config.batch_size = 4", 2, "Did you mean data.batch_size?"),
        ("config.train.swa = True", 0, "Warning: Nothing reads config.train.swa."),
        ("config.lr = config.optim.lr = 0.5", 0, ""),
    ],
)
def test_a_key_that_nothing_reads_is_named(tmp_path, monkeypatch, capsys, line, status, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN_CONFIG.format(line=line))
    assert cli.run(["--config=own.py"]) == status
    output = "".join(capsys.readouterr())
    assert message in output
    assert output.count("Nothing reads") == bool(message)
    assert (tmp_path / "runs").exists() == (status == 0)


def test_so_is_one_in_a_shipped_tasks_config(scenes):
    config = configured({"data.root": str(scenes[0] / "data")}, pipeline.stored_config(scenes[0] / "run"))
    with config.unlocked():
        config.model.hiden_dim = 8
    with pytest.raises(pipeline.InputError, match=r"Did you mean model\.hidden_dim"):
        pipeline.train(config, scenes[0] / "new")


@pytest.mark.parametrize(
    "flag", ["workdir", "config.checkpoint.resume_from", "config.init_from", "config.data.cache_dir"]
)
def test_a_url_does_not_become_a_local_folder(tmp_path, monkeypatch, capsys, flag):
    monkeypatch.chdir(tmp_path)
    assert cli.run([TOY, f"--{flag}=gs://bucket/run"]) == 2
    assert "is a URL" in capsys.readouterr().err
    with pytest.raises(pipeline.InputError, match="is a URL"):
        train(tmp_path.joinpath("s3://bucket/run").relative_to(tmp_path))
    assert not list(tmp_path.iterdir())


def test_sample_weights_belong_to_the_data(tmp_path):
    def weighted(weight):
        return DataIdentity.of(pipeline.Task(None, None, data_id="same", sample_weights=[1.0, weight]))

    assert weighted(2) == weighted(2.0) != weighted(3)
