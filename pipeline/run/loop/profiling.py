"""Records a few steps with torch.profiler."""

import logging
from pathlib import Path

import torch

log = logging.getLogger(__name__)

_WARMUP_STEPS = 3


class StepProfiler:
    """Records `count` steps once the first few, which compile, are past. A count of 0 does nothing."""

    def __init__(self, path: Path, count: int, steps: range) -> None:
        self._path = path
        self._start = max(steps.start, min(steps.start + _WARMUP_STEPS, steps.stop - count)) if count else -1
        self._stop = self._start + count
        self._profile: torch.profiler.profile | None = None

    def before(self, step: int) -> None:
        if step == self._start:
            self._profile = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profile.start()
        elif step == self._stop:
            self.close()

    def close(self) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
            self._path.parent.mkdir(exist_ok=True)
            profile.export_chrome_trace(str(self._path))
            log.info("Wrote a trace to %s; Perfetto opens it.", self._path)
