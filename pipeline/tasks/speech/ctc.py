"""A small recogniser of a closed set of words: convolutions over Whisper's frames, trained with CTC."""

import logging
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from pipeline.data.order import Order

log = logging.getLogger(__name__)

BLANK = 0
_STRIDE = 4  # Frames for each output: 12.5 a second leave room for any pace of words.
_WIDTH, _LAYERS, _KERNEL, _DROPOUT = 192, 3, 5, 0.15
_BATCH_SIZE, _RATE, _DECAY = 16, 2e-3, 0.05
_MOST_STRETCH = 0.2
_REPORTS = 4


class CtcHead(nn.Module):
    def __init__(self, frame_width: int, words: int) -> None:
        super().__init__()
        self.frame_width = frame_width
        width = _WIDTH if words else 1  # An unused head keeps its names, so that `init_from` finds them.
        self.subsample = nn.Linear(_STRIDE * frame_width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(_LAYERS + 1))
        self.convs = nn.ModuleList(nn.Conv1d(width, width, _KERNEL, padding="same") for _ in range(_LAYERS))
        self.output = nn.Linear(width, 1 + words)
        self.dropout = nn.Dropout(_DROPOUT)

    def forward(self, clips: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Clips of [frames, width] -> log-probabilities [clips, outputs, 1 + words], and their lengths."""
        lengths = torch.tensor([len(clip) // _STRIDE for clip in clips])
        frames = pad_sequence([clip[: len(clip) // _STRIDE * _STRIDE] for clip in clips], batch_first=True)
        frames = F.layer_norm(frames.to(self.output.weight.dtype), frames.shape[-1:])
        x = self.subsample(frames.reshape(len(clips), -1, self.subsample.in_features))
        own = (torch.arange(x.shape[1]) < lengths[:, None])[..., None]
        for norm, conv in zip(self.norms, self.convs, strict=False):
            x = x + conv((self.dropout(F.gelu(norm(x))) * own).mT).mT
        return self.output(self.dropout(self.norms[-1](x))).log_softmax(-1), lengths

    def recognise(self, frames: Tensor) -> list[int]:
        """The words of the best path, counted from 0."""
        path = self([frames])[0][0].argmax(-1).unique_consecutive()
        return (path[path != BLANK] - 1).tolist()

    def fit(self, clips: Sequence[Tensor], targets: Sequence[Sequence[int]], steps: int, seed: int) -> None:
        """`targets` has each clip's words. It draws from torch's generator, and ends in eval mode."""
        order = Order(len(clips), min(_BATCH_SIZE, len(clips)), seed, [len(clip) for clip in clips])
        optimizer = torch.optim.AdamW(self.parameters(), _RATE, (0.9, 0.98), weight_decay=_DECAY, fused=True)
        # The rate rises for a tenth of the steps, and then falls to zero.
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
        )
        self.train()
        for step in range(steps):
            rows = order.batch(step)
            scores, lengths = self([_stretched(clips[row]) for row in rows])
            words = torch.tensor([word + 1 for row in rows for word in targets[row]], dtype=torch.int64)
            counts = torch.tensor([len(targets[row]) for row in rows])
            loss = F.ctc_loss(scores.transpose(0, 1), words, lengths, counts, BLANK, zero_infinity=True)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            if (step + 1) % -(-steps // _REPORTS) == 0:
                log.info("The CTC head's loss at step %d of %d is %.3f.", step + 1, steps, loss.item())
        self.eval()


def _stretched(frames: Tensor) -> Tensor:
    """The frames at a random pace, from a random one of the first few."""
    pace = 1 + _MOST_STRETCH * (2 * torch.rand(()).item() - 1)
    return frames[torch.arange(torch.rand(()).item() * _STRIDE, len(frames) - 1, pace).round().long()]
