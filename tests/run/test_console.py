"""The lines that a run prints as it trains."""

import logging

import pytest

from pipeline.run.logs import console


@pytest.mark.parametrize(("speed", "shown"), [(0.314, "0.31"), (9.97, "10"), (12345.6, "12,346")])
def test_a_slow_run_does_not_show_a_speed_of_zero(speed, shown, caplog):
    row = dict.fromkeys(("loss", "lr", "eta_seconds", "peak_memory_mb", "skipped_steps"), 0.0)
    with caplog.at_level(logging.INFO, "pipeline"):
        console.ProgressBar(0, 1, enabled=False).report(1, row | {"examples_per_second": speed})
    assert f"  {shown} ex/s" in caplog.text
