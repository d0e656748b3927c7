import shutil

import pytest

from pipeline.tasks.speech.demo import write_splits


@pytest.fixture(scope="session")
def demo_root(tmp_path_factory):
    """Twelve training records, four each for val and test, and prompts. Tests must not change them."""
    root = tmp_path_factory.mktemp("demo")
    write_splits(root, clips=12)
    annotation = root / "train.json"
    # Clips of one, two and four seconds, so that a batch has padding in every tensor.
    longer = '"expand_wav": ["train/0003.wav", "train/0004.wav"{}], "path": "train/000{}.wav"'
    text = annotation.read_text().replace('"path": "train/0001.wav"', longer.format("", 1))
    annotation.write_text(
        text.replace('"path": "train/0002.wav"', longer.format(', "train/0000.wav"' * 3, 2))
    )
    return root


@pytest.fixture
def root(demo_root, tmp_path):
    """A copy to change."""
    return shutil.copytree(demo_root, tmp_path / "écoutes [1]")
