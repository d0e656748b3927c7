"""Models that are built on the meta device, and Hugging Face's sharded weight files."""

import json

import pytest
import torch
import transformers
from torch import nn

import pipeline
from pipeline import InputError, optim
from tests.helpers import assert_same
from tests.sharded_jobs import save_llama


def state_of(model, seed=0):
    return pipeline.init_state(pipeline.Task(model, lambda model, x: model(x).sum()), optim.sgd(0.1), seed)


def layers():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.MultiheadAttention(4, 2), nn.GRU(4, 2))


def meta_llama(folder):
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


@pytest.fixture
def llama(tmp_path):
    return save_llama(tmp_path)


def test_torchs_layers_get_the_values_of_their_constructors(monkeypatch):
    with torch.device("meta"):
        empty = layers()
    monkeypatch.setattr("pipeline.core.rng.derive_seed", lambda _, seed: seed)
    state = state_of(empty, seed=3)
    torch.manual_seed(3)
    assert_same(state.params | state.buffers, dict(layers().state_dict()))


def test_real_weights_beside_meta_ones_are_kept():
    attention = nn.MultiheadAttention(4, 2, device="meta")
    attention.out_proj = nn.Linear(4, 4)  # The attention's own initialiser would zero this bias.
    bias = attention.out_proj.bias.detach().clone()
    assert_same(state_of(attention).params["out_proj.bias"], bias)


@pytest.mark.parametrize("name", ["weight", "extra", "places"])
def test_values_that_only_the_constructor_gives_are_refused(name):
    with torch.device("meta"):
        model = nn.Linear(2, 2)
        if name == "weight":
            nn.init.normal_(model.weight, std=0.02)
        elif name == "extra":
            model.extra = nn.Parameter(torch.ones(2))
        else:
            model.register_buffer("places", torch.arange(2))
    with pytest.raises(InputError, match=rf"no reset_parameters\(\) gives {name} those"):
        state_of(model)


@pytest.mark.parametrize("source", ["", "model.safetensors.index.json"])
def test_sharded_safetensors_fill_a_meta_model_and_a_real_one(tmp_path, llama, source):
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    tokens, real = torch.arange(5)[None], transformers.LlamaForCausalLM(llama.config).float()
    for model in (meta_llama(tmp_path), real):
        pipeline.load_weights(model, tmp_path / source)
        logits = pipeline.apply_model(state_of(model), lambda model: model(tokens).logits)
        assert_same(logits, llama(tokens).logits)


def test_a_broken_set_of_shards_is_refused(tmp_path, llama):
    index = tmp_path / "model.safetensors.index.json"
    files = json.loads(index.read_text())["weight_map"]
    name, others = "model.norm.weight", sorted(set(files.values()))
    others.remove(files[name])
    for weight_map, message in [
        (files | {name: "absent.safetensors"}, "names absent.safetensors, which .* lacks"),
        (files | {name: index.name}, "lacks"),
        (files | {name: f"../{tmp_path.name}/{files[name]}"}, "files beside it"),
        (files | {name: others[0]}, f"expects {name} in {others[0]}"),
        ({key: file for key, file in files.items() if key != name}, name),
        (None, "is damaged"),
    ]:
        index.write_text(json.dumps({"weight_map": weight_map}))
        with pytest.raises(InputError, match=message):
            pipeline.load_weights(llama, tmp_path)
