"""LoRA on a Hugging Face language model, from a stream of text files. It needs peft and datasets.

python main.py --config=docs/examples/tasks/lora.py --config.data.train='T/*.txt' --config.data.val=V.txt
python main.py --config=docs/examples/tasks/lora.py --mode=export --workdir=RUN --output=adapter
"""

from pathlib import Path
from typing import Any

import datasets
import peft
import transformers
from ml_collections import ConfigDict
from torch import Tensor
from torch.nn import functional as F

import pipeline
from pipeline.configs.base import get_config as base_config


def loss_fn(model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    logits = model(**batch, use_cache=False).logits[:, :-1]
    losses = F.cross_entropy(logits.flatten(0, 1), batch["input_ids"][:, 1:].flatten(), reduction="none")
    return {"tokens": (losses * batch["attention_mask"][:, 1:].flatten()).sum()}


def lines(files: str) -> datasets.IterableDataset:
    stream = datasets.load_dataset("text", data_files=files, split="train", streaming=True)
    return stream.filter(lambda line: bool(line["text"].strip()))


def build_task(config: ConfigDict, request: pipeline.Request) -> pipeline.Task:
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.name, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    base = transformers.AutoModelForCausalLM.from_pretrained(config.model.name)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=config.model.rank, target_modules="all-linear")
    ).train()

    def collate(examples: list[dict[str, str]]) -> dict[str, Tensor]:
        shape = {"padding": "max_length", "truncation": True, "max_length": config.data.max_tokens}
        return tokenizer([example["text"] for example in examples], return_tensors="pt", **shape)

    splits = {}
    if request.mode != "export":
        if not (config.data.train and config.data.val):
            raise pipeline.InputError("Name text files in config.data.train and config.data.val.")
        splits = {"train": lines(config.data.train).shuffle(seed=config.seed), "val": lines(config.data.val)}
    return pipeline.Task(
        model=model,
        loss_fn=loss_fn,
        count_fn=lambda batch: {"tokens": batch["attention_mask"][:, 1:].sum()},
        splits=splits,
        collate_fn=collate,
        # A base from the hub is not stored anyway. One from a folder is, unless it is named here.
        pretrained=["base_model"] if Path(config.model.name).is_dir() else [],
    )


def get_config() -> ConfigDict:
    config = base_config()
    config.task = build_task
    config.model.update(name="distilbert/distilgpt2", rank=8)
    config.data.update(batch_size=8, max_tokens=64)
    config.train.update(steps=200, eval_every=100)
    config.optim.update(lr=1e-3, schedule="linear", warmup_steps=10, clip_norm=1.0)
    return config
