import importlib
import os
import re
import shlex
import subprocess

import pytest

from pipeline import cli, tasks
from pipeline.run import building, config_files
from tests.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", config_files.shipped_names())
def test_every_config_key_is_documented(name):
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in ("configuration", "tuning", name))
    keys = [
        key
        for key in config_files.flatten(config_files.load_config(name))
        if not key.startswith("tune.spaces")
    ]
    assert [key for key in keys if f"`{key}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def commands_of(page):
    """The arguments of each command line in the page's shell blocks, but for synopses."""
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            found = re.search(r"(?:main\.py|^purestep) (--.*)", line)
            if found and not re.search(r"\[|\.\.\.|\$", line):
                yield shlex.split(found[1], comments=True)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if list(commands_of(page))], ids=lambda page: page.name
)
def test_commands_use_real_flags_keys_and_values(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for arguments in commands_of(page):
        command = cli.parse([re.sub(r"^--data=.*", "--data=.", argument) for argument in arguments])
        # A command that opens a run does not say which task it is of.
        own = page.stem if page.stem in tasks.names() and "--workdir=SGG_RUN" not in arguments else "sgg"
        config = config_files.load_config(command.config or own)
        config_files.apply_overrides(config, command.overrides)
        importlib.import_module(f"pipeline.tasks.{config.task}.settings").check_config(
            building.resolve(config)
        )


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/distributed.md"])
def test_snippets_train(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    for snippet in snippets:
        names = {}
        exec(snippet, names)
        assert names["state"].opt_state["count"] > 0


@pytest.mark.parametrize(("status", "requeued"), [(0, ""), (1, ""), (75, "requeue 42\n")])
def test_the_sbatch_script_requeues_only_after_a_signal(tmp_path, status, requeued):
    for name, body in {"srun": f"exit {status}", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "42"}
    result = subprocess.run(
        ["bash", ROOT / "docs" / "train.sbatch"], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (status, requeued)
