"""Checkpoints of GLIP and DesCo-GLIP, as weights and settings of `GroundingModel`."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.interop.converting import Converted, Rules, count_of, joined, renamed
from pipeline.nn.pretrained import load_hugging_face
from pipeline.tasks.grounding.text_encoders import SCRATCH

_BERT = "google-bert/bert-base-uncased"
_BERT_SIZES = (30522, 768, 12)  # Words, width and layers.
_LEVELS = 5
_UNUSED = r"cls_logits|cell_anchors|relative_position_index|position_ids|\.(pooler|resizer|mlm_head)\."
_SIDES = {"v": "image", "l": "text"}
_BRANCHES = ("coarser", "own", "finer")

_OUTSIDE_BLOCKS: Rules = (
    (_UNUSED, None),
    # Upstream merges patches at the end of a stage, and timm at the start of the next.
    (
        r"^backbone\.body\.layers\.(\d)\.downsample",
        lambda m: f"backbone.net.layers_{int(m[1]) + 1}.downsample",
    ),
    (r"^backbone\.body\.layers\.", "backbone.net.layers_"),
    (r"^backbone\.body\.norm([123])", lambda m: f"backbone.norms.{int(m[1]) - 1}"),
    (r"^backbone\.body\.", "backbone.net."),
    (r"^backbone\.fpn\.fpn_inner(\d)", lambda m: f"pyramid.lateral.{int(m[1]) - 2}"),
    (r"^backbone\.fpn\.fpn_layer(\d)", lambda m: f"pyramid.output.{int(m[1]) - 2}"),
    (r"^backbone\.fpn\.top_blocks\.p(\d)", lambda m: f"pyramid.extra.{int(m[1]) - 6}"),
    (r"^language_backbone\.body\.model\.", "text_encoder.net."),
    (r"^rpn\.tunable_linear\.weight", "prompt_offsets"),
    (r"^rpn\.head\.", "head."),
    (r"^head\.bbox_pred", "head.box"),
    (r"^head\.dot_product_projection_text", "head.token"),
    (r"^head\.log_scale", "head.log_temperature"),
    (r"^head\.bias_lang", "head.token_bias.weight"),
    (r"^head\.bias0", "head.token_bias.bias"),
)
_BLOCK = r"^(blocks\.\d+)\."
_INSIDE_BLOCKS: Rules = (
    (_BLOCK + r"b_attn\.layer_norm_([vl])", lambda m: f"{m[1]}.fusion.{_SIDES[m[2]]}.norm"),
    (_BLOCK + r"b_attn\.gamma_([vl])", lambda m: f"{m[1]}.fusion.{_SIDES[m[2]]}.gain"),
    (_BLOCK + r"b_attn\.attn\.([vl])_proj", lambda m: f"{m[1]}.fusion.{_SIDES[m[2]]}.key"),
    (_BLOCK + r"b_attn\.attn\.values_([vl])_proj", lambda m: f"{m[1]}.fusion.{_SIDES[m[2]]}.value"),
    (_BLOCK + r"b_attn\.attn\.out_([vl])_proj", lambda m: f"{m[1]}.fusion.{_SIDES[m[2]]}.output"),
    (_BLOCK + r"attention\.self", r"\1.text_attention.inner"),
    (_BLOCK + r"attention\.output\.dense", r"\1.text_attention.inner.output"),
    (_BLOCK + r"attention\.output\.LayerNorm", r"\1.text_attention.norm"),
    (_BLOCK + r"intermediate\.dense", r"\1.text_feed_forward.inner.0"),
    (_BLOCK + r"output\.dense", r"\1.text_feed_forward.inner.2"),
    (_BLOCK + r"output\.LayerNorm", r"\1.text_feed_forward.norm"),
    (_BLOCK + r"DyConv\.(\d)\.conv", lambda m: f"{m[1]}.dynamic.{_BRANCHES[int(m[2])]}.conv"),
    (_BLOCK + r"DyConv\.(\d)\.bn", lambda m: f"{m[1]}.dynamic.{_BRANCHES[int(m[2])]}.norm"),
    (_BLOCK + r"offset\.", r"\1.dynamic.offsets."),
    (_BLOCK + r"AttnConv\.1", r"\1.dynamic.weigh"),
    (_BLOCK + r"relu\.fc", r"\1.dynamic.activation"),
)


def convert_weights(tensors: dict[str, Tensor], saved: Mapping[str, Any], config: Any) -> Converted | None:
    if "rpn.head.dot_product_projection_text.weight" not in tensors:
        return None
    if "language_backbone.body.model.embeddings.word_embeddings.weight" not in tensors or (
        "backbone.body.patch_embed.proj.weight" not in tensors
    ):
        raise InputError(
            "This checkpoint has GLIP's head, but not its Swin and BERT. Other models of that family, such "
            "as FIBER and DesCo-FIBER, are not supported."
        )
    fuses = "rpn.head.dyhead_tower.0.b_attn.gamma_v" in tensors
    weights = _restated(tensors, layers_per_block=3 if fuses else 1)
    tuned = "prompt_offsets" in weights
    settings = {
        "model.glip_arithmetic": True,
        "model.backbone": "swin_tiny_patch4_window7_224.ms_in1k",
        "model.backbone_options": _swin_sizes(weights),
        # The file has both networks' weights, so neither is downloaded.
        "model.backbone_weights": "random",
        "model.text_weights": "random",
        "model.levels": _LEVELS,
        "model.anchor_scale": 8.0,
        "model.hidden_dim": len(weights["head.token.weight"]),
        "model.blocks": count_of(weights, "blocks."),
        "model.deformable": "blocks.0.dynamic.offsets.weight" in weights,
        "model.fusion": fuses,
        **_text_settings(weights, config.model.text_encoder),
    }
    if fuses:
        settings |= {"model.fusion_dim": len(weights["blocks.0.fusion.text.key.weight"]), "model.heads": 8}
    if tuned:
        settings["model.prompt_tuning"] = True
    note = (
        f"It is a {'prompt-tuned ' if tuned else ''}checkpoint of GLIP{'' if fuses else ', without fusion'}."
    )
    return Converted(weights, settings=settings, optional=["prompt_offsets", "mlm_head"], notes=[note])


def _restated(tensors: Mapping[str, Tensor], layers_per_block: int) -> dict[str, Tensor]:
    tower = (r"^head\.dyhead_tower\.(\d+)", lambda m: f"blocks.{int(m[1]) // layers_per_block}")
    weights = renamed(tensors, (*_OUTSIDE_BLOCKS, tower, *_INSIDE_BLOCKS))
    weights = joined(weights, [".inner.key.", ".inner.value."], ".inner.key_value.")
    weights = joined(weights, [f"head.scales.{level}.scale" for level in range(_LEVELS)], "head.level_scales")
    rows = ("dynamic.weigh.weight", "token_bias.weight")
    return {name: w.reshape(1, -1) if name.endswith(rows) else w for name, w in weights.items()}


def _swin_sizes(weights: Mapping[str, Tensor]) -> tuple[tuple[str, Any], ...]:
    stages = [f"backbone.net.layers_{stage}.blocks." for stage in range(4)]
    # A table has a row for each offset within a window, and a column for each head.
    tables = [weights[f"{stage}0.attn.relative_position_bias_table"] for stage in stages]
    return (
        ("embed_dim", len(weights["backbone.net.patch_embed.proj.weight"])),
        ("depths", tuple(count_of(weights, stage) for stage in stages)),
        ("num_heads", tuple(table.shape[1] for table in tables)),
        ("window_size", (math.isqrt(len(tables[0])) + 1) // 2),
    )


def _text_settings(weights: Mapping[str, Tensor], name: str) -> dict[str, Any]:
    """The file lacks the tokenizer and the number of heads. They come from a BERT of the same sizes."""
    from transformers import AutoConfig

    words, width = weights["text_encoder.net.embeddings.word_embeddings.weight"].shape
    sizes = words, width, count_of(weights, "text_encoder.net.encoder.layer.")
    bert = None if name == SCRATCH else load_hugging_face(AutoConfig, name, "model.text_encoder")
    if (
        bert
        and bert.model_type == "bert"
        and (bert.vocab_size, bert.hidden_size, bert.num_hidden_layers) == sizes
    ):
        return {"model.text_dim": width, "model.text_heads": bert.num_attention_heads}
    if sizes == _BERT_SIZES:
        return {"model.text_encoder": _BERT, "model.text_dim": width, "model.text_heads": 12}
    raise InputError(
        f"This checkpoint of GLIP has a text encoder with {words} words, width {width} and {sizes[2]} "
        f"layers, and config.model.text_encoder={name!r} is another. Name the BERT that it was trained with: "
        "its tokenizer is needed."
    )
