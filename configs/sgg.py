"""Scene graph generation. docs/sgg.md describes each key.

python main.py --config=configs/sgg.py                                  generated scenes, no download
python main.py --config=configs/sgg.py:small --config.data.root=PATH    real data on a laptop's CPU
python main.py --config=configs/sgg.py:full --config.data.root=PATH     the published head, for a GPU
"""

from ml_collections import ConfigDict

from pipeline.configs.base import choose_preset
from pipeline.configs.base import get_config as base_config


def get_config(preset: str = "demo") -> ConfigDict:
    return choose_preset("configs/sgg.py", preset, demo=_demo, small=_small, full=_full)


def _full() -> ConfigDict:
    config = base_config()
    config.task = "sgg"
    config.weight_keys = ("model.ensemble", "model.edge_geometry", "model.inverses", "model.appearance_gate")

    data = config.data
    data.images = "auto"  # A folder, or "none" to train on geometry and labels alone.
    data.box_frame = "upright"  # "stored" if the boxes were drawn before EXIF rotation.
    data.demo_size = 0  # Generated when there is no root.
    data.max_boxes = 200
    data.pairs_per_image = 256
    data.positive_fraction = 0.25
    data.box_jitter = 0.0
    data.mirror = False  # Mirrors half of the training visits, when no images are used.
    data.mirror_features = False  # Also when they are, by mirroring what is pooled from them.
    data.buckets = 3  # Batch shapes, each of which is compiled once.
    data.zero_shot = ""  # A fixed list of triplets. By default, those that training lacks.
    data.batch_size = 8
    data.eval_batch_size = 2
    data.num_workers = 4
    data.cache_gb = 350.0  # All of VG150.
    # sgdet
    data.detections = ""  # COCO results files, with commas between. They win over model.detector.
    data.detection_classes = ""  # What their class ids mean: "ids", "from_zero", or a file of names.
    data.class_map = ""  # "person:human,tv:screen" renames a detector's classes.
    data.max_detections = 80
    data.min_score = 0.001
    data.match_iou = 0.3
    data.overlap_only = True
    data.train_all_pairs = True  # Then overlap_only applies to evaluation alone.
    data.skip_undetected = False  # True leaves images with no detection out, as the reference does.

    model = config.model
    model.protocol = "predcls"  # Or "sgcls", "sgdet".
    model.detector = ""  # A Hugging Face name, such as facebook/detr-resnet-50.
    model.detector_size = 0  # The long side of its input; 0 is the detector's own setting.
    model.backbone = "resnet50.a1_in1k"
    model.backbone_weights = "pretrained"  # Or "random", or a file.
    model.image_size = 640
    model.levels = 3
    model.map_channels = 256  # 0 keeps all of the backbone's.
    model.pooler_resolution = 7
    model.sampling_ratio = 2
    model.roi_channels = 256
    model.mlp_dim = 2048
    model.appearance_dropout = 0.0
    model.appearance_gate = False  # A learned factor on appearance, which starts at 0.
    model.position_dropout = 0.1
    model.geometry_dim = 256
    model.edge_geometry = False  # Adds features that compare the edges of a pair's boxes.
    model.embed_dim = 200
    model.word_vectors = ""  # A GloVe text file.
    model.head = "transformer"  # Or "squat".
    model.hidden_dim = 512
    model.ffn_dim = 2048
    model.heads = 8
    model.dropout = 0.1
    model.pre_norm = False
    model.frequency_bias = False
    model.ensemble = 0  # Small MLPs over labels and geometry, whose answers are averaged with the head's.
    model.inverses = False  # Counts and uses pairs of predicates such as "on" and "under".
    model.logit_adjustment = 0.0
    model.rare_share = 0.0  # In evaluation, predicates that are rarer than this gain.
    # The Transformer head
    model.object_layers = 4
    model.edge_layers = 2
    model.reference_init = True
    # The SQUAT head
    model.num_decoder = 3
    model.rho = 0.35
    model.beta = 0.7

    config.train.epochs = 20.0
    config.optim.update(name="sgd", lr=0.001, lr_batch_size=1, momentum=0.9, clip_norm=5.0)
    config.optim.update(weight_decay=1e-4, no_decay=("*bias*",))
    config.optim.update(schedule="plateau", warmup_steps=500, warmup_start=0.1, gamma=0.1, plateau_patience=1)
    config.monitor.update(metric="mR@50", mode="max", patience=6)  # Three drops of the rate in a row.
    config.predict.top_k = 100
    config.tune.update(trials=50, epochs=5, epoch_examples=2000)
    config.tune.spaces = _spaces(config.model, sgd_lr=(1e-4, 1e-2), resolutions=(5, 7, 9))
    return config


def _small() -> ConfigDict:
    config = _full()
    data, model = config.data, config.model
    data.update(batch_size=16, eval_batch_size=16, num_workers=0, cache_gb=20.0)
    data.update(pairs_per_image=48, positive_fraction=0.5, box_jitter=0.075, mirror=True)
    data.update(max_detections=30, overlap_only=False, train_all_pairs=False)
    model.update(backbone="resnet18.a1_in1k", image_size=480, map_channels=32, detector_size=640)
    model.update(pooler_resolution=3, roi_channels=16, appearance_dropout=0.7)
    model.update(mlp_dim=256, geometry_dim=128, embed_dim=64, hidden_dim=64, ffn_dim=128, heads=4)
    model.update(object_layers=1, edge_layers=1, num_decoder=2)
    model.update(position_dropout=0.0, reference_init=False)
    # These carry what was learnt over to scenes that look unlike the training data.
    data.mirror_features = True
    model.update(ensemble=3, edge_geometry=True, inverses=True, appearance_gate=True)
    model.rare_share = 0.005  # Gives rare predicates back what the strong weight decay takes.
    config.train.epochs = 16.0
    config.optim.update(name="adamw", lr=3e-3, lr_batch_size=None, weight_decay=0.35, clip_norm=1.0)
    config.optim.update(schedule="cosine", warmup_steps=50, warmup_start=0.0, plateau_patience=2)
    config.monitor.update(metric="F1", patience=0)
    config.tune.update(trials=20, epochs=9, epoch_examples=1000)
    config.tune.spaces = _spaces(config.model, sgd_lr=(1e-2, 1.0), resolutions=(3, 5, 7))
    return config


def _demo() -> ConfigDict:
    config = _small()
    config.data.update(demo_size=500, pairs_per_image=96, box_jitter=0.0, mirror_features=False)
    config.model.update(backbone="test_resnet", backbone_weights="random", image_size=128, levels=5)
    config.model.update(map_channels=8, appearance_dropout=0.0, dropout=0.0)
    config.model.update(mlp_dim=128, embed_dim=32, pre_norm=True, rare_share=0.0)
    config.model.update(ensemble=0, edge_geometry=False, inverses=False, appearance_gate=False)
    config.train.update(epochs=8.0, eval_every_epochs=2.0, log_every=20)
    config.optim.update(weight_decay=0.1, warmup_steps=20)
    config.tune.update(trials=16, epochs=5, epoch_examples=320)
    return config


def _spaces(model: ConfigDict, sgd_lr: tuple[float, float], resolutions: tuple[int, ...]) -> ConfigDict:
    """What `--mode=tune` can search. The widths are multiples of the preset's own."""
    sgd, adamw = {"optim.name": "sgd"}, {"optim.name": "adamw"}
    spaces = ConfigDict()
    spaces.optimizer = (
        ("optim.name", "choice", ("sgd", "adamw")),
        ("optim.lr", "log_uniform", *sgd_lr, sgd),
        ("optim.momentum", "uniform", 0.5, 0.95, sgd),
        ("optim.lr", "log_uniform", 1e-5, 1e-1, adamw),
        ("optim.weight_decay", "log_uniform", 1e-5, 1e-1, adamw),
    )
    spaces.width = (
        ("model.mlp_dim", "choice", tuple(model.mlp_dim * share // 4 for share in (1, 2, 4, 8))),
        ("model.hidden_dim", "choice", tuple(model.hidden_dim * share // 2 for share in (1, 2, 4, 8))),
    )
    spaces.pooler = (
        ("model.pooler_resolution", "choice", resolutions),
        ("model.sampling_ratio", "int", 0, 3),
    )
    spaces.squat = (
        ("model.head", "choice", ("squat",)),
        ("model.num_decoder", "int", 1, 5),
        ("model.rho", "uniform", 0.1, 0.9),
        ("model.beta", "uniform", 0.1, 0.9),
        ("model.pre_norm", "choice", (False, True)),
    )
    return spaces
