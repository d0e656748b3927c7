"""Seeded damage to a data set's files, for the property that any input gives a result or an InputError."""

import json
import os
import random
import re
import traceback

import pytest

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.run.config import building
from pipeline.run.feed import loading

TRIALS = int(os.environ.get("PIPELINE_DAMAGE_TRIALS", 30))
ODD_WORDS = ["", " ", "x", "-1", "0", "1e30", "nan", "9" * 30, "²", "\0", '"', ",", "<", "&", "\n", "{0}{"]
ODD_WORDS += [".", "../up", "/", "x" * 5000]
ODD_VALUES = [None, True, 0, -1, 1.5, 10**6, 2**62, -(2**62), 1e30, 1e-30, float("nan"), float("inf"), 10**30]
ODD_VALUES += [[], [[]], [None], [1], [0] * 4, [[1, 2], [3]], ["a", "b"], {}, {"a": {}}, "\ud800", *ODD_WORDS]


def damaged(content, rng):
    """(the file's new bytes, what was done)"""
    try:
        text = content.decode()
    except UnicodeDecodeError:
        text = ""
    if text.strip() and rng.random() < 0.85:
        lines = text.splitlines()
        for start, stop in ((0, len(lines)), (place := rng.randrange(len(lines)), place + 1)):
            try:
                holder = [json.loads("\n".join(lines[start:stop]))]
            except ValueError:
                continue
            what = _change_a_value(holder, rng)
            return "\n".join([*lines[:start], *map(json.dumps, holder), *lines[stop:]]).encode(), what
        word, odd = rng.choice(list(re.finditer(r"[\w.-]+|\S", text))), rng.choice(ODD_WORDS)
        return (text[: word.start()] + odd + text[word.end() :]).encode(), f"{word[0]!r} became {odd[:20]!r}"
    place = rng.randrange(min(len(content), rng.choice([200, len(content)])) + 1)
    if rng.random() < 0.4:
        return content[:place], f"cut at byte {place}"
    return content[:place] + rng.randbytes(4) + content[place + 4 :], f"noise at byte {place}"


def _change_a_value(holder, rng):
    parent, key, path = holder, 0, []
    while isinstance(parent[key], list | dict) and parent[key] and rng.random() < 0.9:
        parent = parent[key]
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        path.append(key)
    if rng.random() < 0.15:
        del parent[key]
        return f"{path} was deleted"
    parent[key] = rng.choice(ODD_VALUES)
    return f"{path} became {ascii(parent[key])[:20]}"


def use(config):
    """All that a run does with its data before the first step."""
    task = building.build_task(config, Request("check"))
    json.dumps([task.notes, task.assets], ensure_ascii=False).encode()
    for split in task.splits.values():
        loading.collate(task, [loading.read_example(split, index) for index in range(len(split))])


def assert_damage_is_handled(config, root):
    """Damages one file under `root` at a time. Each kind of file is as likely as any other."""
    kinds = {}
    for path in sorted(path for path in root.rglob("*") if path.is_file()):
        kinds.setdefault((re.sub(r"\d+", "", path.name), path.suffix), []).append(path)
    use(config)
    crashes, refusals = {}, 0
    for seed in range(TRIALS):
        rng = random.Random(seed)
        path = rng.choice(rng.choice(list(kinds.values())))
        clean = path.read_bytes()
        content, what = damaged(clean, rng)
        path.write_bytes(content)
        try:
            use(config)
        except InputError:
            refusals += 1
        except Exception as error:
            frames = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "/pipeline/" in frame.filename
            ]
            place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
            crashes.setdefault(place, f"seed {seed}, {path.name}: {what}: {ascii(error)[:150]}")
        finally:
            path.write_bytes(clean)
    if crashes:
        pytest.fail("\n".join(f"{place}\n  {how}" for place, how in crashes.items()), pytrace=False)
    assert refusals, "No damage was noticed: are these the files that the task reads?"
