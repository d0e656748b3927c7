"""SALMONN: audio encoders, a window-level Q-Former, a projection, and a causal language model with LoRA."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import peft
import torch
from einops import rearrange
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from pipeline.core.errors import InputError, listed
from pipeline.nn.recomputing import recompute_activations
from pipeline.tasks.speech.batches import Batch
from pipeline.tasks.speech.beats import Beats
from pipeline.tasks.speech.framing import Framing
from pipeline.tasks.speech.qformer import QFormer


class Salmonn(nn.Module):
    heads: nn.Module
    """Only a model with drafts has them. They are stored with it, and `Drafter` runs them."""

    def __init__(self, settings: Any, framing: Framing, encoders: Mapping[str, Any], llm: Any) -> None:
        """`settings` is `config.model`. `encoders` has "whisper", and may have "audio_encoder"."""
        super().__init__()
        self.framing = framing
        self.encoders: Any = nn.ModuleDict(encoders)
        self.norms = nn.ModuleDict({name: nn.LayerNorm(encoder.width) for name, encoder in encoders.items()})
        self.qformer = QFormer(
            sum(encoder.width for encoder in encoders.values()),
            queries=settings.queries,
            width=settings.qformer_dim,
            layers=settings.qformer_layers,
            heads=settings.qformer_heads,
            ffn_width=settings.qformer_ffn_dim,
            dropout=settings.dropout,
        )
        self.projection = nn.Linear(settings.qformer_dim, llm.get_input_embeddings().embedding_dim)
        self.llm = llm
        llm.generation_config = GenerationConfig()  # Or its publisher's settings would fill in for ours.
        _add_lora(llm, settings)
        if settings.activation_checkpointing:
            recompute_activations(self, GradientCheckpointingLayer)

    def train(self, mode: bool = True) -> Self:
        """Pretrained parts stay in eval mode but for LoRA's dropout: some draw from NumPy, or skip layers."""
        super().train(mode)
        self.encoders.eval()
        for name, module in self.llm.named_modules():
            module.training = mode and "lora_dropout" in name
        return self

    def forward(self, batch: Batch) -> Tensor:
        """float32 logits [rows, answers, vocabulary], one for each place in `batch["answer"]`."""
        places = batch["prompt_length"][:, None] - 1 + _columns(batch["answer"])
        # The head sees only those places, and whatever the model does to its logits afterwards still applies.
        head = self.llm.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, hidden: _take(hidden[0], places)):
            # Padding is on the right, where causal attention never looks, so no mask is needed.
            return self.llm(inputs_embeds=self.embed(batch), use_cache=False).logits.float()

    def generate(self, batch: Batch, generation: GenerationConfig) -> Tensor:
        """New tokens [rows, at most max_new_tokens]. What follows a row's end token is padding."""
        lengths = batch["prompt_length"]
        longest = int(lengths.max())
        places = torch.arange(longest, device=lengths.device) - (longest - lengths[:, None])  # Left padding.
        with warnings.catch_warnings():
            # The repetition penalty is meant to spare the prompt.
            warnings.filterwarnings("ignore", "Passing `repetition_penalty`")
            return self.llm.generate(
                inputs_embeds=_take(self.embed(batch), places),
                attention_mask=(places >= 0).long(),
                generation_config=generation,
            )

    def embed(self, batch: Batch) -> Tensor:
        """[rows, length, width]: the tokens' embeddings, with the audio tokens in their places."""
        words = self.llm.get_input_embeddings()(batch["tokens"])
        places = _columns(batch["tokens"]) - batch["audio_start"][:, None]
        is_audio = (places >= 0) & (places < batch["audio_length"][:, None])
        return torch.where(is_audio[..., None], _take(self.listen(batch), places).to(words.dtype), words)

    def listen(self, batch: Batch) -> Tensor:
        """Audio tokens [rows, windows * queries, width], in time order."""
        streams = [self._stream(name, batch) for name in self.encoders]
        windows = torch.cat(streams, -1).unfold(1, self.framing.window, self.framing.stride)
        summaries = self.qformer(rearrange(windows, "b w d k -> (b w) k d"))
        return self.projection(rearrange(summaries, "(b w) q d -> b (w q) d", b=len(windows)))

    def _stream(self, name: str, batch: Batch) -> Tensor:
        """One encoder's normalised frames [rows, frames, width]."""
        encoder = self.encoders[name]
        frames = batch["frames"][name] if name in batch["frames"] else encoder(batch["inputs"][name])
        stream = self.norms[name](frames.float())
        if not isinstance(encoder, Beats):
            return stream
        # SALMONN extends BEATs' frames with zeros after their norm.
        own = encoder.frames_of(batch["samples"].clamp(max=self.framing.max_samples))
        return stream * (_columns(stream) < own[:, None])[..., None]


def _columns(table: Tensor) -> Tensor:
    return torch.arange(table.shape[1], device=table.device)


def _take(rows: Tensor, places: Tensor) -> Tensor:
    """`rows` [b, n, width] at `places` [b, m]. A place outside gets the nearest one's value."""
    return rows.gather(1, places.clamp(0, rows.shape[1] - 1)[..., None].expand(-1, -1, rows.shape[2]))


def _add_lora(llm: Any, settings: Any) -> None:
    if settings.lora_rank:
        kinds = {name.rpartition(".")[2]: type(module).__name__ for name, module in llm.named_modules()}
        linear = sorted(name for name, kind in kinds.items() if kind.endswith(("Linear", "Conv1D")))
        usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        targets = list(settings.lora_targets or usual.get(llm.config.model_type, ("q_proj", "v_proj")))
        if unknown := [name for name in targets if name not in linear]:
            raise InputError(
                f"config.model.lora_targets: {settings.llm} has no linear layer called {listed(unknown)}. "
                f"Choose among {listed(linear, limit=20)}."
            )
        lora = peft.LoraConfig(
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
            lora_dropout=settings.dropout,
            target_modules=targets,
            fan_in_fan_out=kinds[targets[0]] == "Conv1D",
        )
        peft.inject_adapter_in_model(lora, llm)
    for name, weight in llm.named_parameters():
        weight.requires_grad_("lora_" in name or not settings.freeze_llm)
        if weight.requires_grad:  # Updates would be lost to rounding in a 16-bit weight.
            weight.data = weight.data.float()
