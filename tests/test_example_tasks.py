"""The example configs, run as their docstrings say."""

import json

import datasets
import numpy as np
import pytest
import tokenizers
import transformers
from PIL import Image

from pipeline import cli
from tests.runs import ROOT, column, flags, last_tensors

EXAMPLES = ROOT / "docs" / "examples" / "tasks"


def run(name, workdir, settings=None, *more):
    assert (
        cli.run([f"--config={EXAMPLES / name}.py", f"--workdir={workdir}", *flags(settings or {}), *more])
        == 0
    )
    return json.loads((workdir / "results.json").read_text())["val"]


@pytest.mark.parametrize(
    ("name", "learnt"),
    [
        ("gan", lambda val: val["distance"] < 0.3),
        ("sam", lambda val: val["accuracy"] > 0.95),
        ("teacher", lambda val: val["accuracy"] > 0.97),
        ("diffusion", lambda val: val["off_circle"] < 0.2),
    ],
)
def test_it_learns(tmp_path, name, learnt):
    assert learnt(val := run(name, tmp_path)), val


def test_lora_trains_from_a_stream_and_stores_only_its_adapter(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # Or it reports each load to the hub.
    words = ["<end>", *"abcdefgh"]
    spelling = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<end>"))
    spelling.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = {"eos_token": "<end>", "model_input_names": ["input_ids", "attention_mask"]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=spelling, **names).save_pretrained(
        tmp_path / "base"
    )
    transformers.set_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.LlamaConfig(vocab_size=len(words), initializer_range=0.3, **shape)
    transformers.LlamaForCausalLM(base).save_pretrained(tmp_path / "base")
    for name in ("train0", "train1", "val"):
        (tmp_path / f"{name}.txt").write_text(
            "".join(" ".join(words[start:]) + "\n\n" for start in range(1, 7))
        )
    settings = {
        "model.name": tmp_path / "base",
        "data.train": tmp_path / "train*.txt",
        "data.val": tmp_path / "val.txt",
    }
    settings |= {"data.max_tokens": 8, "train.steps": 40, "train.log_every": 1, "optim.lr": 0.02}
    assert run("lora", tmp_path / "run", settings)["loss"] < column(tmp_path / "run", "train", "loss")[0] / 3
    assert all("lora_" in name for name in last_tensors(tmp_path / "run") if name.startswith("params."))
    assert not (tmp_path / "run" / "frozen").exists()


def test_the_classifier_learns_with_mixup_and_predicts(tmp_path):
    random = np.random.default_rng(0)
    for split, count in {"train": 16, "val": 4}.items():
        for channel, name in enumerate(["red", "green"]):
            (tmp_path / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = (
                    random.integers(0, 100, (40, 40, 3), dtype=np.uint8)
                    + np.eye(3, dtype=np.uint8)[channel] * 150
                )
                Image.fromarray(pixels).save(tmp_path / split / name / f"{number}.png")
    settings = {
        "data.root": tmp_path,
        "model.name": "test_resnet",
        "model.pretrained": False,
        "model.image_size": 32,
    }
    settings |= {"data.batch_size": 8, "train.epochs": 8, "train.eval_every_epochs": 0, "optim.lr": 0.01}
    assert run("classifier", tmp_path / "run", settings)["accuracy"] == 1
    run("classifier", tmp_path / "run", {}, "--mode=predict", f"--data={tmp_path / 'val'}")
    records = json.loads((tmp_path / "run" / "predictions" / "predictions.json").read_text())
    assert [record["class"] for record in records] == ["green"] * 4 + ["red"] * 4
