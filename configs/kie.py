"""Key information extraction from documents (PICK). docs/kie.md describes each key.

python main.py --config=configs/kie.py                                  generated receipts, no download
python main.py --config=configs/kie.py:small --config.data.root=PATH    real data on a laptop's CPU
python main.py --config=configs/kie.py:full --config.data.root=PATH     the published model, for GPUs
"""

from ml_collections import ConfigDict

from pipeline.configs.base import choose_preset
from pipeline.configs.base import get_config as base_config


def get_config(preset: str = "demo") -> ConfigDict:
    return choose_preset("configs/kie.py", preset, demo=_demo, small=_small, full=_full)


def _full() -> ConfigDict:
    config = base_config()
    config.task = "kie"
    config.weight_keys = ("model.pick_resnet",)

    data = config.data
    data.images = "auto"  # Or a folder.
    data.box_frame = "upright"  # "stored" if the boxes were drawn before EXIF rotation.
    data.demo_size = 0  # Generated when there is no root.
    data.entities = ()  # By default, all that the training data has.
    data.box_types = "auto"  # Whether .tsv lines end in a type: "yes" or "no".
    data.tagging = "auto"  # Or "box_level", "document_level", "box_and_within_box_level", "entity_level".
    data.alignment = "literal"  # "pick" drops all punctuation before matching, as the reference does.
    data.whole_box_entities = ()
    data.order = "rows"  # "centre" is the reference's.
    data.deskew = False  # Turns a page level, by its boxes' edges, before they are ordered and compared.
    data.max_boxes = 300
    data.max_box_chars = 200
    data.char_dropout = 0.0
    data.word_dropout = 0.0
    data.box_jitter = 0.0
    data.buckets = 3  # Batch shapes, each of which is compiled once.
    data.batch_size = 16  # 4 on each of 4 GPUs.
    data.eval_batch_size = 4
    data.num_workers = 4

    model = config.model
    model.backbone = "resnet50"  # A timm name, or "none" to read no pixels.
    model.backbone_weights = "random"  # Or "pretrained".
    model.fine_stem = True  # A 3x3 stem of stride 1, which halves a ResNet's stride.
    model.pick_resnet = True  # A random ResNet pools, strides and starts like the reference's.
    model.image_width = 480
    model.image_height = 960
    model.roi_channels = 512
    model.roi_pooling = "align"  # Or "pool".
    model.pooler_resolution = 7
    model.hidden_dim = 512
    model.ffn_dim = 1024
    model.heads = 4
    model.encoder_layers = 3
    model.dropout = 0.1
    model.learning_dim = 128
    model.graph_dim = 512
    model.graph_layers = 2
    model.eta = 1.0
    model.gamma = 1.0
    model.graph_loss_weight = 0.01
    model.lstm_dim = 512
    model.lstm_layers = 2
    # Additions to the published model, which help with a few hundred documents
    model.fold_case = False
    model.max_words = 0
    model.layout_features = False
    model.iob_prior = False
    model.neighbour_layers = 0  # In each, a box reads the nearest one on each of its sides.
    model.link_dim = 0  # Above 0, the width of a head that links the boxes of one entity.
    model.text_encoder = "none"  # Or a LayoutLM's name or folder. It is frozen.
    model.text_layers = 0  # How many of its layers are used; 0 is all.
    model.text_dropout = 0.0

    config.train.update(epochs=100.0, eval_every=50)
    config.parallel.sync_batchnorm = True
    config.optim.update(name="amsgrad", lr=1e-4, schedule="step", step_epochs=30.0, gamma=0.1)
    config.monitor.update(metric="overall-mEF", mode="max")
    config.predict.constrained = True
    config.predict.min_confidence = 0.02
    config.predict.pick_text = False
    config.tune.update(epochs=5, epoch_examples=400)
    config.tune.spaces.width = tuple(
        (f"model.{key}", "choice", (32, 64, 128, 256)) for key in ("hidden_dim", "lstm_dim")
    )
    config.tune.spaces.noise = tuple(
        (key, "uniform", 0.0, 0.4) for key in ("model.dropout", "data.char_dropout", "data.word_dropout")
    )
    return config


def _narrow() -> ConfigDict:
    """What `small` and `demo` share."""
    config = _full()
    config.data.update(batch_size=4, num_workers=0, buckets=4)
    config.data.update(char_dropout=0.1, word_dropout=0.2, box_jitter=0.05)
    config.model.update(
        backbone="none", fine_stem=False, pick_resnet=False, image_width=192, image_height=384
    )
    config.model.update(roi_channels=16, pooler_resolution=2)
    config.model.update(hidden_dim=64, ffn_dim=128, encoder_layers=1, learning_dim=8, graph_dim=32)
    config.model.update(lstm_dim=64, fold_case=True, max_words=5000, layout_features=True, iob_prior=True)
    config.train.update(eval_every=0, eval_every_epochs=2.0, log_every=100)
    config.parallel.sync_batchnorm = False
    config.optim.update(name="adamw", lr=5e-3, weight_decay=0.05, clip_norm=10.0)
    config.optim.update(schedule="cosine", warmup_steps=50)
    config.monitor.metric = "string_f1"
    return config


def _small() -> ConfigDict:
    config = _narrow()
    config.weight_keys += ("model.neighbour_layers", "model.text_encoder", "model.text_layers")
    config.data.deskew = True
    config.model.update(neighbour_layers=2, link_dim=48)
    config.model.update(text_encoder="microsoft/layoutlm-base-uncased", text_layers=6, text_dropout=0.3)
    config.train.epochs = 20.0
    config.monitor.metric = "f1"
    return config


def _demo() -> ConfigDict:
    config = _narrow()
    config.data.update(demo_size=200, batch_size=8, eval_batch_size=20, buckets=1)
    config.model.update(backbone="test_resnet", image_width=64, image_height=96, roi_channels=8)
    config.model.update(hidden_dim=32, ffn_dim=64, graph_dim=16, lstm_dim=32, lstm_layers=1, dropout=0.0)
    config.train.update(epochs=6.0, log_every=25)
    config.optim.update(lr=1e-2, warmup_steps=10)
    return config
