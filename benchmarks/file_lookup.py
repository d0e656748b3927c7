"""How the work of finding files grows with their number. It counts calls, so a busy machine does no harm.

    python -m benchmarks.file_lookup

Linear work keeps the calls for each file level from one column to the next.
"""

import cProfile
import pstats
import tempfile
from collections.abc import Callable
from pathlib import Path

from absl import app, flags

from pipeline.data.files import PathFinder
from pipeline.data.lookup import FileIndex

SIZES = flags.DEFINE_list("sizes", "1000,10000,100000", "The numbers of files.")
FRAMES = 100


def equal_frame_names(root: Path, count: int) -> Callable[[], bool]:
    """Every folder has frame_0.jpg to frame_99.jpg."""
    names = [f"clip_{number // FRAMES}/frame_{number % FRAMES}.jpg" for number in range(count)]
    paths = [root / "images" / name for name in names]

    def find_all() -> bool:
        index = FileIndex(paths, root)
        return [index.find(name, root / "train.json") for name in names] == paths

    return find_all


def suffix_in_another_case(root: Path, count: int) -> Callable[[], bool]:
    """One folder holds .WAV files, which the list calls .wav."""
    paths = [root / f"{number}.WAV" for number in range(count)]
    for path in paths:
        path.touch()

    def find_all() -> bool:
        finder = PathFinder()
        return [finder.find(root, f"{number}.wav") for number in range(count)] == paths

    return find_all


def calls_for_each_file(case: Callable[[Path, int], Callable[[], bool]], count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        profile = cProfile.Profile()
        if not profile.runcall(case(Path(folder), count)):
            raise SystemExit(f"{case.__name__} found a wrong file among {count:,}.")
    return pstats.Stats(profile).total_calls / count  # type: ignore[attr-defined]


def main(_: list[str]) -> None:
    sizes = list(map(int, SIZES.value))
    print("| Calls for each file |", " | ".join(f"{size:,} files" for size in sizes), "|")
    print("|-" * (1 + len(sizes)) + "|")
    for case in (equal_frame_names, suffix_in_another_case):
        print(
            f"| {case.__name__} |",
            " | ".join(f"{calls_for_each_file(case, size):,.0f}" for size in sizes),
            "|",
        )


if __name__ == "__main__":
    app.run(main)
