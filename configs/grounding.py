"""Language-grounded object detection (GLIP, DesCo). docs/grounding.md describes each key.

python main.py --config=configs/grounding.py                                  generated scenes, no download
python main.py --config=configs/grounding.py:small --config.data.root=PATH    real data on a laptop's CPU
python main.py --config=configs/grounding.py:full --config.data.root=PATH     GLIP-T and its solver, for GPUs
"""

from ml_collections import ConfigDict

from pipeline.configs.base import choose_preset
from pipeline.configs.base import get_config as base_config


def get_config(preset: str = "demo") -> ConfigDict:
    return choose_preset("configs/grounding.py", preset, demo=_demo, small=_small, full=_full)


def _full() -> ConfigDict:
    config = base_config()
    config.task = "grounding"
    config.precision = "fp16"
    config.weight_keys = ("model.glip_arithmetic",)
    config.parallel.timeout_seconds = 3600.0  # Processes do not all compile a step this large equally fast.

    data = config.data
    data.images = "auto"  # Or a folder.
    data.box_frame = "upright"  # "stored" if the boxes were drawn before EXIF rotation.
    data.demo_size = 0  # Generated when there is no root.
    data.class_prompts = ""  # JSON, or a JSON file: other words for the classes.
    data.max_tokens = 256
    data.max_negatives = 85  # Absent classes in a training prompt.
    data.class_dropout = 0.0
    data.shuffle_classes = True  # False trains on the prompts that evaluation asks.
    data.min_zoom = 0.6
    data.max_zoom = 1.0
    data.mirror = True
    data.buckets = 3  # Canvas shapes, each of which is compiled once.
    data.preview_rows = 1000
    data.update(batch_size=64, eval_batch_size=4, num_workers=4)

    model = config.model
    model.backbone = "swin_tiny_patch4_window7_224.ms_in1k"  # A timm name.
    model.backbone_weights = "pretrained"  # Or "random".
    model.backbone_options = ()  # (name, value) pairs for timm, such as ("window_size", 12).
    model.glip_arithmetic = True  # GLIP's colours, padding and rounding, which its checkpoints need.
    model.frozen_stride = 0  # The backbone's layers up to this stride do not train.
    model.freeze_batchnorm = True
    model.image_size = 800  # The short side.
    model.max_image_size = 1333  # A limit on the long side.
    model.text_encoder = "google-bert/bert-base-uncased"  # A Hugging Face name or folder, or "scratch".
    model.text_weights = "pretrained"  # Or "random".
    model.freeze_text = False
    model.prompt_tuning = False  # Adds a learned vector to the text features at each place.
    model.levels = 5
    model.anchor_scale = 8.0
    model.hidden_dim = 256
    model.blocks = 6
    model.fusion = True  # False leaves only DyConv in the blocks, as in GLIP-T (A).
    model.fusion_dim = 2048
    model.heads = 8
    model.text_dim = 768
    model.text_heads = 12
    model.deformable = True
    model.head_gain = 1.0  # The first factor on logits and box deltas. Short runs need more.
    model.dropout = 0.1
    model.drop_path = 0.2  # The backbone's stochastic depth; 0 is timm's rate for it.
    model.drop_block = 0.3
    model.activation_checkpointing = True
    model.mlm_weight = 0.0
    model.score_threshold = 0.05
    model.candidates = 1000  # For each level, before NMS.
    model.nms_iou = 0.6
    model.max_detections = 100

    config.train.update(epochs=30.0, accum_steps=4)
    optim = config.optim
    optim.update(name="adamw", lr=1e-4, weight_decay=1e-4, clip_norm=1.0, ema_decay=0.999)
    # (pattern, rate, decay): the language encoder learns at a tenth of the rate, and biases at twice it.
    optim.groups = (("text_encoder", 0.1, 1.0), ("*bias*", 2.0, 0.0))
    optim.update(
        schedule="milestones", milestones=(0.67, 0.89), gamma=0.1, warmup_steps=2000, warmup_start=0.001
    )
    optim.update(plateau_patience=2, floor=0.01)  # For schedule="plateau", the reference's way to fine-tune.
    config.monitor.update(metric="AP", mode="max", weights="raw")
    config.guard.update(max_loss=10.0, max_loss_after=10_000, max_empty_share=0.1)

    config.predict.classes = ""  # Names with commas between, or a text file. By default, those trained on.
    config.predict.caption = ""
    config.predict.picture_score = 0.45
    config.tune.update(epochs=4, epoch_examples=400)
    config.tune.spaces.optimizer = (
        ("optim.lr", "log_uniform", 3e-5, 1e-2),
        ("optim.weight_decay", "log_uniform", 1e-5, 1e-1),
    )
    config.tune.spaces.head = (
        ("model.hidden_dim", "choice", (32, 64, 128)),
        ("model.blocks", "choice", (1, 2, 3)),
        ("model.anchor_scale", "choice", (4.0, 6.0, 8.0)),
    )
    return config


def _small() -> ConfigDict:
    config = _full()
    config.precision = "fp32"
    config.parallel.timeout_seconds = 600.0
    config.data.update(batch_size=2, num_workers=0, class_dropout=0.1, min_zoom=0.85, max_zoom=1.2)
    model = config.model
    model.update(backbone="resnet18.a1_in1k", frozen_stride=4, image_size=256, max_image_size=448)
    model.update(text_encoder="sentence-transformers/all-MiniLM-L6-v2", freeze_text=True)
    model.update(levels=3, anchor_scale=6.0, hidden_dim=64, blocks=2, deformable=False, dropout=0.0)
    model.update(fusion_dim=64, heads=4, text_dim=128, text_heads=4, head_gain=6.0)
    model.update(glip_arithmetic=False, drop_path=0.0, drop_block=0.0, activation_checkpointing=False)
    config.train.update(epochs=12.0, accum_steps=1, eval_every_epochs=3.0)
    config.optim.update(lr=1e-3, weight_decay=0.05, decay_vectors=False, ema_decay=0.98)
    config.optim.update(
        schedule="cosine", warmup_steps=50, groups=(("text_encoder", 0.02, 1.0), ("backbone", 0.3, 1.0))
    )
    config.monitor.weights = "ema"
    config.guard.update(max_loss=None, max_loss_after=0, max_empty_share=None)
    return config


def _demo() -> ConfigDict:
    config = _small()
    config.data.update(
        demo_size=1200, batch_size=8, eval_batch_size=20, preview_rows=100, min_zoom=0.95, max_zoom=1.05
    )
    model = config.model
    model.update(backbone="test_resnet", backbone_weights="random", frozen_stride=0, freeze_batchnorm=False)
    model.update(text_encoder="scratch", freeze_text=False, image_size=64, max_image_size=128)
    model.update(
        levels=2, anchor_scale=3.0, hidden_dim=32, blocks=1, fusion_dim=32, heads=2, text_dim=32, text_heads=2
    )
    config.train.update(epochs=3.0, eval_every_epochs=1.5)
    config.optim.update(lr=3e-3, ema_decay=0.9, warmup_steps=20, groups=())
    return config
