import sys
import types
from pathlib import Path

import pytest
import torch

from pipeline import cli
from tests import recipes


@pytest.mark.reference
def test_picks_checkpoint_is_refused_with_the_reason_and_runs_no_code(shared, tmp_path, monkeypatch, capsys):
    class ConfigParser:
        def __setstate__(self, state):
            (tmp_path / "ran").touch()

    ConfigParser.__module__, ConfigParser.__qualname__ = "parse_config", "ConfigParser"
    monkeypatch.setitem(sys.modules, "parse_config", types.SimpleNamespace(ConfigParser=ConfigParser))
    expected, config = recipes.read_expected(shared, "pick"), ConfigParser()
    vars(config).update(_config=expected["model_settings"], _save_dir=Path("saved"))
    weights = {key: torch.zeros(()).expand(shape) for key, shape in expected["keys"].items()}
    file = tmp_path / "model_best.pth"
    torch.save({"arch": "PICKModel", "epoch": 3, "state_dict": weights, "config": config}, file)
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    assert sorted(name.replace("._local", "") for name in unsafe) == expected["wrapper"]["refused_globals"]

    assert cli.run(["--config=kie:full", f"--config.init_from={file}", f"--workdir={tmp_path / 'run'}"]) == 2
    assert "checkpoint of PICK-pytorch, and those cannot be used. The file lacks" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "run").exists()
