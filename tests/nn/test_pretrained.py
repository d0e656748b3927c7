import pytest
import torch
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


def test_a_folder_loads_without_moving_the_generator(tmp_path):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    saved = BertModel(BertConfig(vocab_size=5, **sizes), add_pooling_layer=False)
    saved.save_pretrained(tmp_path)
    before = torch.get_rng_state()
    loaded = load_hugging_face(AutoModel, str(tmp_path), "model.text")  # Draws the missing pooler.
    assert torch.equal(loaded.embeddings.word_embeddings.weight, saved.embeddings.word_embeddings.weight)
    assert torch.equal(torch.get_rng_state(), before)


def test_weights_that_a_folder_lacks_are_named(tmp_path, caplog):
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4, "vocab_size": 5}
    BertModel(BertConfig(num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    load_hugging_face(AutoModel, str(tmp_path), "model.text", num_hidden_layers=2)
    assert "lacks encoder.layer.1." in caplog.text


@pytest.mark.parametrize(("folder", "message"), [("", "cannot be loaded"), ("gone", "is not a folder")])
def test_a_folder_without_a_model_names_the_key(tmp_path, folder, message):
    with pytest.raises(InputError, match=rf"config\.model\.text=.*{message}"):
        load_hugging_face(AutoModel, str(tmp_path / folder), "model.text")


def test_the_word_tokenizer_gives_offsets_and_survives_saving(tmp_path):
    word_tokenizer(["A red circle."], wraps=True).save_pretrained(tmp_path)
    tokenizer = load_hugging_face(AutoTokenizer, str(tmp_path), "model.text")
    encoded = tokenizer("RED square.", return_offsets_mapping=True)
    assert tokenizer.convert_ids_to_tokens(encoded["input_ids"]) == ["[BOS]", "red", "[UNK]", ".", "[EOS]"]
    assert encoded["offset_mapping"][1:-1] == [(0, 3), (4, 10), (10, 11)]
