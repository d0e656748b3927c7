"""The planner: a CNN on pairs of frames, two GRUs that both run forward in time, and a head with M modes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pipeline.core.errors import InputError
from pipeline.core.modes import is_tracing
from pipeline.nn.pretrained import load_timm
from pipeline.tasks.planning.frame_norm import folded_steps, use_frame_statistics
from pipeline.tasks.planning.static_padding import use_static_padding

MAX_EXPONENT = 8.0  # 3 km, well inside float16's range.

_MEAN, _STD = (0.3890, 0.3937, 0.3851), (0.2172, 0.2141, 0.2209)
_CELLS = 2
_FRAME_MOMENTUM = 0.01  # The reference backbone's. Running statistics move at every frame, not once a step.
_NEAREST_START_METRES = 0.01


def normalize(frames: Tensor) -> Tensor:
    """uint8 [..., 3] -> float32."""
    mean, std = (torch.tensor(values, device=frames.device) for values in (_MEAN, _STD))
    return (frames / 255 - mean) / std


def frame_pairs(frames: Tensor) -> Tensor:
    """uint8 [rows, steps + 1, height, width, 3] -> [rows * steps, 6, height, width], channels last."""
    pixels = normalize(frames)
    return torch.cat([pixels[:, :-1], pixels[:, 1:]], dim=-1).flatten(0, 1).permute(0, 3, 1, 2)


def decode(raw: Tensor, modes: int) -> tuple[Tensor, Tensor]:
    """The head's [..., modes * (3 * points + 1)] -> logits [..., modes], points [..., modes, points, 3]."""
    a, b, z = raw[..., modes:].unflatten(-1, (modes, -1, 3)).unbind(-1)
    return raw[..., :modes], torch.stack([_limited(a).exp(), _limited(b).sinh(), z], dim=-1)


def _limited(exponent: Tensor) -> Tensor:
    """Clamped, but with its gradient, so that an output past the limit can still come back."""
    fixed = exponent.detach()
    return fixed.clamp(-MAX_EXPONENT, MAX_EXPONENT) + (exponent - fixed)


def bezier_basis(seconds: np.ndarray, degree: int) -> np.ndarray:
    """[points, degree]: each control point's weight at these times. The first, the origin, is left out."""
    share, index = seconds[:, None] / seconds[-1], np.arange(1, degree + 1)
    return np.array([math.comb(degree, i) for i in index]) * share**index * (1 - share) ** (degree - index)


class Planner(nn.Module):
    def __init__(
        self, config: Any, points: int, *, load_weights: bool, seconds: np.ndarray | None = None
    ) -> None:
        """`config` is `config.model`. Without `load_weights`, the backbone is left random.

        `seconds` says how far ahead each of the points is. By default they are evenly spaced from now on.
        """
        super().__init__()
        seconds = np.arange(points) if seconds is None else seconds
        self._basis = bezier_basis(seconds, config.control_points) if config.control_points else None
        self.modes, self.state_shape = config.modes, (_CELLS, config.hidden_dim)
        self.backbone, self._whole = _backbone(config, load_weights), not config.backbone_stages
        if config.static_padding:
            use_static_padding(self.backbone)
        channels, height, width = self._map_shape(config)
        self.neck = nn.Sequential(
            nn.BatchNorm2d(channels),
            nn.Conv2d(channels, config.neck_channels, 1),
            nn.BatchNorm2d(config.neck_channels),
            nn.Flatten(),
            nn.ELU(),
        )
        features = config.neck_channels * height * width
        self.gru = nn.ModuleList(nn.GRU(features, config.hidden_dim, batch_first=True) for _ in range(_CELLS))
        self.head = nn.Linear(_CELLS * config.hidden_dim, config.head_dim)
        self.output = nn.Linear(config.head_dim, config.modes * (3 * (config.control_points or points) + 1))
        self._by_frame = config.batchnorm == "frame"
        if self._by_frame:
            for layer in self.backbone.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.momentum = _FRAME_MOMENTUM
            use_frame_statistics(self)

    def forward(self, frames: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits [rows, steps, modes], trajectories [rows, steps, modes, points, 3] and the new state.

        Args:
            frames: uint8 [rows, steps + 1, height, width, 3]. Step i sees frames i and i + 1.
            hidden: [rows, 2, hidden_dim], zeros at a clip's start.
        """
        steps = frames.shape[1] - 1
        if self._by_frame and self.training and frames.is_cpu and not is_tracing():
            # The same statistics. Uncompiled, a CPU is twice as fast with torch's own BatchNorm kernel.
            features = torch.cat([self._features(frames[:, i : i + 2]) for i in range(steps)], dim=1)
        else:
            features = self._features(frames)
        # Half precision would round the state at every frame, and a distance of 200 m to 3 m.
        with torch.autocast(frames.device.type, enabled=False):
            features, starts = features.to(hidden.dtype), hidden.transpose(0, 1).contiguous()
            states = [cell(features, start[None])[0] for cell, start in zip(self.gru, starts, strict=True)]
            raw = self.output(F.relu(self.head(F.elu(torch.cat(states, dim=-1)))))
            logits, paths = decode(raw, self.modes)
            if self._basis is not None:
                # A matrix product could run in TensorFloat-32, which would round 200 m to 0.1 m.
                paths = (paths.new_tensor(self._basis.tolist())[..., None] * paths[..., None, :, :]).sum(-2)
            return logits, paths, torch.stack([state[:, -1] for state in states], dim=1)

    def _features(self, frames: Tensor) -> Tensor:
        rows, steps = len(frames), frames.shape[1] - 1
        with folded_steps(steps):
            return self.neck(self.feature_maps(frame_pairs(frames))).unflatten(0, (rows, steps))

    def feature_maps(self, pairs: Tensor) -> Tensor:
        return self.backbone.forward_features(pairs) if self._whole else self.backbone(pairs)[-1]

    @torch.no_grad()
    def start_from(self, trajectories: Tensor) -> None:
        """Makes the untrained modes lie near these [modes, points, 3]."""
        if self._basis is not None:
            trajectories = trajectories.new_tensor(np.linalg.pinv(self._basis)) @ trajectories
        x, y, z = trajectories.unbind(-1)
        raw = torch.stack([x.clamp(min=_NEAREST_START_METRES).log(), y.asinh(), z], dim=-1)
        self.output.bias.copy_(F.pad(raw.flatten(), (self.modes, 0)))

    def _map_shape(self, config: Any) -> torch.Size:
        fault = f"config.model.backbone={config.backbone!r} should be a convolutional network"
        self.backbone.eval()
        try:
            with torch.no_grad():
                maps = self.feature_maps(torch.zeros(1, 6, config.image_height, config.image_width))
        except (AssertionError, RuntimeError) as error:
            raise InputError(f"{fault} that takes this image size: {error}") from None
        if maps.ndim != 4:
            raise InputError(f"{fault}, but its features have the shape {tuple(maps.shape[1:])}.")
        self.backbone.train()
        return maps.shape[1:]


def _backbone(config: Any, load_weights: bool) -> Any:
    stages = config.backbone_stages
    return load_timm(
        config.backbone,
        "model.backbone",
        pretrained=load_weights and config.backbone_weights == "pretrained",
        in_chans=6,
        **({"features_only": True, "out_indices": (stages - 1,)} if stages else {"num_classes": 0}),
        **({"drop_path_rate": config.dropout} if config.dropout else {}),
    )
