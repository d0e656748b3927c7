"""The command line. It imports torch only once there is work, so that --help answers at once."""

import contextlib
import gc
import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from absl import app, flags, logging

from pipeline import configs
from pipeline.core import collector
from pipeline.core.errors import InputError, RunError, did_you_mean
from pipeline.run.config.paths import local_path
from pipeline.run.processes import signals

if TYPE_CHECKING:
    from ml_collections import ConfigDict

USAGE = """\
purestep: pure, compiled training steps for PyTorch.

  purestep --config=CONFIG [--workdir=DIR] [--config.KEY=VALUE ...]     train, or resume
  purestep --workdir=DIR [--config.KEY=VALUE ...]                       resume with the run's own config
  purestep --mode=check   --config=CONFIG [--output=DIR]                read all data and draw samples
  purestep --mode=find_lr --config=CONFIG [--output=FILE.png]           sweep the learning rate
  purestep --mode=tune    --config=CONFIG [--workdir=DIR]               search hyper-parameters, or resume
  purestep --mode=eval    --workdir=DIR [--data=PATH] [--split=val|test|all] [--output=DIR]
  purestep --mode=eval    --config=CONFIG --config.init_from=WEIGHTS    score weights from elsewhere
  purestep --mode=predict --workdir=DIR --data=PATH [--output=DIR]
  purestep --mode=export  --workdir=DIR --output=FILE.safetensors       weights for load_state_dict
  purestep --mode=export  --workdir=DIR --output=FOLDER                 a peft adapter or transformers model
  purestep --mode=export  --workdir=DIR --output=FILE.jax|FILE.pt2      the model, to run without purestep
  purestep --mode=replay  --workdir=DIR                                 explain a run that diverged
  purestep --mode=new     --output=my_task.py                           start a task and config of your own

  --config=CONFIG      a file or a shipped name, and a preset: configs/sgg.py, sgg:small
  --config.KEY=VALUE   overrides one key, also of a stored run: --config.optim.lr=3e-4
  --workdir=DIR        by default runs/<config>-<hash>, so that the same command resumes
  --checkpoint=WHICH   best (the default), last or a step
  --print_config       prints the resolved config and exits

In a checkout, `python main.py` is the same command. Under torchrun or srun, it uses all processes.
Exit status: 2 for bad input, 1 for a run that failed, 75 after saving on a signal."""

# Mode -> (flags that it needs, flags that it also takes).
MODES = {
    "train": ((), ("config", "workdir")),
    "check": (("config",), ("workdir", "output")),
    "find_lr": (("config",), ("output",)),
    "tune": (("config",), ("workdir",)),
    "eval": (("workdir",), ("config", "data", "split", "checkpoint", "output")),
    "predict": (("workdir", "data"), ("config", "checkpoint", "output")),
    "export": (("workdir", "output"), ("config", "checkpoint")),
    "replay": (("workdir",), ("config",)),
    "new": (("output",), ()),
}


@dataclass(frozen=True)
class Command:
    mode: str
    config: str | None
    overrides: Sequence[tuple[str, str | None]]
    workdir: Path | None
    data: Path | None
    output: Path | None
    split: str
    checkpoint: str
    print_config: bool


def define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_enum("mode", "train", list(MODES), "What to do.", values)
    flags.DEFINE_string("config", None, "A config file or a shipped name, and a preset.", values)
    flags.DEFINE_string("workdir", None, "The run directory.", values)
    flags.DEFINE_string("data", None, "The data to score or predict.", values)
    flags.DEFINE_string("output", None, "Where the results go.", values)
    flags.DEFINE_enum("split", "val", ["val", "test", "all"], "The split to score.", values)
    flags.DEFINE_string("checkpoint", "best", "best, last or a step.", values)
    flags.DEFINE_bool("print_config", False, "Prints the resolved config and exits.", values)
    return values


def parse(arguments: Sequence[str]) -> Command:
    overrides, rest = take_overrides(arguments)
    values = define_flags()
    try:
        stray = values(["purestep", *rest])[1:]
    except flags.UnrecognizedFlagError as error:
        name = error.flagname
        hint = (
            did_you_mean(f"--{name}", [f"--{known}" for known in values])
            or " A config key is set as --config.KEY=."
        )
        raise InputError(f"There is no flag --{name}.{hint} See --help.") from error
    except flags.Error as error:
        raise InputError(f"{error}. See --help.") from error
    if stray:
        raise InputError(f"Unexpected argument {stray[0]!r}. Flags are written --name=value; see --help.")
    needed, optional = MODES[values.mode]
    if values.mode == "train" and not values.workdir:
        needed = ("config",)
    if values.mode in ("eval", "predict") and values.config and not values.workdir:  # They use init_from.
        needed = tuple(name for name in needed if name != "workdir")
        optional = tuple(name for name in optional if name != "checkpoint")
    for name in values:
        if name in needed and not values[name].value:
            raise InputError(f"--mode={values.mode} needs --{name}. See --help.")
        if values[name].present and name not in (*needed, *optional, "mode", "print_config"):
            hint = " Training data is set by --config.data.root." if name == "data" else ""
            raise InputError(f"--mode={values.mode} does not take --{name}.{hint} See --help.")
    workdir, data, output = (
        local_path(text, f"--{name}") if (text := values[name].value) else None
        for name in ("workdir", "data", "output")
    )
    if data and not data.exists():
        raise InputError(f"--data={data} does not exist.")
    return Command(
        values.mode,
        values.config,
        overrides,
        workdir,
        data,
        output,
        values.split,
        values.checkpoint,
        values.print_config,
    )


def take_overrides(arguments: Sequence[str]) -> tuple[list[tuple[str, str | None]], list[str]]:
    """Splits off --config.KEY flags. Unlike ml_collections' own, they also apply to a stored config."""
    overrides: list[tuple[str, str | None]] = []
    rest, remaining = [], list(arguments)
    while remaining:
        argument = remaining.pop(0)
        name, equals, text = argument.partition("=")
        if name.startswith("--noconfig.") and not equals:
            overrides.append((name.removeprefix("--noconfig."), "false"))
        elif not name.startswith("--config."):
            rest.append(argument)
        elif equals or (remaining and not remaining[0].startswith("--")):
            overrides.append((name.removeprefix("--config."), text if equals else remaining.pop(0)))
        else:
            overrides.append((name.removeprefix("--config."), None))
    return overrides, rest


def resolve_config(command: Command) -> "ConfigDict":
    from pipeline.run.config import config_files
    from pipeline.run.store import records, source_settings
    from pipeline.run.store.rundir import RunDir

    config = config_files.load_config(command.config) if command.config else None
    if command.workdir and config is None and command.mode == "train":
        if not (RunDir(command.workdir).config.exists() or RunDir(command.workdir).steps()):
            raise InputError(f"{command.workdir} holds no run to resume, so --mode=train needs --config.")
        config = records.stored_config(command.workdir)
    elif command.workdir and "workdir" in MODES[command.mode][0]:
        config = records.stored_config(command.workdir, config)
        if starting := [
            key for key, _ in command.overrides if key.startswith("init_") and key != "init_keep"
        ]:
            raise InputError(
                f"--config.{starting[0]} has no effect on the weights in --workdir. To score other "
                "weights, use --mode=eval with --config in place of --workdir."
            )
    config_files.apply_overrides(config, command.overrides)
    if command.mode in ("eval", "predict") and not (command.workdir or (config and config.init_from)):
        raise InputError(
            f"--mode={command.mode} needs --workdir, or weights in --config.init_from. See --help."
        )
    return source_settings.adopt(config, command.workdir, flags=[key for key, _ in command.overrides])


def _training_flags(command: Command) -> list[str]:
    """The flags that give the command's config to an ordinary run."""
    overrides = [(key, text) for key, text in command.overrides if not key.startswith("tune.")]
    written = [f"--config.{key}" if text is None else f"--config.{key}={text}" for key, text in overrides]
    return [f"--config={command.config}", *written]


def write_template(path: Path) -> None:
    if path.suffix != ".py":
        raise InputError(f"--output={path} must name a Python file, such as my_task.py.")
    if path.exists():
        raise InputError(f"--output={path} exists. Name a new file.")
    template = (configs.DIRECTORY / "templates" / "own_task.py").read_text(encoding="utf-8")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(template.replace("own_task.py", path.name), encoding="utf-8")
    print(f"Wrote {path}. It trains as it is:\n  purestep --config={shlex.quote(str(path))}")


def execute(command: Command) -> None:
    if command.mode == "new" and command.output:
        return write_template(command.output)
    starting = "torch" not in sys.modules
    with collector.relaxed():
        from pipeline.run.config import config_files, identity
        from pipeline.run.modes import check, evaluate, export, find_lr, predict, replay, train
        from pipeline.run.processes import launch

    if starting:
        gc.freeze()  # The libraries' objects stay, so no later collection need search them.
    config, workdir = resolve_config(command), command.workdir
    name = config_files.config_name(command.config) if command.config else "run"
    if command.print_config:
        print(json.dumps(identity.to_json(config), indent=2))
    elif command.mode == "train":
        train.train(config, workdir, name=name)
    elif command.mode == "tune":
        from pipeline.run.tuning import search

        search.tune(config, workdir, name=name, flags=_training_flags(command))
    elif command.mode == "check":
        check.check(config, command.output or workdir or Path("runs") / f"{name}-check")
    elif command.mode == "find_lr":
        find_lr.find_lr(config, command.output or "find_lr.png")
    elif command.mode == "eval":
        evaluate.evaluate(
            config,
            workdir,
            data=command.data,
            split=command.split,
            checkpoint=command.checkpoint,
            output=command.output,
        )
    elif command.mode == "export":
        export.export(config, workdir, command.output, checkpoint=command.checkpoint)
    elif command.mode == "predict":
        predict.predict(config, workdir, command.data, checkpoint=command.checkpoint, output=command.output)
    else:
        assert workdir
        replay.replay(config, workdir)
    launch.leave()


def run(arguments: Sequence[str]) -> int:
    """Runs one command line, and returns its exit status."""
    if not arguments or {"--help", "-h", "--helpfull", "--helpshort"} & set(arguments):
        print(USAGE)
        return 0 if arguments else 2
    try:
        command = parse(arguments)
        # Before the slow imports, so that an early signal also ends in status 75.
        with signals.deferred() if command.mode in ("train", "tune") else contextlib.nullcontext():
            execute(command)
    except signals.Interrupted:
        from pipeline.run.processes import launch

        launch.leave()
        return signals.EXIT_TRY_AGAIN
    except KeyboardInterrupt:
        return 130
    except (InputError, RuntimeError, OSError, MemoryError) as error:
        message = str(error) if isinstance(error, InputError | RunError | OSError) else _explain(error)
        if message is None:
            raise
        rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID")
        print(f"Error{f' on rank {rank}' if rank else ''}: {message}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


def _explain(error: Exception) -> str | None:
    """A message for a failure of the machine. Python callers get the error itself, which they may catch."""
    from pipeline.run.feed import workers
    from pipeline.run.loop import allocator

    if (death := workers.explain_death(error)) or not allocator.is_out_of_memory(error):
        return death
    cause = str(error).strip().partition("\n")[0][:300]
    return (
        f"Out of memory. {cause}\nA larger train.accum_steps or a smaller data.batch_size or "
        "data.eval_batch_size needs less, and so does precision=bf16. The checkpoints are whole."
    )


def main() -> None:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Orbax starts JAX, which has no use for the GPU here.

    def start(_: list[str]) -> int:
        logging.set_verbosity(
            logging.FATAL
        )  # Orbax narrates every save, and logs errors that it also raises.
        return run(sys.argv[1:])

    app.run(start, argv=sys.argv[:1])
