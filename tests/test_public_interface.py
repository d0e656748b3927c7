"""Programs written against a release keep working: what it offered may be added to, but not changed.

After adding something public, record it: python -m tests.test_public_interface
"""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest

import pipeline
from pipeline import cli
from pipeline.run.config import config_files

RECORD = Path(__file__).with_name("fixtures") / "public_interface.json"


def arguments(function):
    """Each one's kind, position (unless it is keyword-only) and default."""
    described = {}
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        default = "" if argument.default is argument.empty else f"={argument.default!r}"
        described[argument.name] = (
            "keyword" if argument.kind is argument.KEYWORD_ONLY else f"{place}"
        ) + default
    return described


def describe(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield name, arguments(value) if dataclasses.is_dataclass(value) else {}
        for member, attribute in vars(value).items():
            if not member.startswith("_") and isinstance(attribute, property | classmethod | type(describe)):
                yield from describe(f"{name}.{member}", getattr(value, member))
    else:
        yield name, arguments(value) if inspect.isroutine(value) else {}


def interface():
    flags = cli.define_flags()
    base = config_files.flatten(config_files.load_config(f"{config_files.configs.DIRECTORY}/base.py"))
    configs = {"base": base}
    for name in config_files.shipped_names():
        configs[name] = config_files.flatten(config_files.load_config(name)).keys() - base.keys()
    return {
        **dict(describe("pipeline", pipeline)),
        **{f"--{name}": {"default": f"={flags[name].default!r}"} for name in flags},
        **{f"--mode={mode}": {flag: "" if flag in needed else "=" for flag in (*needed, *optional)}
           for mode, (needed, optional) in cli.MODES.items()},
        **{f"configs/{name}.py": dict.fromkeys(sorted(keys), "=") for name, keys in configs.items()},
    }  # fmt: skip


def breaks(recorded, present):
    """What a program written against `recorded` could trip over."""
    found = [f"{name} is gone" for name in recorded if name not in present]
    for name in recorded.keys() & present.keys():
        old, new = recorded[name], present[name]
        # An argument may gain a default, and a new one must have one.
        changed = [key for key in old if old[key] not in (new.get(key), new.get(key, "?").partition("=")[0])]
        required = [key for key in new if key not in old and "=" not in new[key]]
        found += [f"{name}: {key} was {old.get(key)!r} and is {new.get(key)!r}" for key in changed + required]
    return found


def test_nothing_recorded_has_changed_and_nothing_public_is_unrecorded():
    recorded, present = json.loads(RECORD.read_text()), interface()
    assert breaks(recorded, present) == []
    assert present == recorded, __doc__


def test_every_public_function_explains_its_arguments():
    members = {
        name: getattr(home, name)
        for home in (pipeline, pipeline.optim, pipeline.schedules)
        for name in home.__all__
    }
    unexplained = [
        f"{name}({argument})"
        for name, function in members.items()
        if inspect.isfunction(function)
        for argument in arguments(function)
        if not re.search(rf"\b{argument}\b", function.__doc__ or "")
    ]
    assert unexplained == []


@pytest.mark.parametrize(
    ("later", "compatible"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a=0, b=1, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, b=2, *, c=2: None, False),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda x, b=1, *, c=2: None, False),
    ],
)
def test_only_additions_are_compatible(later, compatible):
    recorded = {"f": arguments(lambda a, b=1, *, c=2: None)}
    assert (not breaks(recorded, {"f": arguments(later)})) == compatible


if __name__ == "__main__":
    if problems := breaks(json.loads(RECORD.read_text()) if RECORD.exists() else {}, interface()):
        raise SystemExit("\n".join(problems))
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(interface().items())]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
