import errno
import io
import json
import logging
from unittest import mock

import pytest
import sentencepiece
import timm
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils import are_progress_bars_disabled
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel

from pipeline.core.errors import InputError
from pipeline.data.tokenizers import word_tokenizer
from pipeline.nn.pretrained import load_hugging_face, load_timm


@pytest.mark.parametrize(
    ("name", "hint"), [("resnet17", "resnet18"), ("resnet18.a1_in1", "resnet18.a1_in1k")]
)
def test_a_misspelt_timm_name_gets_a_hint(name, hint):
    with pytest.raises(InputError, match=rf"config\.model\.backbone='{name}' is not a timm model.*{hint}"):
        load_timm(name, "model.backbone", pretrained=False)


def test_a_folder_loads_in_train_mode_without_moving_the_generator(tmp_path):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    saved = BertModel(BertConfig(vocab_size=5, **sizes), add_pooling_layer=False)
    saved.save_pretrained(tmp_path)
    before = torch.get_rng_state()
    loaded = load_hugging_face(AutoModel, str(tmp_path), "model.text")  # Draws the missing pooler.
    assert torch.equal(loaded.embeddings.word_embeddings.weight, saved.embeddings.word_embeddings.weight)
    assert torch.equal(torch.get_rng_state(), before)
    assert all(module.training for module in loaded.modules())


def test_weights_that_a_folder_lacks_are_named(tmp_path, caplog):
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4, "vocab_size": 5}
    BertModel(BertConfig(num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    load_hugging_face(AutoModel, str(tmp_path), "model.text", num_hidden_layers=2)
    assert "lacks encoder.layer.1." in caplog.text


@pytest.mark.parametrize(("folder", "message"), [("", "cannot be loaded"), ("gone", "is not a folder")])
def test_a_folder_without_a_model_names_the_key(tmp_path, folder, message):
    with pytest.raises(InputError, match=rf"config\.model\.text=.*{message}"):
        load_hugging_face(AutoModel, str(tmp_path / folder), "model.text")


def test_a_download_is_announced_and_keeps_its_bar_while_reading_shows_none(
    tmp_path, monkeypatch, caplog, capsys
):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    BertModel(BertConfig(vocab_size=5, **sizes)).save_pretrained(tmp_path)
    capsys.readouterr()
    seen, from_pretrained = [], AutoModel.from_pretrained

    def download(name, **options):
        seen.append((name in caplog.text, are_progress_bars_disabled()))
        return from_pretrained(tmp_path, **options)

    monkeypatch.setattr(AutoModel, "from_pretrained", download)
    monkeypatch.setattr(timm, "create_model", lambda name, **_: seen.append(name in caplog.text))
    caplog.set_level(logging.INFO, "pipeline")
    load_hugging_face(AutoModel, "some/bert", "model.text")
    load_timm("resnet18", "model.backbone", pretrained=True)
    load_timm("resnet34", "model.backbone", pretrained=False)
    assert seen == [(True, False), True, False]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("cause", "remedy"),
    [
        (GatedRepoError("403", response=mock.Mock(headers={})), "gated. Ask for access.*HF_TOKEN"),
        (RepositoryNotFoundError("404", response=mock.Mock(headers={})), "Check the name.*private"),
        (ImportError("No module named 'tiktoken'"), "Install"),
        (OSError(errno.ENOSPC, "No space left on device"), "HF_HOME"),
        (TimeoutError(), "the network"),
    ],
    ids=["gated", "unknown", "package", "disk", "offline"],
)
def test_a_failed_download_gets_the_remedy_for_its_cause(monkeypatch, cause, remedy):
    def wrapped(*_, **__):
        raise OSError("It failed.") from cause

    monkeypatch.setattr(AutoModel, "from_pretrained", wrapped)
    monkeypatch.setattr(timm, "create_model", mock.Mock(side_effect=cause))
    with pytest.raises(InputError, match=rf"config\.model\.text='some/bert'.*\n.*{remedy}"):
        load_hugging_face(AutoModel, "some/bert", "model.text")
    with pytest.raises(InputError, match=rf"config\.model\.backbone='resnet18'.*\n.*{remedy}"):
        load_timm("resnet18", "model.backbone", pretrained=True)


def test_a_llama_tokenizer_loads_from_its_sentencepiece_model_alone(tmp_path):
    """Vicuna, the language model of speech:full, comes without tokenizer.json."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a red circle"]), model_writer=model, model_type="bpe", vocab_size=16
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    tokenizer = load_hugging_face(AutoTokenizer, str(tmp_path), "model.llm")
    assert tokenizer.decode(tokenizer.encode("a red circle", add_special_tokens=False)) == "a red circle"


def test_the_word_tokenizer_gives_offsets_and_survives_saving(tmp_path):
    word_tokenizer(["A red circle."], wraps=True).save_pretrained(tmp_path)
    tokenizer = load_hugging_face(AutoTokenizer, str(tmp_path), "model.text")
    encoded = tokenizer("RED square.", return_offsets_mapping=True)
    assert tokenizer.convert_ids_to_tokens(encoded["input_ids"]) == ["[BOS]", "red", "[UNK]", ".", "[EOS]"]
    assert encoded["offset_mapping"][1:-1] == [(0, 3), (4, 10), (10, 11)]
