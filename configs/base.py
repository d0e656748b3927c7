"""The keys that every config has. docs/configuration.md describes each.

A task's config starts from `get_config()`, changes what it needs and adds keys of its own.
"""

from collections.abc import Callable

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from pipeline.core.errors import InputError, did_you_mean


def choose_preset(file: str, name: str, **presets: Callable[[], ConfigDict]) -> ConfigDict:
    if name not in presets:
        *others, last = presets
        choices = f"{', '.join(others)} or {last}"
        raise InputError(f"{file} has no preset {name!r}. Use {choices}.{did_you_mean(name, presets)}")
    return presets[name]()


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.task = placeholder(object)  # A shipped task's name, or a function of the config.
    config.seed = 0
    config.device = "auto"
    config.precision = "fp32"
    config.compile = "auto"
    config.cuda_graphs = True
    config.deterministic = False
    config.tf32 = "auto"
    config.init_from = ""
    config.init_exclude = ()
    config.init_renames = ()  # Of "this model's name:its name in the source".
    config.init_part = ""  # Where in the source the weights are, such as "ema".
    config.init_converter = placeholder(object)  # A function that restates another project's weights.
    config.init_keep = ()  # Keys that keep their values, whatever the source needs.
    config.weight_keys = ()  # Keys whose values go with the weights to whatever starts from them.

    config.data = data = ConfigDict()
    data.root = ""
    data.format = "auto"
    data.train = ""
    data.val = ""  # One file, several with commas, or "none".
    data.test = ""
    data.val_fraction = 0.1  # Carved from train when there is no validation split.
    data.batch_size = 32  # Examples in one update, over all processes and micro-batches.
    data.eval_batch_size = placeholder(int)
    data.num_workers = 0
    data.cache_dir = ""  # Empty: purestep/ in the user's cache folder.
    data.cache_gb = 20.0

    config.model = ConfigDict()
    config.model.dropout = 0.0

    config.train = train = ConfigDict()
    train.steps = placeholder(int)  # Wins over epochs.
    train.epochs = 1.0
    train.epoch_steps = placeholder(int)
    train.epoch_examples = placeholder(int)
    train.accum_steps = 1
    train.log_every = 50
    train.eval_every = 0  # Steps.
    train.eval_every_epochs = 1.0

    config.optim = optim = ConfigDict()
    optim.name = "adamw"
    optim.lr = 1e-3
    optim.lr_batch_size = placeholder(int)  # If set, the rate is lr * batch_size / lr_batch_size.
    optim.momentum = 0.9
    optim.betas = (0.9, 0.999)
    optim.eps = 1e-8
    optim.options = ()  # Of (name, value): other arguments of the optimizer's class.
    optim.weight_decay = 0.0
    optim.no_decay = ()
    optim.decay_vectors = True
    optim.groups = ()  # Of (pattern, lr scale, decay scale).
    optim.clip_norm = 0.0
    optim.ema_decay = 0.0
    optim.freeze = ()
    optim.unfreeze = ()  # Of (pattern, step): parts that are frozen until that step.
    optim.schedule = "constant"
    optim.horizon = placeholder(int)  # Steps. By default, the run's length at its first start.
    optim.warmup_steps = 0
    optim.warmup_start = 0.0  # This and the floor are shares of the rate.
    optim.floor = 0.0
    optim.decay_share = 0.2  # Of the horizon: the end of warmup_stable_decay, in which the rate falls.
    optim.gamma = 0.1
    optim.step_epochs = 1.0
    optim.milestones = (0.67, 0.89)  # Below 1, shares of the horizon; otherwise steps.
    optim.decay_drop = 0.0  # Weight decay falls by gamma at this share of each milestone.
    optim.plateau_patience = 2
    optim.plateau_threshold = 1e-4

    config.guard = guard = ConfigDict()
    guard.nonfinite = True
    guard.max_loss = placeholder(float)
    guard.max_loss_after = 0
    guard.max_empty_share = placeholder(float)
    guard.max_bad_steps = 20
    guard.detect_anomaly = False

    config.monitor = monitor = ConfigDict()
    monitor.metric = "loss"  # Or "none".
    monitor.mode = "min"
    monitor.patience = 0  # Evaluations without improvement; 0 never stops early.
    monitor.split = ""  # By default, the first validation split.
    monitor.weights = "auto"  # "raw" or "ema"; "auto" is the average when there is one.
    monitor.both_weights = False

    config.checkpoint = checkpoint = ConfigDict()
    checkpoint.every = 0  # Steps.
    checkpoint.every_epochs = 0.0
    checkpoint.every_minutes = 10.0
    checkpoint.keep = 2  # 0 keeps all. The best is always kept.
    checkpoint.resume_from = ""
    checkpoint.accept_changed_data = False
    checkpoint.mirror = ""  # An fsspec URL, such as s3://bucket/run.

    config.log = log = ConfigDict()
    log.tensorboard = True
    log.progress = True
    log.verbosity = "info"
    log.pictures = 4
    log.pictures_every_minutes = 1.0
    log.flops = True
    log.wandb_project = ""
    log.profile_steps = 0

    config.parallel = parallel = ConfigDict()
    parallel.sync_batchnorm = False
    parallel.shard_optimizer = False
    parallel.shard_weights = False
    parallel.timeout_seconds = 600.0

    config.predict = ConfigDict()
    config.predict.pictures = 100

    config.find_lr = find_lr = ConfigDict()
    find_lr.start = 1e-7
    find_lr.stop = 10.0
    find_lr.steps = 100

    config.tune = tune = ConfigDict()  # docs/tuning.md describes these.
    tune.space = "optimizer"  # Names in `spaces`, with commas between.
    tune.spaces = ConfigDict()
    tune.spaces.optimizer = (
        ("optim.lr", "log_uniform", 1e-5, 1e-1),
        ("optim.weight_decay", "log_uniform", 1e-5, 1e-1),
    )
    tune.trials = 20
    tune.sampler = "tpe"
    tune.epochs = 5  # The most that a trial trains, in epochs of `epoch_examples`.
    tune.epoch_examples = 2000
    tune.grace_epochs = 1
    tune.reduction_factor = 3
    tune.engine = "optuna"
    tune.address = ""  # Of a Ray cluster. Empty starts Ray on this machine.
    tune.cpus_per_trial = 1
    tune.gpus_per_trial = placeholder(float)  # By default 1, if Ray has a GPU and `device` allows it.
    return config
