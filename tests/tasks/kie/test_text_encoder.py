"""The frozen text-and-layout encoder, as a tiny LayoutLM with random weights."""

import shutil
import string

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline import cli
from pipeline.compiler import tracing
from pipeline.core.errors import InputError
from pipeline.run.modes.check import check
from pipeline.run.modes.evaluate import evaluate
from pipeline.tasks.kie.text_encoder import TextEncoder
from pipeline.tasks.kie.tokens import tokenize, windows
from tests.helpers import assert_close, assert_same
from tests.runs import ROOT, last_tensors
from tests.tasks.kie.harness import document_of
from tests.tasks.kie.pages import linked_config, write_pages

SIGNS = string.ascii_lowercase + string.digits
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "tea", *SIGNS, *(f"##{sign}" for sign in SIGNS)]
SIZES = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def layoutlm(tmp_path_factory):
    """It reads 14 tokens at a time, which is less than any of the pages has."""
    folder = tmp_path_factory.mktemp("layoutlm")
    torch.manual_seed(0)
    sizes = transformers.LayoutLMConfig(vocab_size=len(WORDS), max_position_embeddings=16, **SIZES)
    transformers.LayoutLMModel(sizes).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(WORDS)}).save_pretrained(folder)
    return str(folder)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(1, 200), st.integers(1, 40))
def test_windows_keep_each_token_once_and_with_context(count, room):
    tokens, kept = list(range(count)), []
    for window, part in windows(count, room):
        read = tokens[window]
        assert len(read) == min(room, count)
        assert read[0] == 0 or part.start >= room // 8
        assert read[-1] == count - 1 or room - part.stop >= room // 8
        kept += read[part]
    assert kept == tokens


def test_each_character_has_its_token_and_each_token_its_box(layoutlm):
    tokens = tokenize(document_of(["Teas é", " ", "9.5"]), TextEncoder(layoutlm, 0).tokenizer)
    assert [WORDS[at] for at in tokens.ids[tokens.of_characters]] == (
        ["tea"] * 3 + ["##s", "##s", "e", "[UNK]", "9", ".", "5"]
    )
    assert np.unique(tokens.boxes[:, 1], return_counts=True)[1].tolist() == [3, 1, 3]


def test_the_states_are_those_of_the_named_layer(layoutlm):
    encoder, whole = TextEncoder(layoutlm, 1).eval(), transformers.LayoutLMModel.from_pretrained(layoutlm)
    tokens = tokenize(document_of(["tea", "9.50"]), encoder.tokenizer)
    ids, boxes = [2, *tokens.ids.tolist(), 3], [[0] * 4, *tokens.boxes.tolist(), [1000] * 4]
    outputs = whole(torch.tensor([ids]), torch.tensor([boxes]), output_hidden_states=True)
    torch.testing.assert_close(encoder(tokens), outputs.hidden_states[1][0, 1:-1])


def test_the_end_of_a_long_page_is_read(layoutlm):
    encoder = TextEncoder(layoutlm, 0).eval()
    one, other = (encoder(tokenize(document_of(["tea"] * 40 + [end]), encoder.tokenizer)) for end in "xy")
    assert len(one) == 41
    assert not torch.allclose(one[-1], other[-1])


def test_other_models_and_too_many_layers_are_refused(layoutlm, tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="is a bert model"):
        TextEncoder(str(tmp_path), 0)
    with pytest.raises(InputError, match=r"text_layers=3, but .* has 2"):
        TextEncoder(layoutlm, 3)


def test_the_cache_resuming_and_tracing_do_not_change_a_run(layoutlm, tmp_path, monkeypatch):
    pages = write_pages(tmp_path / "pages", train=4)

    def config_of(**changes):
        fixed = {"train__steps": 2, "train__accum_steps": 2, "optim__horizon": 2, "optim__name": "sgd"}
        text = {"model__text_encoder": layoutlm, "data__cache_dir": str(tmp_path / "cache")}
        return linked_config(pages, **fixed | text | {"log__pictures": 0, "compile": "off"} | changes)

    results = pipeline.train(config_of(data__cache_gb=0.0), tmp_path / "uncached")
    tensors = last_tensors(tmp_path / "uncached")
    assert not any("text_encoder" in name for name in tensors)
    for steps in (1, 2):
        pipeline.train(config_of(train__steps=steps), tmp_path / "resumed")
    assert len(list(tmp_path.glob("cache/features/*/**/*.safetensors"))) == 6
    assert_same(last_tensors(tmp_path / "resumed"), tensors)
    assert evaluate(config_of(), tmp_path / "uncached")["val"] == pytest.approx(results["val"], nan_ok=True)
    monkeypatch.setattr(tracing, "inductor", tracing.BACKENDS["fx"])
    pipeline.train(config_of(compile="on"), tmp_path / "traced")
    assert "runs uncompiled" not in (tmp_path / "traced/log.txt").read_text()
    assert_close(last_tensors(tmp_path / "traced"), tensors, atol=1e-5)


def test_small_takes_the_shape_of_earlier_weights_that_it_starts_from(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format_1/kie/run", tmp_path / "run")
    model = cli.resolve_config(cli.parse(["--config=kie:small", f"--config.init_from={run}"])).model
    assert (model.text_encoder, model.neighbour_layers) == ("none", 0)


def test_check_estimates_a_step(layoutlm, tmp_path, capsys):
    check(linked_config(write_pages(tmp_path / "pages", train=4), model__text_encoder=layoutlm), tmp_path)
    assert "device memory" in "".join(capsys.readouterr())
