"""A frozen Whisper encoder on a CPU: the arithmetic of `WhisperFrames`, in an order that suits short clips.

For a clip of a few seconds, most of a matrix product goes into fetching its weight and laying it out. Here
that is done once for all clips. Each clip still has its own calls, so its bits do not depend on the others.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.tasks.speech.encoders import WhisperFrames, log_mel

_LEAST_WIDTH = 128  # Narrower layers gain less than oneDNN's calls cost.
_MOST_KEPT_BYTES = 2**29  # Of copies of the weights. The rest are laid out again for each batch.
_USUAL_FRAMES = 128

_Linear = Callable[[Tensor], Tensor]


def suits(encoder: nn.Module) -> bool:
    if not isinstance(encoder, WhisperFrames) or not torch.backends.mkldnn.is_available():
        return False
    weight, activation = encoder.encoder.conv1.weight, encoder.encoder.config.activation_function
    return encoder.width >= _LEAST_WIDTH and (weight.device.type, weight.dtype, activation) == (
        "cpu",
        torch.float32,
        "gelu",
    )


class FrozenWhisper:
    """Runs one encoder, whose weights must not change afterwards."""

    def __init__(self) -> None:
        self._kept: dict[nn.Module, _Linear] = {}
        self._room = _MOST_KEPT_BYTES

    def encode(self, whisper: WhisperFrames, waves: Sequence[Tensor]) -> list[Tensor]:
        """[frames, width] for each wave."""
        encoder = whisper.encoder
        clips = [log_mel(whisper.extractor, wave).T for wave in waves]
        for conv in (encoder.conv1, encoder.conv2):
            linear = self._linear(conv, gelu=True)
            clips = [linear(F.pad(x, (0, 0, 1, 1)).unfold(0, 3, conv.stride[0]).flatten(1)) for x in clips]
        clips = [x.add_(encoder.embed_positions.weight[: len(x)]) for x in clips]
        for layer in encoder.layers:
            self._add_attention(layer, clips)
            expand, contract = self._linear(layer.fc1, gelu=True), self._linear(layer.fc2)
            for x in clips:
                x += contract(expand(layer.final_layer_norm(x)))
        return [encoder.layer_norm(x) for x in clips]

    def _add_attention(self, layer: Any, clips: Sequence[Tensor]) -> None:
        attention = layer.self_attn
        project = self._linear(attention.q_proj, attention.k_proj, attention.v_proj)
        output = self._linear(attention.out_proj)
        for x in clips:
            heads = project(layer.self_attn_layer_norm(x)).view(1, len(x), 3, attention.num_heads, -1)
            mixed = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
            x += output(mixed.transpose(1, 2).reshape(x.shape))

    def _linear(self, *layers: Any, gelu: bool = False) -> _Linear:
        """The layers side by side, with their weight in oneDNN's layout and GELU in the same kernel."""
        if layers[0] in self._kept:
            return self._kept[layers[0]]
        weight = torch.cat([layer.weight.flatten(1) for layer in layers])
        bias = torch.cat(
            [weight.new_zeros(len(one.weight)) if one.bias is None else one.bias for one in layers]
        )
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_FRAMES)
        # The last argument would name an approximation of GELU.
        activation: tuple[Any, ...] = ("gelu", [], "none") if gelu else ("none", [], "")

        def linear(x: Tensor) -> Tensor:
            return torch.ops.mkldnn._linear_pointwise(x, packed, bias, *activation)

        # A sharded weight is a tensor of another class, and no process should keep all of it.
        if type(layers[0].weight) in (Tensor, nn.Parameter) and weight.nbytes <= self._room:
            self._kept[layers[0]] = linear
            self._room -= weight.nbytes
        return linear
