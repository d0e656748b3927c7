"""This process's command line, for the commands that a message tells the user to run."""

import shlex
import sys
from pathlib import Path


def program() -> str:
    """How this process was started, up to its flags."""
    script = Path(sys.argv[0])
    if script.name == "__main__.py":
        return f"python -m {script.parent.name}"
    return shlex.join(["python", sys.argv[0]] if script.suffix == ".py" else [script.name])


def whole() -> str:
    return f"{program()} {shlex.join(sys.argv[1:])}".strip()


def config_flag() -> str:
    for index, argument in enumerate(sys.argv):
        if argument.startswith("--config="):
            return shlex.quote(argument)
        if argument == "--config":
            return shlex.join(sys.argv[index : index + 2])
    return "--config=YOUR_CONFIG.py"
