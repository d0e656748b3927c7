"""The table of the keys that every config has, and the checks that come before any work."""

from collections.abc import Mapping
from typing import Any

import torch
from ml_collections import ConfigDict

from pipeline import keys, tasks
from pipeline.core.errors import InputError
from pipeline.keys import BELOW_ONE, POSITIVE, Check, Effect, Keys, at_least, between, one_of
from pipeline.run.config import config_files

TORCH_RULES = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name != "Optimizer"
}
"""A stored config names one of these, and never code to import."""
RULES = list(dict.fromkeys(["sgd", "adam", "amsgrad", "adamw", "muon", *sorted(TORCH_RULES)]))
ENDING_SCHEDULES = ("milestones", "cosine", "linear", "one_cycle", "warmup_stable_decay")
"""Those that depend on the horizon."""


def _pairs(example: str, kind: type) -> Check:
    def is_pair(pair: Any) -> bool:
        return (
            isinstance(pair, tuple | list)
            and len(pair) == 2
            and isinstance(pair[0], str)
            and isinstance(pair[1], kind)
        )

    return Check(f"like {example}", lambda pairs: all(map(is_pair, pairs)))


def _is_group(group: Any) -> bool:
    shaped = isinstance(group, tuple | list) and len(group) in (2, 3) and isinstance(group[0], str)
    return shaped and all(scale >= 0 for scale in group[1:])


SHARED: keys.Table = (
    Keys("precision", one_of(("fp32", "bf16", "fp16"))),
    Keys("compile", one_of(("auto", "on", "off")), Effect.NONE),
    Keys("cuda_graphs", effect=Effect.NONE, before=True),
    Keys("tf32", one_of(("auto", "on", "off")), before="auto"),
    Keys("optim.name", Check(f"one of {', '.join(RULES)}", lambda name: str(name).lower() in RULES, RULES)),
    Keys("optim.options", _pairs("[('alpha', 0.9)]", object), before=()),
    Keys("optim.unfreeze", _pairs("[('backbone', 1000)]", int), before=()),
    Keys("optim.decay_share", between(0, 1), before=0.2),
    Keys("optim.schedule", one_of(("constant", "step", "plateau", *ENDING_SCHEDULES))),
    Keys("monitor.mode", one_of(("min", "max"))),
    Keys("monitor.weights", one_of(("auto", "raw", "ema"))),
    Keys("log.verbosity", one_of(("debug", "info", "warning", "error"))),
    Keys(
        """data.batch_size data.eval_batch_size train.steps train.epochs train.epoch_steps
        train.epoch_examples train.accum_steps train.log_every optim.lr_batch_size optim.horizon
        optim.step_epochs optim.gamma guard.max_bad_steps parallel.timeout_seconds""",
        POSITIVE,
    ),
    Keys(
        """seed data.num_workers data.cache_gb train.eval_every train.eval_every_epochs optim.lr optim.eps
        optim.weight_decay optim.clip_norm optim.warmup_steps optim.plateau_patience
        optim.plateau_threshold guard.max_loss_after monitor.patience checkpoint.every
        checkpoint.every_epochs checkpoint.every_minutes checkpoint.keep log.pictures log.profile_steps
        predict.pictures""",
        at_least(0),
    ),
    Keys("optim.momentum optim.ema_decay model.dropout", BELOW_ONE),
    Keys("optim.warmup_start optim.floor optim.decay_drop guard.max_empty_share", between(0, 1)),
    Keys("data.val_fraction", Check("above 0 and below 1", lambda value: 0 < value < 1)),
    Keys(
        "optim.betas",
        Check("two numbers in [0, 1)", lambda betas: len(betas) == 2 and all(map(BELOW_ONE.holds, betas))),
    ),
    Keys("optim.milestones", Check("positive numbers", lambda steps: all(map(POSITIVE.holds, steps)))),
    Keys(
        "optim.freeze optim.no_decay init_exclude",
        Check("name patterns", lambda names: all(isinstance(name, str) for name in names)),
    ),
    Keys(
        "optim.groups",
        Check("like [('encoder', 0.1), ('*.bias', 2, 0)]", lambda groups: all(map(_is_group, groups))),
    ),
    Keys("init_converter", Check("a function", callable), Effect.NONE),
    Keys("init_keep weight_keys", effect=Effect.NONE),
    Keys("train.steps train.epochs optim.horizon init_*", effect=Effect.START),
    Keys(
        """device deterministic log train.log_every checkpoint predict tune data.num_workers data.cache_dir
        data.cache_gb data.eval_batch_size guard.detect_anomaly guard.max_bad_steps parallel.shard_optimizer
        parallel.timeout_seconds""",
        effect=Effect.NONE,
    ),
    # The data is known by its content. Any task may have `data.detections`, so it is declared here.
    Keys("data.root data.format data.train data.val data.test data.detections", effect=Effect.NONE),
    Keys("data.root data.detections data.cache_dir checkpoint.resume_from", is_path=True),
    Keys("checkpoint.accept_changed_data", before=False),
    Keys("log.pictures_every_minutes", at_least(0), before=0.0),
    Keys("log.flops", before=False),
    Keys("checkpoint.mirror", before=""),
    Keys("parallel.shard_weights", effect=Effect.NONE, before=False),
    Keys("find_lr.start find_lr.stop", POSITIVE),
    Keys("find_lr.steps", at_least(10)),
    Keys("find_lr", effect=Effect.NONE),
)


def table_for(config: ConfigDict | Mapping[str, Any]) -> keys.Table:
    """The shared keys, and those of the config's task."""
    return (*SHARED, *tasks.key_table(config["task"]))


def check_config(config: ConfigDict) -> None:
    if config.task is None:
        raise InputError(
            "config.task is not set. Name a shipped task, or give a function that builds a Task."
        )
    usual = config_files.flatten(config_files.shared_defaults())
    for key, default in usual.items():
        if config[key] is None and default is not None:
            raise InputError(f"config.{key} needs a value, such as {default!r}.")
    keys.check_keys(config, SHARED, optional=[key for key, default in usual.items() if default is None])
    if config.train.epoch_steps and config.train.epoch_examples:
        raise InputError("Set config.train.epoch_steps or config.train.epoch_examples, not both.")
    if (config.monitor.weights == "ema" or config.monitor.both_weights) and not config.optim.ema_decay:
        raise InputError("Scoring the averaged weights needs config.optim.ema_decay above 0.")
    if config.optim.decay_drop and config.optim.schedule != "milestones":
        raise InputError("config.optim.decay_drop needs config.optim.schedule=milestones.")
