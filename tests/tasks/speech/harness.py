"""A tiny config, tiny base models in folders, and the parts of the loop that the task's tests need."""

import json
from functools import partial

import torch
import transformers

import pipeline
from pipeline import optim
from pipeline.configs.speech import get_config
from pipeline.data.tokenizers import word_tokenizer
from pipeline.run.feed import loading
from pipeline.tasks.speech import demo
from tests.tasks.harness import build_with, changed, load_with


def tiny_config(root, preset="demo", **changes):
    config = get_config(preset)
    config.device = "cpu"
    config.data.update(root=str(root), num_workers=0)
    config.log.update(tensorboard=False, pictures=0)
    if preset == "demo":
        config.data.batch_size = 4
    return changed(config, changes)


load = partial(load_with, tiny_config)
build = partial(build_with, tiny_config)


def started(task, **options):
    """A state in which LoRA already has an effect, so that all of its weights get gradients."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in task.model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.02, generator=generator)
    state = pipeline.init_state(task, optim.sgd(0.1), **options)
    loading.prepare(state)
    return state


def examples_of(task, indices, split="train"):
    return [loading.read_example(task.splits[split], index) for index in indices]


def batch_of(state, indices, split="train", bucketed=False):
    collate = state.task.bucket_fn if bucketed else state.task.collate_fn
    return loading.encode(state, collate(examples_of(state.task, indices, split)))


def edit_records(path, change):
    """`change` alters the list of records in place."""
    content = json.loads(path.read_text())
    change(content["annotation"])
    path.write_text(json.dumps(content))


def save_llm(folder, kind="llama", seed=0):
    """A random language model that knows the demo's words, saved as a hub model is."""
    prompts = [prompt for prompts in demo.PROMPTS.values() for prompt in prompts]
    tokenizer = word_tokenizer([*demo.SOUNDS, "one two three", *prompts], wraps=True)
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    own = {
        "llama": {"intermediate_size": 16, "tie_word_embeddings": True},
        "gpt2": {"n_positions": 64, "bos_token_id": 2, "eos_token_id": 3},
        "gemma2": {"intermediate_size": 16, "num_key_value_heads": 1, "final_logit_softcapping": 0.5},
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.3, **sizes, **own[kind])
    llm = transformers.AutoModelForCausalLM.from_config(config)
    llm.generation_config.update(no_repeat_ngram_size=1)  # A publisher's setting, which must not apply.
    llm.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_whisper(folder, width=16, speaks=False):
    """With `speaks`, it has what its decoder needs to say the demo's words, at random."""
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()}
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    torch.manual_seed(0)
    if not speaks:
        config = transformers.WhisperConfig(d_model=width, vocab_size=4, init_std=0.1, **sizes, **tokens)
        transformers.WhisperModel(config).save_pretrained(folder)
        return str(folder)
    tokenizer = word_tokenizer(demo.SOUNDS, wraps=False)
    config = transformers.WhisperConfig(
        d_model=width, vocab_size=len(tokenizer), init_std=0.3, begin_suppress_tokens=None, **sizes, **tokens
    )
    whisper = transformers.WhisperForConditionalGeneration(config)
    whisper.generation_config = transformers.GenerationConfig(suppress_tokens=[0, 1, 2, 3, 4], **tokens)
    whisper.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
