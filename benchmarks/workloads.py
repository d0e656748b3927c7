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
)
_WIDE = (
    ("data.num_workers", "0"),
    ("model.frequency_bias", "true"),
    ("model.position_dropout", "0"),
    ("model.reference_init", "false"),
)
# At the usual rate, rounding alone takes even plain and fused AdamW 1% apart.
_DRIVES = (("data.train", "split.txt"), ("data.val", "split.txt"), ("optim.lr", "1e-5"))
MODELS = {
    "transformer": Model(f"{_USER}:transformer", "", 6000, 12, 300),
    "convnet": Model(f"{_USER}:convnet", "", 1500, 6, 100),
    "language_model": Model(f"{_USER}:language_model", "", 800, 4, 50),
    "sgg": Model("sgg:small", "sgg/robot", 400, 2, 24, (("model.appearance_dropout", "0"),)),
    "kie": Model("kie:small", "kie/sroie", 160, 2, 12),
    "speech": Model("speech:small", "speech", 20, 1, 3, _DIGITS),
    "planning": Model("planning:small", "planning/kitti_comma_layout", 200, 2, 12, _DRIVES),
    "grounding": Model("grounding:small", "grounding/bccd_voc", 40, 1, 6),
    "narrow": Model("sgg:small", "sgg/vrd", 2000, 4, 100),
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
