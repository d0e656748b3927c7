"""Hugging Face models in a user's task: what a run stores of them, and the folders that it exports."""

import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers
from torch import nn

import pipeline
from pipeline.configs.base import get_config
from pipeline.interop import hub_folder, hub_weights
from pipeline.run.store import orbax_io
from tests.runs import configured, last_tensors

NAME = "someone/tiny"
TOKENS = torch.arange(48).reshape(8, 6) % 7


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=7, initializer_range=0.3, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a commit of the model in a cache of the hub's, as a download would."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--someone--tiny"

    def publish(seed):
        commit = str(seed) * 40
        llama(seed).save_pretrained(repository / "snapshots" / commit, max_shard_size=1000)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return repository / "snapshots" / commit

    publish(0)
    return publish


def base(name=NAME, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options).train()


def with_lora(model, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def altered():
    model = base()
    model.model.layers[0].mlp.up_proj.weight.data[-1, -1] += 1
    return with_lora(model)


def config_of(model_fn, steps=2):
    def build(config):
        splits = {"train": TOKENS, "val": TOKENS}
        return pipeline.Task(model_fn(), lambda model, x: model(input_ids=x, labels=x).loss, splits=splits)

    settings = {"task": build, "train.steps": steps, "data.batch_size": 4, "optim.lr": 0.05, "compile": "off"}
    return configured({**settings, "log.tensorboard": False, "optim.schedule": "constant"}, get_config())


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_has_an_origin_only_if_the_hub_holds_its_bits(dtype, publish):
    model = nn.ModuleDict({"net": with_lora(base(dtype=dtype))})
    weights = dict(model.named_parameters())
    [changed] = [name for name in weights if "up_proj" in name]
    weights[changed].data[-1, -1] += 1
    origins = hub_weights.find(model, weights)
    assert set(origins) == {name for name in weights if "lora_" not in name and name != changed}
    torch.testing.assert_close(
        hub_weights.fetch(origins), {n: weights[n].data for n in origins}, rtol=0, atol=0
    )


def test_a_local_folder_is_no_origin(publish, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(publish(0), NAME)
    model = base()
    assert not hub_weights.find(model, dict(model.named_parameters()))


def test_a_run_stores_only_what_the_hub_lacks_and_outlives_a_new_commit(publish, tmp_path):
    run, whole = tmp_path / "run", tmp_path / "whole"
    pipeline.train(config_of(altered, steps=4), whole)
    pipeline.train(config_of(altered), run)
    trained = logits(pipeline.load(run, config_of(altered)))
    stored = orbax_io.read(run / "frozen")[0]
    assert list(stored) == ["frozen.base_model.model.model.layers.0.mlp.up_proj.weight"]

    publish(1)
    assert torch.equal(logits(pipeline.load(run, config_of(altered))), trained)
    pipeline.train(config_of(altered, steps=4), run)
    torch.testing.assert_close(last_tensors(run), last_tensors(whole), rtol=0, atol=0)

    old = publish(0)
    llama(2).save_pretrained(old, max_shard_size=1000)
    with pytest.raises(pipeline.InputError, match="cache has other values"):
        pipeline.load(run, config_of(altered))
    publish(1)
    shutil.rmtree(old)
    with pytest.raises(pipeline.InputError, match=f"of {NAME}, at commit 0{{40}}"):
        pipeline.load(run, config_of(altered))


def test_an_exported_adapter_loads_in_transformers_and_peft(publish, tmp_path):
    config, output = config_of(lambda: with_lora(base())), tmp_path / "tiny-1.5b-lora"
    pipeline.train(config, tmp_path / "run")
    pipeline.export(config, tmp_path / "run", output)
    trained = logits(pipeline.load(tmp_path / "run", config))
    assert not (output / "model.safetensors").exists()
    assert torch.equal(logits(base(output)), trained)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base(), output)), trained)
    with pytest.raises(pipeline.InputError, match="is taken"):
        pipeline.export(config, tmp_path / "run", output)


def with_added_adapter():
    model = base()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    return model


@pytest.mark.parametrize(
    ("model_fn", "content"),
    [
        (lambda: llama(5), "a whole LlamaForCausalLM"),
        (altered, "a whole LlamaForCausalLM"),
        (lambda: with_lora(llama(5)), "a whole LlamaForCausalLM"),
        (with_added_adapter, f"a peft adapter for {NAME}"),
    ],
)
def test_a_folder_holds_all_that_the_model_needs(model_fn, content, publish, tmp_path):
    model = model_fn()
    expected = logits(model)
    assert hub_folder.write(nn.ModuleDict({"net": model}), tmp_path / "out") == content
    torch.testing.assert_close(logits(base(tmp_path / "out")), expected)


@pytest.mark.parametrize(
    ("model_fn", "message"),
    [
        (lambda: nn.Linear(2, 2), "this run has none"),
        (lambda: nn.ModuleDict({"net": llama(0), "head": nn.Linear(2, 2)}), "outside the Llama.*head.weight"),
        (
            lambda: peft.get_peft_model(llama(0), peft.LoraConfig(target_modules=["lm_head"])),
            "adapter would not give the trained model",
        ),
        (
            lambda: peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), llama(0)),
            "would not load the trained model back.*q_proj",
        ),
    ],
)
def test_a_model_that_transformers_cannot_load_is_refused(model_fn, message, tmp_path):
    with pytest.raises(pipeline.InputError, match=message):
        hub_folder.write(model_fn(), tmp_path / "out")
