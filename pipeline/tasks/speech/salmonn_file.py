"""SALMONN's checkpoints, as weights and settings of `Salmonn`. They hold only the parts that trained."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.interop.converting import Converted, Rules, count_of, joined, renamed
from pipeline.tasks.speech import beats, parts

_LAYER = r"^(qformer\.layers\.\d+)\."
_RULES: Rules = (
    (r"^beats\.|\.(position_ids|inv_freq)$", None),
    (r"^speech_encoder\.", "encoders.whisper.encoder."),
    (r"^ln_speech\.", "norms.whisper."),
    (r"^ln_audio\.", "norms.audio_encoder."),
    (r"^speech_query_tokens", "qformer.queries"),
    (r"^speech_Qformer\.bert\.embeddings\.LayerNorm", "qformer.norm"),
    (r"^speech_Qformer\.bert\.encoder\.layer\.", "qformer.layers."),
    (_LAYER + r"attention\.output\.LayerNorm", r"\1.norms.0"),
    (_LAYER + r"crossattention\.output\.LayerNorm", r"\1.norms.1"),
    (_LAYER + r"output_query\.LayerNorm", r"\1.norms.2"),
    (_LAYER + r"attention\.", r"\1.self_attention."),
    (_LAYER + r"crossattention\.", r"\1.cross_attention."),
    (r"_attention\.self\.", "_attention."),
    (r"_attention\.output\.dense", "_attention.output"),
    (_LAYER + r"intermediate_query\.dense", r"\1.feed_forward.0"),
    (_LAYER + r"output_query\.dense", r"\1.feed_forward.2"),
    (r"^speech_llama_proj\.", "projection."),
    (r"^llama_model\.(base_model\.model\.)?", "llm."),
)
_STORED_SETTINGS = {
    "model.lora_alpha": ("lora_alpha", float),
    "model.window_seconds": ("second_per_window", float),
    "model.stride_seconds": ("second_stride", float),
    "data.template": ("prompt_template", str),
}
"""What no weight shows, and its name in the config that upstream's trainer saves."""


def convert_weights(tensors: dict[str, Tensor], saved: Mapping[str, Any], config: Any) -> Converted | None:
    if "ln_speech.weight" not in tensors:
        return None
    stored = saved.get("config")
    trained_with = stored.get("model", {}) if isinstance(stored, Mapping) else {}
    weights = _restated(tensors)
    hears_beats = "norms.audio_encoder.weight" in weights
    _require_parts(config.model, trained_with, hears_beats)
    lora = {name.split(".")[-4]: len(weight) for name, weight in weights.items() if ".lora_A." in name}
    settings: dict[str, Any] = {
        "data.min_seconds": 30.0,  # Upstream's Whisper always hears 30 seconds.
        "data.max_seconds": 30.0,
        "model.drafts": (),
        "model.qformer_heads": 12,  # Upstream takes BERT-base's.
        "model.lora_rank": max(lora.values(), default=0),
        "model.lora_targets": tuple(sorted(lora)),
    }
    if "qformer.queries" in weights:
        settings["model.queries"], settings["model.qformer_dim"] = weights["qformer.queries"].shape
        settings["model.qformer_layers"] = count_of(weights, "qformer.layers.")
        settings["model.qformer_ffn_dim"] = len(weights["qformer.layers.0.feed_forward.0.weight"])
    if not hears_beats:
        settings["model.audio_encoder"] = ""
    for key, (name, kind) in _STORED_SETTINGS.items():
        settings[key] = kind(trained_with.get(name, config[key]))
    notes = ["It is a checkpoint of SALMONN. It cannot tell whether the base models are those that it had."]
    if unknown := [key for key, (name, _) in _STORED_SETTINGS.items() if name not in trained_with]:
        notes.append(f"It does not state {', '.join(unknown)}, so the config's values are used.")
    return Converted(weights, settings=settings, optional=["encoders", "llm"], notes=notes)


def _restated(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights = joined(
        renamed(tensors, _RULES), ["_attention.key.", "_attention.value."], "_attention.key_value."
    )
    if "qformer.queries" in weights:
        weights["qformer.queries"] = weights["qformer.queries"].squeeze(0)
    trained = {name.removeprefix("beats."): w for name, w in tensors.items() if name.startswith("beats.")}
    return weights | {
        f"encoders.audio_encoder.{name}": w for name, w in renamed(trained, beats.RULES).items()
    }


def _require_parts(settings: Any, trained_with: Mapping[str, Any], hears_beats: bool) -> None:
    if not trained_with.get("window_level_Qformer", True):
        raise InputError("This SALMONN was trained with window_level_Qformer off, which is not supported.")
    for part, released in (("whisper", "openai/whisper-large-v2"), ("llm", "lmsys/vicuna-13b-v1.1")):
        if settings[part] == parts.RANDOM:
            raise InputError(
                f"A checkpoint of SALMONN lacks its base models. Set config.model.{part} to the one that it "
                f"was trained with, which for the released file is {released}."
            )
    if hears_beats and not parts.names_a_file(settings.audio_encoder):
        raise InputError(
            "This checkpoint of SALMONN was trained with BEATs. Set config.model.audio_encoder to BEATs' "
            "file, which for the released checkpoint is BEATs_iter3_plus_AS2M_finetuned_on_AS2M_cpt2.pt."
        )
