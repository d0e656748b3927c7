"""The base models: loaded by hub name or folder, or made tiny and random."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from pipeline.core.errors import InputError, listed
from pipeline.core.raw import raw_bytes
from pipeline.data.tokenizers import SPECIAL_TOKENS, word_tokenizer
from pipeline.nn.pretrained import load_hugging_face
from pipeline.tasks.speech.beats import Beats, load_beats
from pipeline.tasks.speech.encoders import AnyFrames, WhisperFrames
from pipeline.tasks.speech.framing import FRAMES_PER_SECOND, RATE

RANDOM = "tiny-random"
ENCODERS = ("whisper", "audio_encoder")
_UNUSED_WEIGHTS = ("masked_spec_embed",)  # Of wav2vec 2.0's pre-training; many checkpoints leave it out.
_SAMPLED_VALUES = 64


def load_tokenizer(name: str, words: Iterable[str]) -> Any:
    """`words` make the vocabulary of a random language model."""
    if name == RANDOM:
        return word_tokenizer((word for word in words if word not in SPECIAL_TOKENS.values()), wraps=False)
    tokenizer = load_hugging_face(transformers.AutoTokenizer, name, "model.llm")
    if tokenizer.eos_token_id is None:
        raise InputError(f"config.model.llm={name!r} has no end token. Name a causal language model.")
    return tokenizer


def load_llm(name: str, dtype: str, tokenizer: Any, *, weights: bool) -> Any:
    if name != RANDOM:
        return _load(transformers.AutoModelForCausalLM, name, "model.llm", getattr(torch, dtype), weights)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.1,
    )
    llm = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    nn.init.normal_(llm.lm_head.weight, std=0.3)  # It never trains, and must allow confident answers.
    return llm


def names_a_file(name: str) -> bool:
    """Whether an encoder's name is that of a file, as BEATs' is, and not a folder or a hub name."""
    path = Path(name).expanduser()
    return path.is_file() or (path.suffix in (".pt", ".pth") and not path.is_dir())


def load_encoder(name: str, part: str, *, weights: bool) -> WhisperFrames | AnyFrames | Beats:
    """`part` is one of `ENCODERS`."""
    key = f"model.{part}"
    if name == RANDOM:
        return _random_whisper() if part == "whisper" else _random_wav2vec2()
    if part == "audio_encoder" and names_a_file(name):
        return load_beats(Path(name).expanduser(), key)
    is_whisper = load_hugging_face(transformers.AutoConfig, name, key).model_type == "whisper"
    if part == "whisper" and not is_whisper:
        raise InputError(
            f"config.{key}={name!r} is not a Whisper model. Another kind goes in config.model.audio_encoder."
        )
    extractor = None if is_whisper else load_hugging_face(transformers.AutoFeatureExtractor, name, key)
    model = _load(transformers.AutoModel, name, key, torch.float32, weights)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    if is_whisper:
        return WhisperFrames(model)
    try:
        encoder = AnyFrames(model, extractor).eval()  # The trial run must draw nothing and change nothing.
        if weights:
            with torch.no_grad():
                encoder.width = encoder(encoder.prepare([torch.zeros(RATE)], FRAMES_PER_SECOND)).shape[-1]
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"config.{key}={name!r} does not turn sound into a sequence of frames ({error}). "
            "Name an audio encoder, such as facebook/wav2vec2-base-960h."
        ) from None
    return encoder


def load_whole_whisper(name: str) -> Any:
    return _load(transformers.AutoModelForSpeechSeq2Seq, name, "model.whisper", torch.float32, weights=True)


def identify(name: str, part: nn.Module) -> dict[str, str]:
    """A part's name and a cheap digest of its weights. A checkpoint holds a checksum of each as well."""
    digest = hashlib.sha256()
    for key, weight in part.named_parameters():
        digest.update(f"{key} {tuple(weight.shape)}".encode())
        if name != RANDOM and not weight.is_meta:  # A random part is stored with its run.
            flat = weight.detach().flatten()
            digest.update(raw_bytes(flat[:: max(1, len(flat) // _SAMPLED_VALUES)].float().contiguous()))
    return {"name": name, "digest": digest.hexdigest()[:16]}


def require_same(trained: Mapping[str, Any], present: Mapping[str, Any]) -> None:
    """Both map a part to what `identify` gave. The same weights may have moved to another folder."""
    absent = {"name": "", "digest": ""}
    for part in sorted({*trained, *present}):
        old, new = trained.get(part, absent), present.get(part, absent)
        if old["digest"] != new["digest"]:
            now = (
                "has other weights now" if old["name"] == new["name"] else f"{new['name']!r} is another model"
            )
            raise InputError(
                f"This run was trained with config.model.{part}={old['name']!r}, and {now}. "
                "Name the model that it was trained with, or a folder that holds a copy."
            )


def _load(loader: Any, name: str, key: str, dtype: torch.dtype, weights: bool) -> Any:
    """Without `weights`, the model is on the meta device, and only its config.json is read."""
    if not weights:
        config = load_hugging_face(transformers.AutoConfig, name, key)
        try:
            with torch.device("meta"):
                return loader.from_config(config, dtype=dtype, trust_remote_code=False)
        except ValueError as error:
            raise InputError(f"config.{key}={name!r}: {str(error).splitlines()[0]}") from None
    model, report = load_hugging_face(loader, name, key, dtype=dtype, output_loading_info=True)
    if lacking := sorted(weight for weight in report["missing_keys"] if not weight.endswith(_UNUSED_WEIGHTS)):
        raise InputError(
            f"config.{key}={name!r} lacks weights of a {type(model).__name__}: {listed(lacking, limit=3)}. "
            "Name a complete model."
        )
    for unused, weight in model.named_parameters():
        if unused in report["missing_keys"]:
            nn.init.zeros_(weight)  # Left random, it would make each load look like another model.
    return model


def _random_whisper() -> WhisperFrames:
    config = transformers.WhisperConfig(
        d_model=32, encoder_layers=1, encoder_attention_heads=2, encoder_ffn_dim=64, init_std=0.2
    )
    return WhisperFrames(transformers.models.whisper.modeling_whisper.WhisperEncoder(config))


def _random_wav2vec2() -> AnyFrames:
    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        conv_dim=(8,) * 7,
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
    )
    return AnyFrames(transformers.Wav2Vec2Model(config), transformers.Wav2Vec2FeatureExtractor())
