import os
import re
import subprocess

import pytest

from pipeline.run.config import config_files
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
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/optimizers.md", "docs/distributed.md"])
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
