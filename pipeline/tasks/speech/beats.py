"""BEATs, SALMONN's second audio encoder: a Transformer on patches of Kaldi's filter bank."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from transformers import audio_utils

from pipeline.core.errors import InputError, listed
from pipeline.data.padding import pad_to
from pipeline.interop import weight_files
from pipeline.interop.converting import Rules, renamed
from pipeline.tasks.speech.framing import RATE

_BINS, _WINDOW, _HOP, _FFT, _PATCH = 128, 400, 160, 512, 16
_MEAN, _SPREAD = 15.41663, 2 * 6.55582  # Of AudioSet's filter banks.
_SUPPORTED = {
    "activation_fn": "gelu",
    "layer_norm_first": False,
    "deep_norm": True,
    "relative_position_embedding": True,
    "gru_rel_pos": True,
    "conv_bias": False,
    "input_patch_size": _PATCH,
}

RULES: Rules = (
    (r"^predictor\.", None),  # AudioSet's classifier is never called.
    (r"^encoder\.layers\.0\.self_attn\.relative_attention_bias", "relative_bias"),
    (r"\.relative_attention_bias\.", None),  # The other layers list the same table.
    (r"^layer_norm", "patch_norm"),
    (r"^post_extract_proj", "projection"),
    (r"^encoder\.pos_conv\.0\.", "positions."),
    (r"^encoder\.layer_norm", "norm"),
    (r"^encoder\.layers\.", "layers."),
    (r"\.self_attn\.grep_a", ".gate_scale"),
    (r"\.self_attn\.grep_linear", ".gate"),
    (r"\.self_attn\.", "."),
)
"""From the names in BEATs' files to those of `Beats`."""


@dataclass(frozen=True)
class Sizes:
    """Named as in the `cfg` of BEATs' files."""

    embed_dim: int
    encoder_embed_dim: int
    encoder_ffn_embed_dim: int
    encoder_layers: int
    encoder_attention_heads: int
    conv_pos: int
    conv_pos_groups: int
    num_buckets: int
    max_distance: int


def filter_bank(wave: Tensor) -> Tensor:
    """Samples in [-1, 1] at 16 kHz -> normalised log energies [frames, 128], 100 frames a second."""
    energies = audio_utils.spectrogram(
        wave.double().numpy() * 2**15,
        audio_utils.window_function(_WINDOW, "povey", periodic=False),
        frame_length=_WINDOW,
        hop_length=_HOP,
        fft_length=_FFT,
        power=2.0,
        center=False,
        preemphasis=0.97,
        remove_dc_offset=True,
        mel_filters=_mel_filters(),
        mel_floor=2**-23,
        log_mel="log",
    )
    return ((torch.from_numpy(energies).T - _MEAN) / _SPREAD).float()


@functools.cache
def _mel_filters() -> np.ndarray:
    with warnings.catch_warnings():
        # No frequency falls within the fourth filter, as in Kaldi.
        warnings.filterwarnings("ignore", "At least one mel filter has all zero values")
        return audio_utils.mel_filter_bank(
            _FFT // 2 + 1, _BINS, 20, RATE // 2, RATE, mel_scale="kaldi", triangularize_in_mel_space=True
        )


def distance_buckets(distances: Tensor, buckets: int, max_distance: int) -> Tensor:
    """A key's place minus its query's -> a row of the table: one for each near distance, then log-spaced."""
    side, exact, far = buckets // 2, buckets // 4, distances.abs()
    spaced = (far.clamp(min=exact) / exact).log() / math.log(max_distance / exact) * (side - exact)
    return side * (distances > 0) + torch.where(far < exact, far, (exact + spaced.long()).clamp(max=side - 1))


class Beats(nn.Module):
    """It hears a clip's own samples, without the silence that fills the clip for Whisper.

    Each of its tokens counts as one frame: eight bands of 160 ms make about 50 a second.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes, self.width = sizes, sizes.encoder_embed_dim
        self.patch_embedding = nn.Conv2d(1, sizes.embed_dim, _PATCH, _PATCH, bias=False)
        self.patch_norm = nn.LayerNorm(sizes.embed_dim)
        self.projection = (
            nn.Identity() if sizes.embed_dim == self.width else nn.Linear(sizes.embed_dim, self.width)
        )
        self.positions = _PositionConv(self.width, sizes.conv_pos, sizes.conv_pos_groups)
        self.norm = nn.LayerNorm(self.width)
        self.relative_bias = nn.Embedding(sizes.num_buckets, sizes.encoder_attention_heads)
        self.layers = nn.ModuleList(_Layer(sizes) for _ in range(sizes.encoder_layers))

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self.sizes)

    @staticmethod
    def heard(wave: Tensor, samples: int) -> Tensor:
        """The clip's own samples, filled to a second."""
        return pad_to(wave[:samples], [max(samples, RATE)])

    @staticmethod
    def frames_of(samples: Tensor) -> Tensor:
        """The number of tokens for each clip, given its number of samples."""
        return (1 + (samples.clamp(min=RATE) - _WINDOW) // _HOP) // _PATCH * (_BINS // _PATCH)

    def prepare(self, waves: Sequence[Tensor], frames: int) -> dict[str, Any]:
        return {"banks": [filter_bank(wave) for wave in waves], "padded": frames}

    def forward(self, inputs: dict[str, Any]) -> Tensor:
        # One clip at a time, since the convolution over positions would spread padding into a clip.
        frames = inputs["padded"]
        return torch.stack([pad_to(self._encode(bank)[:frames], [frames]) for bank in inputs["banks"]])

    def _encode(self, bank: Tensor) -> Tensor:
        patches = rearrange(self.patch_embedding(bank[None, None]), "1 c time band -> (time band) c")
        x = self.projection(self.patch_norm(patches))
        x = self.norm(x + self.positions(x))
        places = torch.arange(len(x), device=x.device)
        buckets = distance_buckets(places - places[:, None], self.sizes.num_buckets, self.sizes.max_distance)
        bias = rearrange(self.relative_bias(buckets), "query key h -> h query key")
        for layer in self.layers:
            x = layer(x, bias)
        return x


class _PositionConv(nn.Module):
    """A wide convolution along the tokens. Each tap has a direction `weight_v` and a length `weight_g`."""

    def __init__(self, width: int, taps: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        self.weight_g = nn.Parameter(torch.ones(1, 1, taps))
        self.weight_v = nn.Parameter(torch.ones(width, width // groups, taps))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight_g * self.weight_v / self.weight_v.norm(dim=(0, 1), keepdim=True)
        mixed = F.conv1d(x.T, kernel, self.bias, padding=kernel.shape[2] // 2, groups=self.groups)
        return F.gelu(mixed[:, : len(x)]).T


class _Layer(nn.Module):
    """A post-norm layer with DeepNorm's weight on the residual. Each query gates its own position bias."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.heads = sizes.encoder_embed_dim, sizes.encoder_attention_heads
        self.residual_weight = (2 * sizes.encoder_layers) ** 0.25
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))
        self.gate = nn.Linear(width // self.heads, 8)
        self.gate_scale = nn.Parameter(torch.ones(1, self.heads, 1, 1))
        self.fc1 = nn.Linear(width, sizes.encoder_ffn_embed_dim)
        self.fc2 = nn.Linear(sizes.encoder_ffn_embed_dim, width)
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        """Tokens [n, width], and the position bias [heads, n, n]."""
        q, k, v = (
            rearrange(layer(x), "n (h d) -> 1 h n d", h=self.heads)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        outer, inner = self.gate(q).unflatten(-1, (2, 4)).sum(-1).sigmoid().chunk(2, dim=-1)
        gates = outer * (inner * self.gate_scale - 1) + 2
        mixed = rearrange(F.scaled_dot_product_attention(q, k, v, gates * bias), "1 h n d -> n (h d)")
        x = self.self_attn_layer_norm(self.residual_weight * x + self.out_proj(mixed))
        return self.final_layer_norm(self.residual_weight * x + self.fc2(F.gelu(self.fc1(x))))


def load_beats(path: Path, key: str) -> Beats:
    """The encoder in one of BEATs' own files. `key` is the config key that names the file."""
    about = f"config.{key}={str(path)!r}"
    if not path.is_file():
        raise InputError(
            f"{about} does not exist. Download BEATs through the beats folder of github.com/microsoft/unilm "
            "and give the file's path, or leave the key empty to do without a second encoder."
        )
    source = weight_files.read(path, "")
    cfg = source.saved.get("cfg")
    if not isinstance(cfg, Mapping) or not {size.name for size in fields(Sizes)} <= cfg.keys():
        raise InputError(f"{about} is not a file of BEATs. Give any other encoder's folder or hub name.")
    if other := [f"{name}={cfg.get(name)}" for name, value in _SUPPORTED.items() if cfg.get(name) != value]:
        raise InputError(f"{about} is an unsupported variant of BEATs, with {listed(other)}.")
    try:
        with torch.device("meta"):
            encoder = Beats(Sizes(**{size.name: cfg[size.name] for size in fields(Sizes)}))
        weights = {name: w.to(torch.float32, copy=True) for name, w in renamed(source.tensors, RULES).items()}
        encoder.load_state_dict(weights, assign=True)
    except (RuntimeError, TypeError, ArithmeticError) as error:
        raise InputError(f"{about} does not hold the BEATs that its cfg describes: {error}") from None
    return encoder
