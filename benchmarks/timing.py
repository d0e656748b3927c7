"""Interleaved timing within one process, and tables for the manual."""

import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch


def compare(routes: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1) -> None:
    """Prints each route's time for one of its `calls`, and its speed relative to the first route.

    A route must wait for its device. Processor time is shown too, since other programs disturb it less.
    """
    clocks = time.perf_counter, time.process_time
    seconds: dict[str, list[list[float]]] = {name: [] for name in routes}
    for _ in range(rounds):
        for name, route in routes.items():
            starts = [clock() for clock in clocks]
            route()
            seconds[name].append([clock() - start for clock, start in zip(clocks, starts, strict=True)])
    print(f"{'':34}{'ms':>9}{'speed':>8}{'range':>14}{'by processor time':>19}")
    first = next(iter(seconds.values()))
    for name, times in seconds.items():
        wall, processor = ([a[i] / b[i] for a, b in zip(first, times, strict=True)] for i in range(2))
        print(
            f"{name:34}{1000 * statistics.median(own for own, _ in times) / calls:9.1f}"
            f"{statistics.median(wall):7.2f}x{f'{min(wall):.2f}-{max(wall):.2f}':>14}"
            f"{statistics.median(processor):18.2f}x"
        )


def describe(device: torch.device) -> str:
    load, name = os.getloadavg()[0], torch.cuda.get_device_name(device) if device.type == "cuda" else device
    return f"torch {torch.__version__}, {name}, {torch.get_num_threads()} threads, load {load:.1f}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Markdown. The first row is the head."""
    return "\n".join([table_row(rows[0]), "|-" * len(rows[0]) + "|", *map(table_row, rows[1:])])


def table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
