"""Runs the manual's command lines, in order, on the demo's model and data for a few steps."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest

from pipeline import cli, tasks
from pipeline.core.task import Request
from pipeline.run.config import building, config_files
from tests.runs import ROOT, flags

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BRIEF = {"data.demo_size": 16, "train.steps": 2, "log.tensorboard": False}
BRIEF_SEARCH = {"data.demo_size": 16, "tune.trials": 2, "tune.epochs": 1, "tune.epoch_examples": 16}
ONLY_CHECKED = re.compile(
    r"model\.detector|tune\.engine=ray|data\.train=|init_from=\S+\.pth|torchrun|srun|BOXES|UDACITY"
)
"""These need a download, a launcher, real data or another project's checkpoint."""


def commands_of(page):
    """(line, arguments) of each command line in the page's shell blocks, but for synopses."""
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            found = re.search(r"(?:main\.py|^purestep) (--[^#]*)", line)
            if found and not re.search(r"\[|\.\.\.|\$|=DIR", found[1]):
                yield line, shlex.split(found[1])


def pages_where(condition):
    chosen = [page for page in PAGES if any(condition(line) for line, _ in commands_of(page))]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


def task_of(page):
    return page.stem if page.stem in tasks.names() else "sgg"


def briefly(arguments):
    arguments = [re.sub(r"\.py:(small|full)$", ".py", argument) for argument in arguments]
    if "--workdir=GROUNDING_RUN" in arguments:  # After two steps, no box is confident.
        arguments.append("--config.model.score_threshold=0")
    if not any(argument.startswith("--config=") for argument in arguments):
        return arguments
    return [*arguments, *flags(BRIEF_SEARCH if "--mode=tune" in arguments else BRIEF)]


def demo_data(task):
    config = config_files.load_config(task)
    config.data.update(demo_size=BRIEF["data.demo_size"], cache_dir=f"{task}-cache")
    loading = importlib.import_module(f"pipeline.tasks.{task}.loading")
    loading.load_data(config, Request())
    [folder] = Path(f"{task}-cache/demo").iterdir()
    return folder.absolute()


def provide_examples(task):
    """Makes the files and runs that the manual uses as examples."""
    data = demo_data(task)
    for name in ("DATA", "VRD", "OTHER", "OTHER_DATA", "PAGES"):
        Path(name).symlink_to(data)
    if task == "planning":
        shutil.copy(min(data.rglob("video.hevc")), "drive.mp4")
    if task == "speech":
        shutil.copy(min(data.rglob("*.wav")), "clip.mp3")
        shutil.copy(data / "test.json", "other.json")
        Path("test").symlink_to(data / "test")
    if task == "grounding":
        shutil.copytree(demo_data("sgg") / "test", "PHOTOS", ignore=shutil.ignore_patterns("*.json"))
        Path("GROUNDING_RUN").symlink_to("RUN")
        assert cli.run(briefly(["--config=sgg", "--workdir=SGG_RUN"])) == 0


@pages_where(lambda line: not ONLY_CHECKED.search(line))
def test_the_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("configs").symlink_to(ROOT / "configs")
    provide_examples(task_of(page))
    for line, arguments in commands_of(page):
        if not ONLY_CHECKED.search(line):
            assert cli.run(briefly(arguments)) == 0, line


@pages_where(lambda line: True)
def test_the_commands_fit_their_own_presets(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for line, arguments in commands_of(page):
        command = cli.parse([re.sub(r"^--data=.*", "--data=.", argument) for argument in arguments])
        # A command that opens a run does not say which task it is of.
        named = re.search(r"--workdir=([A-Z]+)_RUN", line)
        config = config_files.load_config(command.config or (named[1].lower() if named else task_of(page)))
        config_files.apply_overrides(config, command.overrides)
        settings = importlib.import_module(f"pipeline.tasks.{config.task}.settings")
        settings.check_config(building.resolve(config))
