"""Trajectory planning from video (Openpilot-Deepdive). docs/planning.md describes each key.

python main.py --config=configs/planning.py                                  generated drives, no download
python main.py --config=configs/planning.py:small --config.data.root=PATH    real data on a laptop's CPU
python main.py --config=configs/planning.py:full --config.data.root=PATH     the published model, for GPUs
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from pipeline.configs.base import choose_preset
from pipeline.configs.base import get_config as base_config


def get_config(preset: str = "demo") -> ConfigDict:
    return choose_preset("configs/planning.py", preset, demo=_demo, small=_small, full=_full)


def _full() -> ConfigDict:
    config = base_config()
    config.task = "planning"
    config.weight_keys = ("model.static_padding", "model.control_points", "model.mirror_average")

    data = config.data
    data.frame_rate = placeholder(float)  # By default, the data's own.
    data.horizon_seconds = 10.0
    data.anchors = 33  # Point k is at horizon * (k / (anchors - 1)) ** power.
    data.anchor_power = 2.0
    data.clip_frames = 800
    data.window_frames = 40  # Frames in one update; the state is carried on, without its gradient.
    data.mirror = False  # Half of the training clips, with their labels.
    data.color_jitter = 0.0  # The largest relative change of brightness, contrast and saturation.
    data.cutout = 0.0  # A grey rectangle hides this share of a training clip's width and height.
    data.skip_bad_segments = False
    data.demo_size = 0  # Generated when there is no root.
    data.demo_seconds = 20.0
    data.update(batch_size=48, eval_batch_size=1, num_workers=4, val_fraction=0.2)  # 6 clips on 8 GPUs.
    data.cache_gb = 250.0  # All of comma2k19's frames.

    data.camera = camera = ConfigDict()
    camera.focal_length = placeholder(float)  # Pixels. By default, comma2k19's field of view.
    camera.center_x = placeholder(float)  # By default, the frame's middle.
    camera.center_y = placeholder(float)
    camera.height = 1.22  # Metres above the road.
    camera.pitch = 0.0  # Degrees up.
    camera.yaw = 0.0  # Degrees to the right.
    camera.view_height = 1.22  # Of the level camera whose view the network gets.

    model = config.model
    model.backbone = "tf_efficientnet_b2.aa_in1k"  # A timm name.
    model.backbone_weights = "pretrained"  # Or "random".
    model.backbone_stages = 0  # Keeps only the first few; 0 keeps all.
    model.static_padding = True  # A tf_ backbone pads as at its pretraining size, like the reference's.
    model.batchnorm = "frame"  # Statistics of each time step, or of the whole "window".
    model.image_width = 256
    model.image_height = 128
    model.neck_channels = 32
    model.hidden_dim = 512
    model.head_dim = 4096
    model.modes = 5
    model.control_points = 0  # Of each mode's Bezier curve in time; 0 predicts every point freely.
    model.mirror_average = False  # Outside training, averages with the plan for the mirrored video.
    model.dropout = 0.2  # The rate of stochastic depth in the backbone.
    model.regression_weight = 1.0
    model.start_from_labels = False  # An addition: the modes start as typical training trajectories.

    config.train.epochs = 100.0
    config.optim.update(name="sgd", lr=1e-4, weight_decay=0.01, clip_norm=1.0)
    config.optim.update(schedule="step", step_epochs=20.0, gamma=0.9)
    config.parallel.sync_batchnorm = True
    config.monitor.update(metric="ade", mode="min")
    config.predict.video = True
    config.tune.update(epochs=5, epoch_examples=64)
    config.tune.spaces.width = (
        ("model.hidden_dim", "choice", (64, 128, 256, 512)),
        ("model.neck_channels", "choice", (8, 16, 32)),
    )
    config.tune.spaces.modes = (
        ("model.modes", "choice", (1, 3, 5)),
        ("model.regression_weight", "log_uniform", 0.3, 10.0),
    )
    return config


def _small() -> ConfigDict:
    config = _full()
    config.data.update(clip_frames=8, window_frames=2, batch_size=16, num_workers=0, cache_gb=20.0)
    config.data.update(mirror=True, color_jitter=0.4, cutout=0.5)
    config.model.update(backbone="resnet18.a1_in1k", backbone_stages=3, batchnorm="window", dropout=0.0)
    config.model.update(image_width=64, image_height=32, neck_channels=8, hidden_dim=128, head_dim=512)
    config.model.update(modes=3, start_from_labels=True, static_padding=False)
    config.model.update(control_points=5, mirror_average=True)
    config.train.update(steps=1200, eval_every=300, eval_every_epochs=0.0)
    config.optim.update(name="adamw", lr=4e-4, schedule="cosine", warmup_steps=20)
    return config


def _demo() -> ConfigDict:
    config = _small()
    config.data.update(demo_size=32, frame_rate=5.0, horizon_seconds=4.0, anchors=9, anchor_power=1.0)
    config.data.update(mirror=False, color_jitter=0.0, cutout=0.0)
    config.model.update(backbone="test_resnet", backbone_weights="random", image_width=48, image_height=24)
    config.model.update(hidden_dim=32, head_dim=64, modes=2, regression_weight=4.0)
    config.model.update(control_points=0, mirror_average=False)
    config.train.update(steps=440, eval_every=220)
    config.optim.update(lr=5e-3)
    config.log.pictures = 2
    return config
