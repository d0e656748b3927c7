"""The models of the benchmarks, and the one optimizer setting that every route trains them with."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ml_collections import ConfigDict

from pipeline.run.config import building, config_files

Overrides = Sequence[tuple[str, str | None]]
ROOT = Path(__file__).resolve().parents[1]

_OPTIMIZER = {
    "train.accum_steps": "1",
    "optim.name": "adamw",
    "optim.lr": "1e-4",
    "optim.lr_batch_size": "none",
    "optim.eps": "1e-4",  # The default would amplify rounding in biases that have no true gradient.
    "optim.betas": "0.9,0.999",
    "optim.weight_decay": "0.01",
    "optim.clip_norm": "1",
    "optim.no_decay": "",
    "optim.decay_vectors": "true",
    "optim.groups": "",
    "optim.ema_decay": "0",
    "monitor.weights": "auto",
    "optim.schedule": "constant",
    "optim.warmup_steps": "0",
    "optim.decay_drop": "0",
    "guard.max_empty_share": "none",
    "guard.max_loss": "none",
}


@dataclass(frozen=True)
class Model:
    config: str
    folder: str
    """Under the data folder. Empty for a model that generates its data."""
    steps: int
    """Of a whole run."""
    evaluations: int
    batches: int
    """In a round of bare steps."""
    overrides: Overrides = ()


_USER = f"{ROOT}/benchmarks/user_config.py"
_DIGITS = (
    ("data.train", "digits_train.json"),
    ("data.val", "digits_valid.json"),
    ("predict.max_new_tokens", "4"),  # After so few steps, the model does not know when to stop.
    ("data.batch_size", "8"),
    ("model.drafts", "()"),
    ("monitor.whisper_alone", "false"),
)
HEAD_ALONE = (
    ("data.mirror_features", "false"),
    ("model.ensemble", "0"),
    ("model.edge_geometry", "false"),
    ("model.inverses", "false"),
    ("model.appearance_gate", "false"),
    ("model.rare_share", "0"),
    ("model.logit_adjustment", "0.15"),
)
_RECEIPTS = (
    ("data.deskew", "false"),
    ("model.text_encoder", "none"),
    ("model.neighbour_layers", "0"),
    ("model.link_dim", "0"),
)
_WIDE = (
    ("data.num_workers", "0"),
    ("model.frequency_bias", "true"),
    ("model.position_dropout", "0"),
    ("model.reference_init", "false"),
)
_DRIVES = (
    ("data.train", "split.txt"),
    ("data.val", "split.txt"),
    ("optim.lr", "1e-5"),  # At the usual rate, rounding alone takes even plain and fused AdamW 1% apart.
    ("data.batch_size", "4"),
    ("data.clip_frames", "24"),
    ("data.window_frames", "8"),
    ("data.mirror", "false"),
    ("data.color_jitter", "0"),
    ("data.cutout", "0"),
    ("model.control_points", "0"),
    ("model.mirror_average", "false"),
)
# The tasks' models go without what `small` adds for accuracy, so that figures compare between versions.
MODELS = {
    "transformer": Model(f"{_USER}:transformer", "", 6000, 12, 300),
    "convnet": Model(f"{_USER}:convnet", "", 1500, 6, 100),
    "language_model": Model(f"{_USER}:language_model", "", 800, 4, 50),
    "sgg": Model("sgg:small", "sgg/robot", 400, 2, 24, (*HEAD_ALONE, ("model.appearance_dropout", "0"))),
    "kie": Model("kie:small", "kie/sroie", 160, 2, 12, _RECEIPTS),
    "speech": Model("speech:small", "speech", 20, 1, 3, _DIGITS),
    "planning": Model("planning:small", "planning/kitti_comma_layout", 200, 2, 12, _DRIVES),
    "grounding": Model("grounding:small", "grounding/bccd_voc", 40, 1, 6),
    "narrow": Model("sgg:small", "sgg/vrd", 2000, 4, 100, HEAD_ALONE),
    "wide": Model("sgg:full", "sgg/vrd", 100, 1, 6, _WIDE),
}


@dataclass(frozen=True)
class Workload:
    """A model on its data, with a command line's overrides."""

    model: Model
    data: Path | None
    overrides: Overrides = ()

    @property
    def settings(self) -> Overrides:
        """All that is changed in the model's config."""
        root = [("data.root", str(self.data / self.model.folder))] if self.data and self.model.folder else []
        return [*_OPTIMIZER.items(), *root, *self.model.overrides, *self.overrides]

    def config(self, *more: tuple[str, str]) -> ConfigDict:
        config = config_files.load_config(self.model.config)
        config_files.apply_overrides(config, [*self.settings, *more])
        return building.resolve(config)
